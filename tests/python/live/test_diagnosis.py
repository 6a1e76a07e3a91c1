"""Diagnosis and shrinking, on kernels that share no code with the catalogue."""

import runpy
import shlex

import command
import pytest
from harness import KERNELS, verify

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")

with_fault = runpy.run_path(KERNELS / "faulty.py")["with_fault"]


def record(path, fault, with_lse=True):
    """A ragged causal batch, with sinks only where the fault is about them."""
    torch.manual_seed(0)
    lengths, queries = [700, 65, 0, 4, 129, 256, 303], [1, 1, 1, 3, 2, 1, 4]
    inputs = {
        "q": torch.randn(sum(queries), 16, 576).bfloat16(),
        "kv_cache": torch.randn(7 * 44, 16, 576).bfloat16(),
        "block_table": torch.randperm(7 * 44).view(7, 44).int(),
        "seq_lens": torch.tensor(lengths).int(),
        "qo_indptr": torch.tensor([0, *queries]).cumsum(0).int(),
    }
    if fault.startswith("sink"):
        inputs["sinks"] = torch.randn(16) + 6
    out, lse = with_fault(fault)(**inputs, sm_scale=0.1147, causal=True)
    results = {"out": out, "lse": lse} if with_lse else {"out": out}
    safetensors_torch.save_file(inputs | results, path, {"sm_scale": "0.1147", "causal": "true"})
    return path


IN_THE_OUTPUT = [
    "softmax-scale-default",
    "exp2-without-log2e",
    "sink-dropped",
    "sink-per-split",
    "sink-wrong-scale",
    "empty-row-nan",
    "mtp-no-causal",
    "mtp-causal-shifted",
    "last-page-len-wrong",
    "block-table-truncated",
    "split-remainder-dropped",
    "split-boundary-doubled",
    "rope-dropped",
    "scores-rounded",
    "rescale-skipped",
    "fp8-p-underflow",
    "masked-split-nan",
]


@pytest.mark.parametrize(
    "fault", [*IN_THE_OUTPUT, "softmax-scale-inexact", "lse-wrong-base", "empty-row-finite-lse"]
)
def test_the_true_fault_ranks_first(tmp_path, fault):
    done = command.verify(record(tmp_path / "case.safetensors", fault))
    assert done.case["diagnosis"][:1] == [fault], done.stdout


@pytest.mark.parametrize("fault", ["sink-per-split", "scores-rounded", "split-remainder-dropped"])
def test_the_output_alone_is_enough(tmp_path, fault):
    done = command.verify(record(tmp_path / "case.safetensors", fault, with_lse=False))
    assert done.case["diagnosis"][:1] == [fault], done.stdout


def test_a_pass_has_no_diagnosis(tmp_path):
    done = command.verify(record(tmp_path / "case.safetensors", "none"))
    assert (done.returncode, done.case["diagnosis"]) == (0, [])


def test_an_uncatalogued_fault_is_not_blamed_on_another(tmp_path):
    done = command.verify(record(tmp_path / "case.safetensors", "uncatalogued"))
    assert (done.returncode, done.case["diagnosis"]) == (1, [])
    assert "No catalogue fault explains this." in done.stdout


def test_a_fault_at_some_lengths_is_described_by_them(tmp_path):
    done = command.verify(record(tmp_path / "case.safetensors", "key-off-by-one"))
    (finding,) = done.report["findings"]
    assert finding["summary"].startswith("The last key of a request has no weight")
    assert "Their lengths: 65, 129." in done.stdout
    assert "only under some condition" in done.stdout
    assert "key-off-by-one" in done.case["diagnosis"]


def test_a_length_fault_shrinks_to_one_request_that_still_fails(tmp_path):
    kernel = f"{KERNELS / 'faulty.py'}:key_off_by_one"
    run = verify(tmp_path, kernel, "--device", "cpu", "--only", "lengths-129-160")
    (line,) = [line for line in run.stdout.splitlines() if line.startswith("  rerun")]
    (saved,) = [word for word in shlex.split(line) if word.endswith(".safetensors")]
    tensors, _ = command.load(tmp_path / saved)
    assert tensors["seq_lens"].tolist() == [65]
    assert tensors["q"].shape[:2] == (1, 1)
    assert command.verify(tmp_path / saved).returncode == 1
    assert verify(tmp_path, kernel, "--device", "cpu", saved).status == 1
