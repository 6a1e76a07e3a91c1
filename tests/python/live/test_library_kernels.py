"""Shared libraries, on the host and on a mock GPU. None of this needs PyTorch."""

import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from command import LASTBIT, load
from harness import verify, write_case, write_huge_case, write_sequence

EXAMPLE = LASTBIT.parent / "kernels/liblastbit_example.so"
KERNEL = LASTBIT.parent / "tests/live/libtest_kernel.so"
DRIVER = LASTBIT.parent / "tests/live/libmock_driver.so"
MEMORIES = {"host": "0", "cuda": "1", "hip": "2"}

pytestmark = pytest.mark.skipif(not KERNEL.exists(), reason="the test libraries are not built")


def on(memory, folder):
    """The environment in which the test kernel runs in `memory`."""
    for name in ("libcuda.so.1", "libamdhip64.so.7"):
        if not (folder / name).exists():
            (folder / name).symlink_to(DRIVER)
    return {"TEST_MEMORY": MEMORIES[memory], "LD_LIBRARY_PATH": str(folder)}


def around_three_heads(folder):
    return [write_case(folder / name, heads) for name, heads in [("a", 2), ("b", 3), ("c", 4)]]


def test_the_example_passes_the_quick_suite(tmp_path):
    run = verify(tmp_path, EXAMPLE)
    assert run.status == 0, run.stdout
    assert list(run.verdicts().values()).count("pass") > 100
    assert len(run.stdout.splitlines()) < 40


@pytest.mark.parametrize("memory", MEMORIES)
def test_strides_far_pages_and_sequences_pass(tmp_path, memory):
    chosen = ["--only", "strides-", "--only", "far-", "--only", "sequence-*"]
    run = verify(tmp_path, KERNEL, *chosen, **on(memory, tmp_path))
    assert set(run.verdicts().values()) == {"pass"}, run.stdout
    assert ("graph launched" in run.stderr) == (memory != "host")


@pytest.mark.parametrize("memory", ["host", "cuda"])
@pytest.mark.parametrize(
    ("misdeed", "words"),
    [
        ("crash", "signal 11 (Segmentation fault)\nlast words"),
        ("exit", "exited with status 3"),
        ("hang", "timed out"),
        ("error", "the launch was refused"),
        ("overrun", "past the end of 'out', starting 0 bytes after it"),
        ("underrun", "before the start of 'out', by 1 byte"),
        ("change-input", "changed its input 'kv_cache', first at element 3"),
        ("workspace-overrun", "past the end of its workspace"),
        ("write-nothing", ""),
    ],
)
def test_a_misdeed_fails_its_case_and_no_other(tmp_path, memory, misdeed, words):
    timeout = ["--timeout", 0.3] if misdeed == "hang" else []
    cases = around_three_heads(tmp_path)
    run = verify(tmp_path, KERNEL, *cases, *timeout, TEST_MISDEED=misdeed, **on(memory, tmp_path))
    assert run.status == 1
    assert run.verdicts() == {"a": "pass", "b": "fail", "c": "pass"}
    assert words in run.message("b")


def test_a_declined_case_is_skipped_with_its_reason(tmp_path):
    run = verify(tmp_path, KERNEL, *around_three_heads(tmp_path), TEST_MISDEED="decline")
    assert (run.status, run.verdicts()["b"]) == (0, "skipped")
    assert "not this one" in run.stdout


def test_a_gpu_failure_is_saved_with_its_device(tmp_path):
    variables = on("cuda", tmp_path) | {"TEST_MISDEED": "illegal-access"}
    run = verify(tmp_path, KERNEL, "--heads", 3, "--only", "strides-sliced", **variables)
    assert "illegal access" in run.message("strides-sliced")
    _, metadata = load(tmp_path / run.cases["strides-sliced"]["path"])
    assert (metadata["device"], metadata["processor_count"]) == ("Mock GPU 0", "7")


def test_lengths_frozen_in_a_graph_fail_only_in_place(tmp_path):
    batches = [(20, 5), (9, 30)]
    cases = write_sequence(tmp_path, "fresh", batches)
    cases += write_sequence(tmp_path, "graph", batches, "in-place")
    run = verify(tmp_path, KERNEL, *cases, TEST_MISDEED="lengths-by-value", **on("cuda", tmp_path))
    assert run.verdicts() == {"fresh": "pass", "graph": "fail"}
    assert run.message("graph").startswith("call 2 of 2")


def test_the_printed_command_reruns_a_saved_sequence(tmp_path):
    variables = on("cuda", tmp_path) | {"TEST_MISDEED": "lengths-by-value"}
    trial = "sequence-growing-in-place"
    run = verify(tmp_path, KERNEL, "--only", trial, "--failures", "kept here", **variables)
    assert run.stdout.startswith("FINDING The kernel keeps state from one call to the next")
    (line,) = [line for line in run.stdout.splitlines() if line.startswith("  rerun")]
    arguments = shlex.split(line.split("lastbit verify --kernel")[1])
    assert len(list((tmp_path / "kept here").iterdir())) >= 2
    assert verify(tmp_path, *arguments, **variables).status == 1
    assert verify(tmp_path, *arguments, **on("cuda", tmp_path)).status == 0


def test_a_huge_cache_runs_unbacked_on_the_host_and_is_skipped_on_a_small_gpu(tmp_path):
    cases = [write_huge_case(tmp_path / "huge"), write_case(tmp_path / "small")]
    assert verify(tmp_path, KERNEL, *cases).verdicts() == {"huge": "pass", "small": "pass"}
    run = verify(tmp_path, KERNEL, *cases, **on("cuda", tmp_path))
    assert run.verdicts() == {"huge": "skipped", "small": "pass"}


def test_a_kernel_that_only_hangs_is_given_up_on(tmp_path):
    run = verify(tmp_path, KERNEL, "--heads", 3, "--timeout", 0.05, TEST_MISDEED="hang")
    assert run.status == 1
    assert list(run.verdicts().values()).count("fail") == 5


def test_many_failures_are_capped_on_the_terminal_and_on_disk(tmp_path):
    run = verify(tmp_path, KERNEL, "--heads", 3, "--shard", "1/3", TEST_MISDEED="error")
    failed = list(run.verdicts().values()).count("fail")
    assert 5 <= run.stdout.count("FAIL ") <= 25 < failed
    assert 5 <= len(list((tmp_path / "lastbit-failures").iterdir())) <= 15


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_command_ends_a_hung_kernel(tmp_path, sent):
    command = [LASTBIT, "verify", "--kernel", KERNEL, write_case(tmp_path / "b", 3)]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        env=os.environ | {"TEST_MISDEED": "hang"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        child = Path("/proc", parent.stderr.readline().split()[-1].decode())
        assert (child / "exe").exists()
        parent.send_signal(sent)
    deadline = time.monotonic() + 10
    while (child / "exe").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not (child / "exe").exists()


def test_shards_divide_the_suite_and_only_prefers_an_exact_id(tmp_path):
    def ids(*flags):
        return verify(tmp_path, EXAMPLE, "--list", *flags).stdout.split()

    everything = ids()
    assert len(set(everything)) == len(everything)
    assert sorted(ids("--shard", "1/2") + ids("--shard", "2/2")) == sorted(everything)
    assert ids("--shard", "0/2") == ids("--shard", "2/2")
    short = next(a for a in everything if any(b != a and b.startswith(a) for b in everything))
    assert ids("--only", short) == [short]
    assert ids("--only", "*-in-place") == [one for one in everything if one.endswith("-in-place")]


def test_a_profile_narrows_what_the_kernel_is_given(tmp_path):
    (tmp_path / "narrow.toml").write_text("version = 1\n[supports]\nheads = [2, 3]\n")
    cases = around_three_heads(tmp_path)
    run = verify(tmp_path, EXAMPLE, *cases, "--profile", "narrow.toml", "--heads", "3-8")
    assert run.verdicts() == {"a": "skipped", "b": "pass", "c": "skipped"}


def test_a_damaged_file_is_an_error_and_the_rest_still_run(tmp_path):
    (tmp_path / "bad.safetensors").write_bytes(b"not a case at all")
    write_case(tmp_path / "good")
    write_case(tmp_path / "overlapping", kv_strides="2,1")
    run = verify(tmp_path, EXAMPLE, ".")
    assert run.status == 2
    assert run.verdicts() == {"bad": "error", "good": "pass", "overlapping": "error"}


@pytest.mark.parametrize(
    ("kernel", "flags", "variables", "words"),
    [
        ("absent.so", [], {}, "No such file"),
        ("kernel.py", [], {}, "file.py:function"),
        ("kernel.py:f", ["--python", "no-such-python"], {}, "cannot start no-such-python"),
        (DRIVER, [], {}, "does not export lastbit_kernel_capability"),
        (KERNEL, [], {"TEST_MISDEED": "newer-version"}, "version 2 of the C interface"),
        (KERNEL, [], {"TEST_MISDEED": "unknown-parameter"}, "'block_tables'"),
        (KERNEL, [], {"TEST_MEMORY": "1", "MOCK_NO_DEVICE": "1"}, "needs an NVIDIA GPU"),
        (KERNEL, ["--device", "cuda"], {}, "no tensors on the device 'cuda'"),
        (KERNEL, ["--dtypes", "fp16"], {}, "none of the types"),
        (KERNEL, ["--dtypes", "bf61"], {}, "unknown type 'bf61'"),
        (KERNEL, ["--heads", "4-"], {}, "--heads holds '4-'"),
        (KERNEL, ["--only", "nothing-like-it"], {}, "matches no case"),
        (KERNEL, ["--shard", "3/2"], {}, "must be I/N"),
        (KERNEL, ["--tier", "exact"], {}, "identify"),
    ],
)
def test_bad_usage_is_refused_with_its_cause(tmp_path, kernel, flags, variables, words):
    run = verify(tmp_path, kernel, *flags, **on("host", tmp_path) | variables)
    assert run.status == 2
    assert words in run.stderr
