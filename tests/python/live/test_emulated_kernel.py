"""The emulator keeps every contract, so a failure under a planted fault is that fault's."""

import re

import pytest
from command import ROOT, run, verify

# One input for each format of each path, empty rows, and the ops that a contract bears on.
SAMPLE = re.compile(
    r"dense-|empty-first|merge_states\.pair-empty|chunked_prefill\.r|mla_layer\.[dpr]"
)


def assert_no_failure(profile, folder):
    words = ["--kernel", "emulator", "--profile", profile]
    names = filter(SAMPLE.match, run("verify", *words, "--list").stdout.split())
    done = verify(*words, "--failures", folder, *(f"--only={name}" for name in names))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("profile", sorted(path.stem for path in ROOT.glob("profiles/*.toml")))
def test_it_keeps_each_built_in_contract(profile, tmp_path):
    assert_no_failure(profile, tmp_path)


@pytest.mark.parametrize(
    "clause",
    [
        'weights = "fp32"',
        'weights = "fp16"',
        'units = ["ieee"]',
        'dequantization = ["exact"]',
        'dequantization = ["rounded-scale"]',
        'empty_lse = ["0"]',
        'lse_base = "2"',
        "min_tile = 256",
        "max_splits = 1",
    ],
)
def test_it_keeps_a_contract_that_comes_with_no_recipe(clause, tmp_path):
    profile = tmp_path / "mine.toml"
    profile.write_text(f"version = 1\n[contract]\n{clause}\n")
    assert_no_failure(profile, tmp_path)


def test_ascend_fails_only_where_its_kernel_has_defects_and_the_finding_names_them(tmp_path):
    ids = ["large-values-bf16", "large-values-bf16-e4m3fn", "spread-e4m3fn"]
    words = ["--kernel", "emulator", "--profile", "ascend", "--failures", tmp_path]
    done = verify(*words, *(f"--only={name}" for name in ids))
    (finding,) = done.report["findings"]
    assert done.returncode == 1 and "known defects" in finding["summary"]
    assert finding["cases"] == ["large-values-bf16"] and "cause:" not in done.stdout
