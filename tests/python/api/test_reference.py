"""The reference and the budget as arrays."""

import command
import ml_dtypes
import numpy as np
import pytest
from calls import BF16, decode, exact, rounded, softmax_attention

import lastbit

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.normal(size=shape).astype(BF16)


def test_the_reference_is_numpys_in_fp64():
    call = decode()
    for found, expected in zip(lastbit.reference(**call), exact(**call), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)
    assert lastbit.reference(**call | {"q": call["q"][:, None]}).out.shape == (3, 1, 4, 512)
    flat = lastbit.reference(out=np.zeros((3, 4 * 512), BF16), **call).out
    np.testing.assert_allclose(flat, exact(**call)[0].reshape(3, -1), rtol=0, atol=1e-12)


def test_the_allowance_is_where_a_verdict_turns():
    call = decode()
    like = exact(**call)[0].astype(np.float32)
    budget = lastbit.budget(out=like, tier="bound", **call)
    for share, verdict in ((0.99, "pass"), (1.01, "fail")):
        out = like.copy()
        out[1, 2, 3] = budget.reference[1, 2, 3] + share * budget.allowance[1, 2, 3]
        result = lastbit.verify(out=out, tier="bound", **call)
        assert result.verdict == verdict and result.worst_ratio == pytest.approx(share, rel=1e-3)


def test_terms_add_up_and_follow_the_contract():
    call = decode()
    tight, bound = lastbit.budget(**call), lastbit.budget(tier="bound", **call)
    for each in (tight, tight.lse):
        np.testing.assert_allclose(sum(each.terms.values()), each.allowance, rtol=1e-12)
    assert (tight.allowance <= bound.allowance).all()
    assert (abs(rounded(**call)[0] - tight.reference) <= tight.allowance).all()
    wide = lastbit.budget(profile=lastbit.Profile(contract={"weights": "fp32"}), **call)
    assert wide.terms["weight rounding"].max() < 1e-3 * tight.terms["weight rounding"].max()
    assert str(tight).splitlines()[1].startswith("weight rounding")
    with pytest.raises(ValueError, match="has no budget"):
        lastbit.budget(tier="exact", **call)


def test_the_form_of_dequantisation_is_the_one_that_fits():
    call = decode()
    cache, scale = call["kv_cache"].astype(ml_dtypes.float8_e4m3fn), np.float32(1.0035)
    widened = (cache.astype(np.float32) * scale.astype(BF16)).astype(BF16)
    out, lse = rounded(**call | {"kv_cache": widened})
    quantised = call | {"kv_cache": cache, "kv_scale": scale}
    assert lastbit.budget(**quantised).dequantization == "exact"
    fitted = lastbit.budget(out=out, lse=lse, **quantised)
    chosen = lastbit.reference(dequantization="rounded-scale", **quantised)
    for found in (fitted.reference, chosen.out):
        np.testing.assert_allclose(found, exact(**call | {"kv_cache": widened})[0], atol=1e-12)


def projection():
    x, weight = noise(3, 2, 16), noise(2, 16, 5)
    out = np.einsum("tha,hab->thb", x.astype(float), weight.astype(float))
    return {"x": x, "weight": weight}, out, None


def merge_states():
    parts, lses = noise(3, 4, 2, 8), RANDOM.normal(size=(3, 4, 2)).astype(np.float32)
    lse = np.logaddexp.reduce(lses.astype(float))
    out = (np.exp(lses - lse)[..., None] * parts).sum(0)
    return {"part_out": parts, "part_lse": lses}, out, lse


def chunked_prefill():
    q, k, v = noise(1, 2, 16), noise(30, 1, 16), noise(30, 1, 8)
    sizes = {"qo_indptr": [0, 1], "kv_indptr": [0, 30], "sm_scale": 0.25, "chunk_length": 8}
    out, lse = softmax_attention(q, k[:, 0], v[:, 0], 0.25)
    flat = {"out": np.zeros((1, 16), BF16), "lse": np.zeros((1, 2), np.float32)}
    return {"q": q, "k": k, "v": v, **sizes, **flat}, out.reshape(1, 16), lse


def mla_layer():
    call = decode(lengths=(9,), heads=1)
    w_uk, w_uv = (noise(*shape) / BF16(16) for shape in ((1, 128, 512), (1, 512, 128)))
    q_nope, q_pe = noise(1, 1, 128), call.pop("q")[..., 512:]
    absorbed = np.concatenate([q_nope.astype(float) @ w_uk[0].astype(float), q_pe], -1)
    out = exact(q=absorbed, **call)[0] @ w_uv[0].astype(float)
    return call | {"q_nope": q_nope, "q_pe": q_pe, "w_uk": w_uk, "w_uv": w_uv}, out, None


@pytest.mark.parametrize("op", [projection, merge_states, chunked_prefill, mla_layer])
def test_other_ops_have_a_reference_and_an_allowance(op):
    call, out, lse = op()
    found = lastbit.reference(op=op.__name__, **call)
    np.testing.assert_allclose(found.out, out, rtol=0, atol=1e-9)
    assert found.lse is None if lse is None else np.allclose(found.lse, lse, rtol=0, atol=1e-9)
    budget = lastbit.budget(op=op.__name__, **call)
    error = abs(lastbit.emulate(op=op.__name__, **call)["out"] - out)
    assert (error <= budget.allowance).all() and budget.allowance.mean() < abs(out).mean()


def test_the_indexer_is_nan_outside_its_spans():
    case = lastbit.load_case(
        command.ROOT / "tests/data/captures/deepgemm-indexer-h32-small.safetensors"
    )
    q, k, weights = (case[name].astype(float) for name in ("q", "k", "weights"))
    logits = np.einsum("th,thn->tn", weights, (q @ k.T).clip(0)) * case["k_scale"]
    keys = np.arange(len(k))
    inside = (keys >= case["cu_seqlen_ks"][:, None]) & (keys < case["cu_seqlen_ke"][:, None])
    np.testing.assert_allclose(lastbit.reference(case).out, np.where(inside, logits, np.nan))
    assert (abs(case["logits"] - logits) <= lastbit.budget(case).allowance)[inside].all()
    assert lastbit.verify(case, q=case["q"].view(np.uint8), kv_format="e4m3fn")


def test_an_op_of_integers_points_to_the_emulator():
    with pytest.raises(ValueError, match="use emulate"):
        lastbit.reference(op="slot_conversion", topk_indices=[[0]], block_table=[[1]], page_size=4)
