"""With no profile and no LSE, right outputs pass, and slightly wrong ones do not."""

import sys

import command
import ml_dtypes
import numpy as np
import pytest

import lastbit

sys.path.append(str(command.ROOT / "benchmarks"))
import sharpness

FIELD = command.ROOT / "tests" / "data" / "field"
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
# Real outputs of kernels that lastbit was not built from, and the error that each must show.
REAL = {
    FIELD / "good-flashmla-fp8q-causal2-peaked.safetensors": 0.03,
    FIELD / "good-aiter-a8w8-mma-short.safetensors": 0.03,
    FIELD / "good-sglang-prefill-fp8q-4warps-short.safetensors": 0.03,
    FIELD.parent / "captures" / "flashinfer-fa3-bf16-causal-p16-unit.safetensors": 0.005,
}


def without_lse(path):
    case = lastbit.load_case(path)
    return case.replace(profile=None, lse=None) if "lse" in case else case.replace(profile=None)


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_a_real_output_passes_and_fails_once_its_gain_or_scale_is_off(path):
    case, factor = without_lse(path), 1 + REAL[path]
    assert lastbit.verify(case).verdict == "pass"
    larger = (case["out"].astype(np.float32) * factor).astype(case["out"].dtype)
    assert lastbit.verify(case, out=larger).verdict == "fail"
    assert (
        lastbit.verify(case, sm_scale=float(case.metadata["sm_scale"]) / factor).verdict == "fail"
    )


def test_a_correctly_rounded_output_passes_although_every_element_is_a_tie():
    assert lastbit.verify(FIELD / "good-torch-math-tied-outputs.safetensors")


def test_no_key_excuses_a_real_bug():
    result = lastbit.verify(FIELD / "bug-aiter-mtp-masked-segment.safetensors")
    assert result.verdict == "fail"
    assert [finding.profile for finding in result.findings] == [None]


@pytest.mark.parametrize(
    ("dtype", "keys", "factor", "error", "words"),
    [
        (BF16, 1024, "gain", 0.005, "times the reference"),
        (BF16, 1024, "scale", -0.005, "times the softmax scale"),
        (BF16, 32768, "gain", 0.01, "times the reference"),
        (E4M3, 1024, "scale", 0.03, "times the softmax scale"),
    ],
)
def test_the_report_gives_a_small_factor_as_a_number(dtype, keys, factor, error, words):
    call = sharpness.normal_call(dtype, 1, keys, 16)
    assert lastbit.verify(sharpness.kernel(call), **call).verdict == "pass"
    message = lastbit.verify(sharpness.kernel(call, **{factor: 1 + error}), **call).message
    assert float(message.partition(words)[0].split()[-1]) - 1 == pytest.approx(error, rel=0.2)


def level_call(lengths, offset=0, signs=(1, 1)):
    """fp8 values of one sign a channel. A key's last element adds `offset` to its score."""
    random = np.random.default_rng(0)
    cache = random.uniform(2, 3, (1, 64, 128)) * np.tile(signs, 64)
    q = np.zeros((len(lengths), 2, 128))
    q[..., 64:72] = random.normal(size=(len(lengths), 2, 8)) / 8
    q[..., -1], cache[..., -1] = 256, offset / 256
    call = {"q": q.astype(E4M3), "kv_cache": cache.astype(E4M3), "v_head_dim": 64, "sm_scale": 1}
    call |= {"block_table": np.zeros((len(lengths), 512), np.int32), "seq_lens": lengths}
    return call, lastbit.reference(**call).out.astype(BF16)


def test_a_short_request_does_not_vouch_for_a_blind_one():
    call, out = level_call([1, 5, 32768])
    result = lastbit.verify(out, **call)
    assert result.verdict == "inconclusive" and "request 2, 32768 keys" in result.report


def test_under_huge_scores_an_output_is_still_a_mean_of_the_values():
    call, out = level_call([3, 40], offset=65536, signs=(1, -1))
    assert lastbit.verify(out, **call).verdict == "pass"
    for gain in (0, 0.5, 1.5):
        assert lastbit.verify((out * np.float32(gain)).astype(BF16), **call).verdict == "fail"


def test_a_reference_of_zeros_shows_nothing():
    call = sharpness.normal_call(BF16, 1, 64, 2)
    call["kv_cache"][:] = 0
    result = lastbit.verify(sharpness.kernel(call), **call)
    assert result.verdict == "inconclusive" and "shows nothing" in result.message


@pytest.mark.parametrize("size", [4, 8])
def test_a_range_that_holds_other_numbers_too_vouches_for_nothing(size):
    random = np.random.default_rng(0)
    call = sharpness.normal_call(E4M3, 2, 256, 4)
    call |= {
        name: random.uniform(0, size, call[name].shape).astype(E4M3) for name in ("q", "kv_cache")
    }
    out = lastbit.reference(**call).out.astype(BF16)
    assert lastbit.verify(out, **call).verdict != "fail"
    assert lastbit.verify(out[[1, 1]], **call).verdict != "pass"


def test_a_small_sink_that_a_second_rounding_takes_back_is_no_wrong_gain():
    call = sharpness.normal_call(BF16, 8, 512, 16)
    out, lse = lastbit.reference(**call)
    share = 1 / (1 + np.exp(0.5 - lse))[..., None]
    twice = (out.astype(BF16).astype(float) * share).astype(BF16)
    profile = lastbit.Profile(contract={"partials": "fp32"})
    assert lastbit.verify(twice, sinks=[0.5] * 16, profile=profile, **call)


def test_splits_of_one_key_may_all_round_their_weight_alike():
    call = sharpness.normal_call(E4M3, 8, 64, 16)
    out = (lastbit.reference(**call).out * (96 / 100)).astype(BF16)  # e4m3 makes 96 of 100.
    assert lastbit.verify(out, profile=lastbit.Profile(contract={"weight_scale": 100}), **call)
