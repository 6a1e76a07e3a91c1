"""The suite decides kernels with fp8 queries, with no profile, LSE or sinks."""

import pytest
from harness import KERNELS, verify

pytest.importorskip("torch")


def run(folder, name, *arguments):
    return verify(folder, KERNELS / f"fp8.py:{name}", "--dtypes", "e4m3", *arguments)


def test_a_correct_kernel_passes_and_little_is_inconclusive(tmp_path):
    done = run(tmp_path, "correct")
    verdicts = [verdict for verdict in done.verdicts().values() if verdict != "skipped"]
    assert done.status == 0, done.stdout
    assert verdicts.count("inconclusive") <= 0.03 * len(verdicts)


@pytest.mark.parametrize(
    ("name", "family", "words"),
    [
        ("scale_high", "many-rows", "times the softmax scale"),
        ("scale_low", "many-rows", "times the softmax scale"),
        ("output_small", "many-rows", "times the reference"),
        ("e5m2_weights", "exact-weights", "more error than rounding explains"),
        ("drops_one_key", "exact-causal", "outside the error budget"),
    ],
)
def test_a_small_fault_fails(tmp_path, name, family, words):
    done = run(tmp_path, name, "--only", family)
    assert done.status == 1 and words in done.message(f"{family}-e4m3fn"), done.stdout
    assert "[contract]" not in done.stdout  # No key excuses it.
