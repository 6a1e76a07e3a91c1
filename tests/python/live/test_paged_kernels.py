"""The suites of `paged_attention` and DeepSeek V4, on PyTorch kernels."""

import json

import pytest
from command import run
from harness import KERNELS, verify

pytest.importorskip("torch")


def verify_paged(folder, name, ids, *words):
    only = [f"--only={pattern}" for pattern in ids]
    return verify(folder, f"{KERNELS}/paged.py:{name}", "--device", "cpu", *only, *words)


def failures(done):
    assert set(done.verdicts().values()) <= {"pass", "fail"}, done.stdout + done.stderr
    return {name for name, verdict in done.verdicts().items() if verdict == "fail"}


def test_each_fault_fails_the_trial_that_is_made_for_it_and_no_other(tmp_path):
    faulty = {
        "decode-dense-d128-g7x4-p16": "",
        "decode-dense-d96-g3x3-p64": "",
        "prefill": "query-tile-offset-dropped",
        "strides-values-heads-first": "head-stride-assumed",
    }
    right = ["strides-shared-rows-heads-first", "pages-3-nan", "empty-first-sinks", "far-page*"]
    done = verify_paged(tmp_path, "four_faults", [*faulty, *right])
    assert failures(done) == faulty.keys() and len(done.cases) == 8
    for name, fault in faulty.items():
        assert not fault or done.cases[name]["diagnosis"][0] == fault
    shrunk = tmp_path / done.cases["prefill"]["path"]
    assert run("verify", shrunk).returncode == 1 and "1 head" in run("inspect", shrunk).stdout


def test_only_the_full_suite_has_a_sink_of_plus_infinity(tmp_path):
    done = verify_paged(tmp_path, "finite_sinks", ["sinks"])
    assert not failures(done) and "sinks-extreme+0" in done.cases
    done = verify_paged(tmp_path, "finite_sinks", ["sinks"], "--suite", "full")
    assert failures(done) == {"sinks-infinite"}


def test_a_profile_offers_scales_for_heads_and_tokens(tmp_path):
    profile = tmp_path / "scales.toml"
    profile.write_text('version = 1\n[supports]\nscales = ["head", "query-head", "token"]\n')
    ids = ["scales-*-e4m3fn", "scales-head-e4m3fn", "fp8-out-bf16-c*", "widths-*"]
    done = verify_paged(tmp_path, "fp8", ids, "--profile", profile)
    assert not failures(done)
    covered = json.dumps(json.loads((tmp_path / "report.json").read_text())["coverage"]["covered"])
    assert all(word in covered for word in ("head_scales", "token_scales", "out_scale", "192/128"))


def test_v4_lengths_are_tested_in_both_lists(tmp_path):
    ids = ["v4-dense*", "v4-lengths", "v4-lengths-extra64", "remembered-in-place"]
    done = verify_paged(tmp_path, "v4_extra_length_ignored", ids)
    assert failures(done) - {"remembered-in-place"} == {"v4-lengths-extra64"}


def test_mla_gets_several_kv_heads_under_new_ids(tmp_path):
    done = verify_paged(tmp_path, "latent_heads", ["causal-ragged", "strides"], "--kv-heads", "2")
    assert not failures(done) and "causal-ragged+kv-heads" in done.cases


def test_flags_choose_the_widths_and_kv_heads():
    def ids(*flags):
        return set(run("verify", "--kernel", "emulator", "--list", *flags).stdout.split())

    assert {"prefill-edges-d192-g7x4", "decode-d512-g8x1-p16"} <= ids()
    chosen = ids("--head-dims", "40,576", "--kv-heads", "3")
    assert {"prefill+width40+kv-heads", "decode-d40-g7x3-p16"} <= chosen
    done = run("verify", "--kernel", "emulator", "--list", "--head-dims", "16")
    assert done.returncode == 2 and "at least 32" in done.stderr
