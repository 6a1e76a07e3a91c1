"""round_to and quantize, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from calls import BF16, as_torch, decode, exact

import lastbit

E4M3 = ml_dtypes.float8_e4m3fn
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [BF16, np.float16, E4M3, ml_dtypes.float8_e5m2fnuz])
def test_rounding_is_that_of_ml_dtypes(dtype):
    x = np.ldexp(RANDOM.normal(size=(50, 40)), RANDOM.integers(-30, 20, (50, 40))).astype("f4").T
    with np.errstate(over="ignore"):
        expected = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(lastbit.round_to(x, dtype), expected, strict=True)


def test_modes_saturation_and_doubles():
    tie = 1 + 2**-8
    assert lastbit.round_to([tie, tie + 2**-40], "bf16").tolist() == [1, 1 + 2**-7]
    assert lastbit.round_to(tie, "bf16", rounding="ties-away") == 1 + 2**-7
    assert lastbit.round_to(-1.999, "fp8_e4m3", rounding="toward-zero") == -1.875
    assert lastbit.round_to(1000, "e4m3fn", saturate=True) == 448
    with pytest.raises(ValueError, match="did you mean 'bf16'"):
        lastbit.round_to(1, "bf61")


def test_fp8_scales_are_the_largest_magnitude_over_448():
    x = RANDOM.normal(size=(3, 256)).astype(np.float32)
    values, scale = lastbit.quantize(x, "e4m3fn")
    assert scale.tolist() == [abs(x).max() / np.float32(448)]
    assert values.dtype == E4M3 and (values == (x / scale).astype(E4M3)).all()
    grouped = lastbit.quantize(x, E4M3, group=128, scale_rule="power-of-two")
    expected = 2 ** np.ceil(np.log2(abs(x).reshape(3, 2, 128).max(-1) / 448))
    np.testing.assert_array_equal(grouped.scale, expected)
    assert (grouped.dequantized == grouped.values * expected.repeat(128, -1)).all()


def test_mxfp4_follows_the_ocp_rule():
    x = RANDOM.normal(size=(5, 64)).astype(np.float32)
    exponents = np.floor(np.log2(abs(x).reshape(5, 2, 32).max(-1))) - 2
    scales = 2 ** exponents.repeat(32, -1)
    elements = (x / scales).astype(ml_dtypes.float4_e2m1fn)
    found = lastbit.quantize(x, "mxfp4")
    codes = elements.view(np.uint8)
    assert (found.scale == exponents + 127).all()
    assert (found.values == codes[:, 0::2] + 16 * codes[:, 1::2]).all()
    assert (found.dequantized == elements * scales).all()


@pytest.mark.parametrize("kv_format", ["e4m3fn", "e5m2", "mxfp4", "fp8_ds_mla"])
def test_a_quantised_cache_is_what_a_case_takes(kv_format):
    call = decode()
    cache = lastbit.quantize(call["kv_cache"], kv_format)
    stored = {"kv_cache": cache.values, "kv_scale": cache.scale, "kv_format": kv_format}
    expected = exact(**call | {"kv_cache": cache.dequantized})[0]
    np.testing.assert_allclose(lastbit.reference(**call | stored).out, expected, atol=2e-6)
    assert abs(cache.dequantized - call["kv_cache"]).mean() < 0.1


def test_unpacked_e2m1_survives_a_file(tmp_path):
    call = decode()
    cache = call["kv_cache"].astype(ml_dtypes.float4_e2m1fn)
    scales = np.ones((12, 16, 18), ml_dtypes.float8_e8m0fnu)
    lastbit.Case(**call | {"kv_cache": cache, "kv_scale": scales}).save(tmp_path / "f4")
    expected = exact(**call | {"kv_cache": cache})[0]
    np.testing.assert_allclose(lastbit.reference(tmp_path / "f4").out, expected, atol=1e-12)


def test_torch_in_gives_torch_out():
    torch = pytest.importorskip("torch")
    x = as_torch(RANDOM.normal(size=(4, 32)).astype(np.float32)).requires_grad_()
    assert torch.equal(lastbit.round_to(x, torch.bfloat16), x.bfloat16().float())
    values, scale = lastbit.quantize(x, torch.float8_e4m3fn)
    assert values.dtype == torch.float8_e4m3fn
    assert torch.equal(values.float(), (x / scale).to(values.dtype).float())


@pytest.mark.parametrize(
    ("x", "format", "options", "message"),
    [
        ([1, np.nan], "e4m3fn", {}, "NaN"),
        (np.ones(40), "mxfp4", {}, "no multiple"),
        (np.ones(32), "mxfp4", {"group": 16}, "its own group"),
        (np.ones(32), "mxfp4", {"scale_rule": "exact"}, "floor"),
        (np.ones(32), "fp8_ds_mla", {}, "576"),
        (np.ones(32), "bf16", {}, "unknown format"),
    ],
)
def test_what_cannot_be_quantised_is_refused(x, format, options, message):
    with pytest.raises(ValueError, match=message):
        lastbit.quantize(x, format, **options)
