"""Catalogue faults, planted in a test build of our CUDA kernel, are caught and named on a GPU."""

import collections
import os
import re

import pytest
from command import LASTBIT, ROOT, run, verify

LIBRARY = LASTBIT.parent / "tests" / "kernels" / "liblastbit_cuda_planted.so"
PLANTED = re.findall(
    r"^plant\((\S+)", (ROOT / "tests" / "kernels" / "planted_faults.cmake").read_text(), re.M
)
PROFILES = {"v-scale-mismatch": "lastbit-fp8kv", "mxfp4-scale-bias": "lastbit-mxfp4"}


def run_suite(folder, profile, **environment):
    if not LIBRARY.exists():
        pytest.skip("the CUDA kernels were not built")
    if "none is usable" in run("verify", "--kernel", LIBRARY, "--list").stderr:
        pytest.skip("no NVIDIA GPU")
    words = ["--kernel", LIBRARY, "--profile", profile, "--failures", folder]
    return verify(*words, env=os.environ | environment)


def test_every_planted_fault_is_in_the_catalogue():
    catalogue = run("faults").stdout.split()
    assert len(PLANTED) >= 5
    assert set(PLANTED) <= set(catalogue)


def test_the_build_passes_with_no_fault_chosen(tmp_path):
    done = run_suite(tmp_path, "lastbit-16bit")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught_and_named(tmp_path, fault):
    done = run_suite(tmp_path, PROFILES.get(fault, "lastbit-16bit"), PLANTED_FAULT=fault)
    assert done.returncode == 1, done.stdout
    named = [case["diagnosis"][0] for case in done.report["cases"] if case["diagnosis"]]
    assert named, done.stdout
    assert collections.Counter(named).most_common(1)[0][0] == fault, done.stdout
