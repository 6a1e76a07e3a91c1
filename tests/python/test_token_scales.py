"""A kernel that multiplies each weight by its value's own scale, and rounds that, as vLLM does."""

import ml_dtypes
import numpy as np
import pytest

import lastbit

TOKENS, HEADS, WIDTH = 128, 16, 128


def call_with_one_strong_key(dtype, keys, lead):
    """Key 0 scores `lead` above the others in every row. Its scale rounds down by half an ulp."""
    random = np.random.default_rng(keys)
    q = random.normal(size=(TOKENS, HEADS, WIDTH))
    k, v = random.normal(size=(2, keys, 1, 1, WIDTH))
    q[..., 0], k[..., 0] = 4, 0
    k[0, ..., 0] = lead * np.sqrt(WIDTH) / 4
    call = {"q": q.astype(dtype), "sm_scale": WIDTH**-0.5, "causal": False}
    for side, values in (("k", k), ("v", v)):
        scale = np.abs(values).max(-1) / 448
        call[f"{side}_cache"] = (values / scale[..., None]).astype(ml_dtypes.float8_e4m3fn)
        call[f"{side}_scale"] = scale.astype(np.float32)
    call["v_scale"][0] = 2**-7 * (1 + 0.485 * float(ml_dtypes.finfo(dtype).eps))
    return call | {"block_table": [list(range(keys))], "seq_lens": [keys], "qo_indptr": [0, TOKENS]}


def kernel(call):
    """Returns fp32, for the caller to round."""
    q, k, v = (call[name].astype(np.float32) for name in ("q", "k_cache", "v_cache"))
    scores = q @ k[:, 0, 0].T * (call["k_scale"].ravel() * np.float32(call["sm_scale"]))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    scaled = (weights * call["v_scale"].ravel()).astype(call["q"].dtype).astype(np.float32)
    return scaled @ v[:, 0, 0] / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize(("keys", "lead"), [(2, 3), (16, 6), (200, 6)])
def test_a_scale_that_rounds_alike_in_every_row_is_no_wrong_gain(dtype, keys, lead):
    call = call_with_one_strong_key(dtype, keys, lead)
    out = kernel(call)
    assert lastbit.verify(out.astype(dtype), **call).verdict == "pass"
    assert lastbit.verify((out * 0.99).astype(dtype), **call).verdict == "fail"
