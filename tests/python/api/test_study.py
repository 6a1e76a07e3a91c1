"""Findings and calibration from real outputs, and the figures for a numerics study."""

import command
import numpy as np
import pytest
from calls import BF16, decode, exact

import lastbit

FIELD = command.ROOT / "tests" / "data" / "field"


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("edge-aiter-a8w8-page-tail", "reads_page_tail = true"),
        ("edge-flaggems-empty-row-nan", "empty_rows_nan = true"),
        ("edge-gptoss-inf-sink", "infinite_sinks = false"),
        ("edge-vllm-merge-zero-times-nan", "reads_empty_parts = true"),
        ("shortcut-sglang-decode-rounds-q-to-fp8", 'query_part = "latent"'),
    ],
)
def test_a_finding_has_the_profile_that_allows_it(name, line):
    path = FIELD / f"{name}.safetensors"
    result = lastbit.verify(path)
    profile = result.findings[0].profile
    assert result.verdict == "fail" and line in profile.toml
    assert lastbit.verify(path, profile=profile).verdict != "fail"


def test_calibrate_declares_a_real_shortcut_but_no_real_bug():
    shortcut = FIELD / "shortcut-sglang-decode-rounds-q-to-fp8.safetensors"
    found = lastbit.calibrate(shortcut)
    assert found and "query_type" in found.profile.toml
    assert lastbit.verify(shortcut, profile=found.profile)
    bug = lastbit.calibrate(FIELD / "bug-aiter-mtp-masked-segment.safetensors")
    assert not bug and bug.failures == ("bug-aiter-mtp-masked-segment",)


def test_a_result_measures_the_error():
    call = decode()
    truth, _ = exact(**call)
    out = (truth * 1.02).astype(BF16)
    errors = np.linalg.norm(out.astype(float) - truth, axis=-1) / np.linalg.norm(truth, axis=-1)
    result = lastbit.verify(out, **call)
    assert result.error.rms == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-6)
    assert result.error.gain == pytest.approx(0.02, abs=2e-4)
    assert lastbit.verify(truth.astype(BF16), **call).error.p99_ulps <= 0.5

    plain = lastbit.verify(lastbit.emulate(**call, profile="flashmla-dense"))
    assert plain.error.rms == pytest.approx(plain.predicted_error.rms, rel=0.25)


def test_compare_parts_quantisation_from_the_kernels_rounding():
    call = decode(lengths=(150,))
    found = lastbit.compare(**call, formats=["bf16", "e4m3fn", "mxfp4"], splits=[1, 2])
    assert all(row.result and row.kernel < 0.003 for row in found.rows) and len(found.rows) == 6
    assert 0 == found["bf16", 1].quantization < found["e4m3fn", 1].quantization
    stored = lastbit.quantize(call["kv_cache"].astype(np.float32), "mxfp4").dequantized
    truth, moved = exact(**call)[0], exact(**call | {"kv_cache": stored})[0]
    errors = np.linalg.norm(moved - truth, axis=-1) / np.linalg.norm(truth, axis=-1)
    assert found["mxfp4", 2].quantization == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-6)


def test_emulate_warns_when_the_plan_ignores_the_split_count():
    with pytest.warns(UserWarning, match="num_kv_splits"):
        lastbit.emulate(**decode(), profile="flashmla-dense", num_kv_splits=4)


def test_lost_keys_under_nearly_equal_scores_are_no_shortcut():
    call = decode(lengths=(455, 390), heads=16, page_size=64, pages=15)
    call |= {name: (call[name] * np.float32(0.2)).astype(BF16) for name in ("q", "kv_cache")}
    out = exact(**call | {"seq_lens": [448, 384]})[0].astype(BF16)
    (finding,) = lastbit.verify(out, **call).findings
    assert finding.profile is None
    assert "have no weight" in finding.summary
    assert not lastbit.calibrate(out=out, **call)
