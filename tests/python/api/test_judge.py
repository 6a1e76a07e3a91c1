"""Choosing the judge, on a simulated GPU. test_cuda.py has the tests that need a real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from calls import decode, rounded
from command import LASTBIT, ROOT, verify

import lastbit

DRIVER = LASTBIT.parent / "tests/cuda_judge/libsimulated_driver.so"

# The simulated GPU's memory is the host's, so PyTorch's CPU tensors can stand for CUDA ones.
IN_PLACE = """
import types, pytest, torch, lastbit
from calls import as_torch, decode, rounded
from lastbit import _gpu, _pages

_gpu._device_of = lambda value: 0 if torch.is_tensor(value) else None
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.current_stream = lambda _: types.SimpleNamespace(cuda_stream=0)
copies, on_host = [], _pages.on_host
_pages.on_host = lambda *call: copies.append(call) or on_host(*call)

out = tuple(map(as_torch, rounded(**decode())))
call = {name: as_torch(value) for name, value in decode().items()}
call["kv_cache"] = torch.stack([call["kv_cache"]] * 2, 1)[:, 1]
cuda = lastbit.assert_attention(out, **call)
with lastbit.check_sdpa() as check:
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 2, 2, 9, 16), is_causal=True)
assert (cuda.judge, check.calls[0].result.judge, copies) == ("cuda", "cuda", [])

cpu = lastbit.verify(out, **call, judge="cpu")
assert cpu.judge == "cpu" and cuda.row_ratios == pytest.approx(cpu.row_ratios, rel=0.01)
assert cuda.error.rms == pytest.approx(cpu.error.rms)
with pytest.raises(AssertionError, match="CUDA judge") as caught:
    lastbit.assert_attention(-out[0], **call)
assert caught.value.case["kv_cache"].shape == (12, 16, 576)
call["q"][1, 2, 3] = torch.nan
with pytest.raises(ValueError, match="'q' holds NaN in token 1, head 2"):
    lastbit.verify(out, **call)
"""


@pytest.fixture
def simulated(tmp_path):
    """The environment of a process that finds the simulated GPU."""
    if not DRIVER.exists():
        pytest.skip("the simulated driver is not built")
    for name in ("libcuda.so.1", "libnvrtc.so.13"):
        (tmp_path / name).symlink_to(DRIVER)
    folders = dict.fromkeys(("LD_LIBRARY_PATH", "LASTBIT_NVRTC", "XDG_CACHE_HOME"), str(tmp_path))
    return os.environ | folders | {"PYTHONPATH": f"{ROOT / 'python'}:{Path(__file__).parent}"}


@pytest.fixture
def case_file(tmp_path):
    out, lse = rounded(**decode())
    lastbit.Case(**decode(), out=out, lse=lse).save(tmp_path / "decode.safetensors")
    return tmp_path / "decode.safetensors"


def test_reports_say_which_judge_ran(simulated, case_file):
    cpu, cuda = (verify(case_file, *flag, env=simulated) for flag in ((), ("--judge", "cuda")))
    assert (cpu.case["judge"], cuda.case["judge"], cuda.returncode) == ("cpu", "cuda", 0)
    assert "[tight, generic, CUDA judge]" in cuda.stdout
    assert cuda.case["worst_ratio"] == pytest.approx(cpu.case["worst_ratio"], rel=0.01)


def test_it_judges_live_runs(simulated):
    done = verify("--kernel", "emulator", "--only", "heads-1", "--judge", "cuda", env=simulated)
    assert (done.returncode, done.case["judge"]) == (0, "cuda")


def test_it_judges_a_suite_under_pytest(simulated, tmp_path):
    (tmp_path / "test_suite.py").write_text(
        "from lastbit import suite_test\n"
        "test_it = suite_test('emulator:partial-tile-dropped', only='heads-1', judge='cuda')\n"
    )
    words = [sys.executable, "-m", "pytest", "-p", "lastbit._pytest_plugin", "test_suite.py"]
    alone = simulated | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(words, env=alone, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "[tight, generic, CUDA judge]" in done.stdout
    assert "--judge cuda" in done.stdout


def test_what_is_compiled_is_kept_unless_it_is_damaged(simulated, case_file, tmp_path):
    assert verify(case_file, "--judge", "cuda", env=simulated).returncode == 0
    (kept,) = (tmp_path / "lastbit").iterdir()
    whole, written = kept.read_bytes(), kept.stat().st_mtime_ns
    assert verify(case_file, "--judge", "cuda", env=simulated).returncode == 0
    assert kept.stat().st_mtime_ns == written
    kept.write_bytes(whole[:-1])
    assert verify(case_file, "--judge", "cuda", env=simulated).returncode == 0
    assert kept.read_bytes() == whole


def test_without_a_gpu_the_cuda_judge_is_refused(case_file):
    done = verify(case_file, "--judge", "cuda", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 2
    assert "the CUDA judge cannot run here" in done.stderr


def test_an_unknown_judge_is_refused(case_file):
    assert lastbit.verify(case_file).judge == "cpu"
    with pytest.raises(ValueError, match="judge 'gpu'"):
        lastbit.verify(case_file, judge="gpu")


def test_tensors_that_pass_are_not_copied(simulated):
    pytest.importorskip("torch")
    subprocess.run([sys.executable, "-c", IN_PLACE], env=simulated, check=True)
