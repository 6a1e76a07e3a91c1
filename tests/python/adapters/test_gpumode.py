"""Submissions to GPU MODE's MLA task."""

import functools
import sys
import unittest.mock

import ml_dtypes
import numpy as np
import pytest
from command import save
from runs import HERE, only, run_kernel, run_together

torch = pytest.importorskip("torch")

SUBMISSIONS = HERE / "submissions.py"

# By batch size, as submissions.by_batch tries them: what each is found to read.
RIGHT = [
    "the bf16 cache.",
    "the fp8 cache.",
    "the mxfp4 cache.",
    "the fp8 cache and rounds q to fp8.",
    "the mxfp4 cache and rounds q to fp8.",
    "the bf16 cache and rounds q to fp8.",
    "the mxfp4 cache and rounds q to mxfp4.",
    "the fp8 and mxfp4 caches, so",
    "the mxfp4 cache.",
]
WRONG = ["last_key_dropped", "scale_dropped", "nibbles_swapped"]

RIGHT_ON_THE_SUITE = {
    str(SUBMISSIONS): only(
        "*-dense-4x1024", "*-same-shape-in-place", "*-ragged-*fresh", "*-remembered-*"
    ),
    f"{SUBMISSIONS}:like_the_reference": only("*-dense-4x1024", "*-witness-4x8192"),
    f"gpumode:{SUBMISSIONS}:equal_lengths": only("*-bias-4x1024", "*-ragged-fresh"),
}
WRONG_ON_THE_SUITE = {
    "zeros": "gpumode-witness-4x1024",
    "half_the_keys": "gpumode-witness-4x1024",
    "plan_cached": "gpumode-ragged-fresh",
    "output_reused": "gpumode-same-shape-fresh",
    "remembers_by_queries": "gpumode-remembered-fresh",
    "rewrites_what_it_read": "gpumode-witness-4x1024",
}


def small_cases(folder):
    random = np.random.default_rng(0)
    for batch in range(1, len(RIGHT) + len(WRONG) + 1):
        tensors = {
            "q": random.normal(size=(batch, 16, 576)).astype(ml_dtypes.bfloat16),
            "kv_cache": random.normal(size=(batch, 6, 576)).astype(ml_dtypes.bfloat16),
            "block_table": random.permutation(batch)[:, None],
            "seq_lens": np.full(batch, 5),
        }
        save(folder / f"{batch}.safetensors", tensors, {"sm_scale": str(1 / 24)})
    return run_kernel(folder, f"{SUBMISSIONS}:by_batch", folder)


def wrong_one(name, folder):
    done = run_kernel(folder, f"{SUBMISSIONS}:{name}", *only(WRONG_ON_THE_SUITE[name]))
    if name == "half_the_keys":  # Its saved case holds the fp8 cache.
        done.mended = run_kernel(folder, f"{SUBMISSIONS}:mxfp4", done.case["path"])
    return done


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    jobs = {name: functools.partial(wrong_one, name) for name in WRONG_ON_THE_SUITE}
    for spec, words in RIGHT_ON_THE_SUITE.items():
        jobs[spec] = lambda folder, spec=spec, words=words: run_kernel(folder, spec, *words)
    return run_together(tmp_path_factory, jobs | {"small": small_cases})


@pytest.mark.parametrize("number", range(len(RIGHT)))
def test_a_submission_is_judged_against_what_it_reads(runs, number):
    case = runs["small"].cases[str(number + 1)]
    assert case["verdict"] == "pass", case
    assert any(f"reads {RIGHT[number]}" in note for note in case["notes"]), case["notes"]


@pytest.mark.parametrize("name", WRONG)
def test_misreading_a_quantised_cache_fails(runs, name):
    case = runs["small"].cases[str(len(RIGHT) + WRONG.index(name) + 1)]
    assert case["verdict"] == "fail"
    assert "outside the error budget" in case["message"]


@pytest.mark.parametrize("spec", RIGHT_ON_THE_SUITE, ids=["bf16", "fp8", "equal lengths"])
def test_correct_submissions_pass_the_suite(runs, spec):
    done = runs[spec]
    assert done.returncode == 0, done.stdout + done.stderr
    if spec.endswith("equal_lengths"):
        assert "equal length" in done.cases["gpumode-ragged-fresh"]["message"]
        assert list(done.verdicts.values()) == ["pass", "skipped"]
    else:
        assert set(done.verdicts.values()) == {"pass"}


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("zeros", "outside the error budget"),
        ("half_the_keys", "outside the error budget"),
        ("plan_cached", "call 2 of 3"),
        ("output_reused", "overwrote the 'out'"),
    ],
)
def test_what_the_contest_accepts_fails(runs, name, finding):
    assert runs[name].returncode == 1
    assert finding in runs[name].case["message"]


def test_a_saved_failure_passes_with_a_correct_submission(runs):
    assert runs["half_the_keys"].mended.returncode == 0


def test_mxfp4_is_quantised_to_the_nearest_even_code():
    from lastbit._adapters.gpumode_formats import dequantize_mxfp4, quantize_mxfp4

    values = torch.arange(-222, 226).float().clamp(max=223).view(-1, 32) / 32
    values[:, 0] = 6  # Makes every block's scale 1.
    expected = values.numpy().clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert (dequantize_mxfp4(*quantize_mxfp4(values / 8)).numpy() * 8 == expected).all()
    assert quantize_mxfp4(torch.full((32,), 7.0))[1] == 128  # From 1.75 up, the exponent rises.


def test_a_submission_may_import_the_contests_reference(tmp_path, monkeypatch):
    from lastbit._adapters import submission

    monkeypatch.setattr(sys, "path", [])
    entry = tmp_path / "imports_reference.py"
    entry.write_text(
        "from reference import SM_SCALE, ref_kernel\n"
        "def custom_kernel(data): return SM_SCALE if data else ref_kernel(data)\n"
    )
    with unittest.mock.patch.dict(sys.modules):
        kernel = submission.find_entry(str(entry))
    assert kernel(True) == 1 / 24
    with pytest.raises(NotImplementedError, match="put that file beside it"):
        kernel(False)


@pytest.mark.parametrize(("capability", "profile"), [((12, 0), "gpumode"), ((9, 0), "generic")])
def test_only_gpus_with_narrow_fp8_sums_get_the_wide_profile(monkeypatch, capability, profile):
    from lastbit._adapters import gpumode

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(gpumode, "_Submission", lambda *_: unittest.mock.Mock())
    assert gpumode.paths(lambda data: data, "cuda")[0].profile == profile
