"""Exit statuses, reports and profiles, as a user meets them."""

import os
import pty
import resource
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from command import EXAMPLES, LASTBIT, load, run, save, verify

FA3 = EXAMPLES / "flashinfer-fa3-bf16-ragged-p1-peaked.safetensors"


def changed(path, change):
    tensors, metadata = load(FA3)
    change(tensors)
    return save(path, tensors, metadata)


def shared_page_case(path, requests, pages):
    """Long to compute and small to store."""
    random = np.random.default_rng(0)
    tensors = {
        "q": random.normal(size=(requests, 16, 576)).astype(ml_dtypes.bfloat16),
        "kv_cache": random.normal(size=(4, 64, 576)).astype(ml_dtypes.bfloat16),
        "block_table": random.integers(0, 4, (requests, pages)),
        "seq_lens": np.full(requests, 64 * pages),
    }
    return save(path, tensors, {"sm_scale": "0.07", "profile": "flashinfer-fa3"})


def test_the_examples_pass_and_the_report_has_its_fixed_fields():
    done = verify(EXAMPLES)
    assert done.returncode == 0, done.stdout
    assert (done.report["schema"], done.report["verdict"]) == (1, "pass")
    assert [case["name"] for case in done.report["cases"]] == sorted(
        p.stem for p in EXAMPLES.iterdir()
    )
    assert (done.case["tier"], done.case["diagnosis"]) == ("tight", [])
    assert 0 < done.case["worst_ratio"] < 1


def test_a_failure_says_how_many_where_and_which_term(tmp_path):
    def spoil(tensors):
        tensors["out"][3, 5, 77] += 2

    done = verify(changed(tmp_path / "spoilt.safetensors", spoil), "--tier", "bound")
    assert (done.returncode, done.report["verdict"]) == (1, "fail")
    for text in ("1 of 57344 outputs", "out[token 3, head 5, dim 77]", "bf16 0x", "dominant term"):
        assert text in done.stdout


def test_nan_output_has_the_largest_ratio(tmp_path):
    done = verify(changed(tmp_path / "nan.safetensors", lambda t: t["out"].fill(np.nan)))
    assert (done.returncode, done.case["worst_ratio"]) == (1, sys.float_info.max)


def test_a_failure_outranks_an_error_and_an_error_outranks_a_pass(tmp_path):
    zeros = changed(tmp_path / "zeros.safetensors", lambda t: t["out"].fill(0))
    missing = tmp_path / "missing.safetensors"
    assert verify(FA3, missing).returncode == 2
    assert verify(FA3, missing, zeros).returncode == 1


def test_a_budget_that_cannot_tell_zeros_is_inconclusive(tmp_path):
    cache = np.ones((1, 2, 576), ml_dtypes.bfloat16)
    cache[0, 1, :512] = -1 + 2**-8
    tensors = {
        "q": np.zeros((1, 1, 576), ml_dtypes.bfloat16),
        "kv_cache": cache,
        "topk_indices": np.array([[0, 1]]),
        "out": np.zeros((1, 1, 512), ml_dtypes.bfloat16),
    }
    done = verify(save(tmp_path / "blind.safetensors", tensors, {"sm_scale": "1"}))
    assert (done.returncode, done.case["verdict"], done.case["blind_share"]) == (
        2,
        "inconclusive",
        1,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "subcommand"),
        (["verify"], "CASE"),
        (["verify", FA3, "--tier", "tigt"], "did you mean 'tight'"),
        (["verify", FA3, "--threads", "0"], "--threads"),
        (["verify", FA3, "--profile", "flashinfer-fa4"], "unknown profile"),
        (["verify", FA3, "--profile", "generic", "--tier", "exact"], "identify"),
        (["verify", FA3, "--json", "no/such/folder/report.json"], "cannot write"),
        (["verify", "."], "holds no .safetensors"),
        (["emulate", FA3], "--output"),
        (["inspect", "absent.safetensors"], "No such file"),
    ],
)
def test_bad_usage_is_status_2(words, message, tmp_path):
    done = run(*words, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stdout + done.stderr


def test_emulate_fills_in_the_hardwares_outputs_and_keeps_the_rest(tmp_path):
    path = changed(tmp_path / "inputs.safetensors", lambda t: (t.pop("out"), t.pop("lse")))
    assert run("emulate", path, "-o", path).returncode == 0
    captured, replayed = load(FA3)[0], load(path)[0]
    assert {k: v.tobytes() for k, v in replayed.items()} == {
        k: v.tobytes() for k, v in captured.items()
    }


def test_emulate_needs_no_recipe_but_the_exact_tier_does(tmp_path):
    path = tmp_path / "emulated.safetensors"
    done = run("emulate", FA3, "-o", path, "--profile", "generic")
    assert done.returncode == 0 and "stands in" in done.stdout
    assert verify(path).case["verdict"] == "pass"
    assert run("verify", path, "--tier", "exact").returncode == 2


@pytest.mark.parametrize("flag", ["--json", "--junit", "--markdown", "--html"])
def test_a_report_never_replaces_a_case(flag, tmp_path):
    path = changed(tmp_path / "first.safetensors", lambda tensors: None)
    before = path.read_bytes()
    done = run("verify", flag, path, FA3)
    assert done.returncode == 2 and "names a case" in done.stderr
    assert path.read_bytes() == before


@pytest.mark.parametrize("names", [["out"], ["q_nope", "q_pe", "out"]])
def test_a_failure_that_widening_explains_says_so(names, tmp_path):
    def notes(factor):
        tensors, metadata = load(FA3)
        del metadata["profile"]
        tensors["out"] = (factor * tensors["out"]).astype(ml_dtypes.bfloat16)
        tensors |= {name: tensors[name].astype(np.float32) for name in names}
        case = verify(save(tmp_path / "wide.safetensors", tensors, metadata)).case
        assert case["verdict"] == "fail"
        return " ".join(case["notes"])

    assert "as bf16 the case passes" in notes(1)
    assert "widened" not in notes(2)


def test_a_large_case_is_written_the_same_on_any_thread_count(tmp_path):
    def grow(tensors):
        tensors["unused"] = np.arange(3 << 20)

    path = changed(tmp_path / "large.safetensors", grow)
    results = []
    for threads in (1, 2):
        assert run("emulate", path, "-o", tmp_path / "out", "--threads", threads).returncode == 0
        results.append(
            {name: tensor.tobytes() for name, tensor in load(tmp_path / "out")[0].items()}
        )
    assert results[0] == results[1]
    assert results[0]["unused"] == np.arange(3 << 20).tobytes()


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    target = tmp_path / "out.safetensors"
    target.write_text("old")
    done = run("emulate", FA3, "-o", target, preexec_fn=limit_files)
    assert done.returncode == 2
    assert "File too large" in done.stderr
    assert (list(tmp_path.iterdir()), target.read_text()) == ([target], "old")


def test_long_work_shows_a_bar_on_a_terminal_only(tmp_path):
    path = shared_page_case(tmp_path / "long.safetensors", requests=400, pages=1000)
    words = [LASTBIT, "emulate", path, "-o", tmp_path / "out", "--threads", "1"]
    screen, terminal = pty.openpty()
    with (
        subprocess.Popen(words, stderr=subprocess.PIPE) as piped,
        subprocess.Popen(words, stderr=terminal) as shown,
    ):
        os.close(terminal)
        drawn = os.read(screen, 100)
        shown.kill()
        piped.kill()
        assert piped.stderr.read() == b""
    os.close(screen)
    assert b"%" in drawn


def test_names_from_a_file_cannot_drive_the_terminal(tmp_path):
    tensors, metadata = load(FA3)
    done = run("inspect", save(tmp_path / "x.safetensors", tensors, metadata | {"note": "\x1b[2J"}))
    assert "\\x1b[2J" in done.stdout
    assert "7 tokens of 16 heads" in done.stdout


def test_a_profile_extends_another_and_the_case_outranks_both(tmp_path):
    (tmp_path / "base.toml").write_text('version = 1\nextends = "flashinfer-fa3"\n')
    profile = tmp_path / "mine.toml"
    text = '\ufeffversion = 1\r\nextends = "base.toml"\r\n[contract]\r\nlse_base = "e"\r\n'
    profile.write_bytes(text.encode())
    assert verify(FA3, "--profile", profile, "--tier", "exact").returncode == 0

    tensors, metadata = load(FA3)
    del metadata["lse_base"]
    silent = save(tmp_path / "silent.safetensors", tensors, metadata)
    assert verify(silent).returncode == 0
    assert verify(silent, "--profile", profile).returncode == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[contract]", "version = 1"),
        ("version = 2", "reads version 1"),
        (
            "version = 1\n[contract]\nmin_tiles = 4",
            "line 3: contract.min_tiles: unknown key 'min_tiles'; did you mean 'min_tile'",
        ),
        ("version = 1\n[contract]\nmin_tile = 0", "contract.min_tile is 0"),
        ("version = 1\n[contract]\nunits = ['hoper-mma']", "did you mean 'hopper-mma'"),
        ("version = 1\n[recipe]\ntile = 'big'", "recipe.tile must be a whole number"),
        ("version = 1\nextends = 'bad.toml'", "circle"),
        ("version = = 1", "line 1: not valid TOML"),
    ],
)
def test_a_bad_profile_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    done = verify(FA3, "--profile", tmp_path / "bad.toml")
    assert (done.returncode, done.report["verdict"]) == (2, "error")
    assert message in done.stderr


def test_every_built_in_profile_is_listed_and_can_be_printed():
    listed = run("profiles")
    names = [line.split()[0] for line in listed.stdout.splitlines()]
    assert listed.returncode == 0
    assert {"generic", "flashinfer-fa3", "vllm-triton"} <= set(names)
    assert "[recipe]" in run("profiles", "flashinfer-fa3").stdout
