"""The adapters, against stand-ins with the libraries' signatures, and PyTorch's CPU back ends."""

import functools

import pytest
from command import ROOT, run, verify
from runs import HERE, only, run_kernel, run_together

torch = pytest.importorskip("torch")

LIBRARIES = {"PYTHONPATH": str(HERE / "libraries")}
OLD = LIBRARIES | {"STAND_IN_VERSION": "old"}
PAGED = ["witness", "empty-first", "strides-interleaved-layers", "strides-head-major"]
QUERIES = ["causal-3", "causal-ragged", "queries-not-causal"]
SPARSE = ["witness", "topk-holes-decoys", "strides-interleaved-layers", "empty-first-sinks"]
EXPANDED = ["witness", "empty-first", "causal-empty-rows", "prefill-with-context", *QUERIES]
TORCH = [*EXPANDED, "heads-grouped", "strides-sliced", "spread", "bias"]

# The name, the environment, the trials, the profile of the first, and how many must pass.
ADAPTERS = {
    "flashinfer": ("flashinfer-fa3", LIBRARIES, [*PAGED, *QUERIES, "heads-7"], "flashinfer-fa3", 9),
    "old flashinfer": ("flashinfer-fa2", OLD, ["witness", "causal-3"], "flashinfer-fa2", 4),
    "flashmla-dense": ("flashmla-dense", LIBRARIES, [*PAGED, *QUERIES], "flashmla-dense", 8),
    "sparse decode": ("flashmla-sparse-decode", LIBRARIES, SPARSE, "flashmla-sparse-decode", 4),
    "sparse prefill": (
        "flashmla-sparse-prefill",
        LIBRARIES,
        [*SPARSE, "topk-length-nan", "topk-past-cache-nan"],
        "flashmla-sparse-prefill",
        6,
    ),
    "vllm": ("vllm-triton", LIBRARIES, PAGED, "vllm-triton", 7),
    "aiter": (
        "aiter",
        LIBRARIES,
        ["flat", "causal-2", "empty-first+*", "causal-3+*"],
        "aiter-a16w16-persistent-gfx950",
        8,
    ),
    "aiter truncating": (
        "aiter-a8w8-gfx942",
        LIBRARIES | {"STAND_IN_GPU": "gfx942"},
        ["witness", "bias"],
        "aiter-a8w8-gfx942",
        2,
    ),
    "deepgemm": ("deepgemm-indexer", LIBRARIES, ["*"], "deepgemm-indexer", 17),
    "old deepgemm": ("deepgemm-indexer", OLD, ["*ragged"], "deepgemm-indexer", 2),
    "ascend": ("ascend", LIBRARIES, [*PAGED, *QUERIES], "ascend", 5),
    "ascend prefill": ("ascend-prefill", LIBRARIES, EXPANDED, "ascend", 7),
    "ascend chunks": ("ascend-chunked-prefill", LIBRARIES, ["*bf16"], "ascend", 6),
    "ascend cache": ("ascend-cache-write", LIBRARIES, ["*"], "ascend", 11),
    "ascend preprocess": ("ascend-preprocess", LIBRARIES, ["*checkpoint-nz.bf16"], "ascend", 1),
    "torch-math": ("torch-math", {}, TORCH, "torch-math", 16),
    "torch-flash": ("torch-flash", {}, TORCH, "torch-flash-cpu", 16),
}


def gpu_only_library(folder):
    (folder / "flash_mla.py").write_text(
        "def get_mla_metadata(*_): raise RuntimeError('Tensor must be on CUDA')\n"
        "flash_mla_with_kvcache = None\n"
    )
    return run_kernel(folder, "flashmla-dense", *only("witness"), PYTHONPATH=str(folder))


def changed_stand_in(folder, name, change, *ids):
    """`change` runs before the kernel is loaded."""
    (folder / "sitecustomize.py").write_text(change)
    return run_kernel(folder, name, *only(*ids), PYTHONPATH=f"{folder}:{HERE / 'libraries'}")


def npu_fault(folder):
    change = """
import torch_npu
right = torch_npu.npu_fused_infer_attention_score
def faulty(*args, **kwargs):
    if kwargs["block_size"] == 16:
        raise RuntimeError("NPU function error: aicore exception, driver error 507015")
    return right(*args, **kwargs)
torch_npu.npu_fused_infer_attention_score = faulty
"""
    return changed_stand_in(folder, "ascend", change, "pages-16-decoys")


def newer_library(folder):
    change = "import flash_mla\nflash_mla.flash_mla_with_kvcache = lambda *_, **__: [][0]"
    return changed_stand_in(folder, "flashmla-dense", change, "witness")


def older_library(folder):
    change = "import aiter; aiter.__version__ = '0.1.18.post1'"
    return changed_stand_in(folder, "aiter-a16w16-gfx950", change)


def missing_library(folder):
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['deep_gemm'] = None")
    return run_kernel(folder, "deepgemm-indexer", PYTHONPATH=str(folder))


def faulty_library(folder):
    words = only("length-65-alone")
    done = run_kernel(folder, "vllm-triton", *words, STAND_IN_FAULT="last-key", **LIBRARIES)
    done.saved = run("inspect", folder / done.case["path"]).stdout
    return done


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def job(name, variables, ids, folder):
        return run_kernel(folder, name, *only(*ids), **variables)

    jobs = {key: functools.partial(job, *entry[:3]) for key, entry in ADAPTERS.items()}
    jobs |= {job.__name__: job for job in (gpu_only_library, missing_library, faulty_library)}
    jobs |= {job.__name__: job for job in (npu_fault, newer_library, older_library)}
    return run_together(tmp_path_factory, jobs)


@pytest.mark.parametrize("key", ADAPTERS)
def test_a_correct_library_passes(runs, key):
    done, (*_, profile, passes) = runs[key], ADAPTERS[key]
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.case["profile"] == profile
    assert list(done.verdicts.values()).count("pass") == passes, done.stdout


def test_a_faulty_library_fails_and_is_named_in_the_saved_case(runs):
    done = runs["faulty_library"]
    assert done.returncode == 1
    assert "key-off-by-one" in done.case["diagnosis"]
    assert "vLLM" in done.saved


def test_what_flashinfer_calls_unsupported_is_skipped(runs):
    case = runs["flashinfer"].cases["heads-7"]
    assert case["verdict"] == "skipped"
    assert case["message"].endswith("this boundary is unsupported")


def test_a_missing_library_is_bad_usage(runs):
    done = runs["missing_library"]
    assert done.returncode == 2
    assert "DeepGEMM is not installed" in done.stderr and "--python" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_library_that_needs_a_gpu_does_not_fail_on_the_cpu(runs):
    done = runs["gpu_only_library"]
    assert done.returncode == 2
    assert "needs a GPU" in done.case["message"]


def test_a_device_fault_is_a_failure_whatever_its_words(runs):
    assert runs["npu_fault"].returncode == 1


def test_a_library_of_the_wrong_version_gets_advice_and_no_blame(runs):
    newer, older = runs["newer_library"], runs["older_library"]
    assert (newer.returncode, older.returncode) == (2, 2)
    assert "ba89a34" in newer.stdout and "FAIL" not in newer.stdout
    assert "v0.1.19" in older.stderr


def test_an_unknown_name_lists_the_known_ones_without_python():
    done = run("verify", "--kernel", "flashinfer", "--python", "/no/such/python")
    assert done.returncode == 2
    known = done.stderr.strip().rpartition(": ")[2].split(", ")
    assert {entry[0] for entry in ADAPTERS.values()} <= set(known)
    manual = (ROOT / "docs/adapters.md").read_text()
    assert [name for name in known if name.partition("-gfx")[0] not in manual] == []


def load_fault(name):
    from safetensors import safe_open

    path = ROOT / "docs/cases" / f"{name}.safetensors"
    assert verify(path).returncode == 1
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {key: file.get_tensor(key) for key in names}, float(file.metadata()["sm_scale"])


def test_the_recorded_cudnn_fault_is_a_finite_mask():
    case, scale = load_fault("cudnn-finite-mask")
    q, k, v = (case[name][:, 0].double() for name in "qkv")
    scores = q @ k.T * scale + torch.full((2, 3), -65504.0).triu(2)
    assert (scores.softmax(-1) @ v).bfloat16().equal(case["out"][:, 0])


def test_the_recorded_vllm_fault_is_a_16_bit_score():
    case, scale = load_fault("vllm-one-head")
    key = case["kv_cache"][case["block_table"][0, 0], 0]
    assert case["q"][0, 0].double() @ key.double() == 946
    assert case["lse"].item() / scale == pytest.approx(944)  # bf16 has 944 and 948.


def load_paged_fault(name):
    """Also the queries, keys and values of its one head and request."""
    case, scale = load_fault(name)
    pages, keys = case["block_table"][0].long(), case["seq_lens"].item()
    k, v = (case[cache][pages].flatten(0, 2)[:keys] for cache in ("k_cache", "v_cache"))
    return case, scale, case["q"][:, 0], k, v


def test_the_recorded_unified_fault_masks_values_by_a_blocks_first_query():
    case, scale, q, k, v = load_paged_fault("vllm-unified-window")
    query, key = torch.arange(70)[:, None], torch.arange(70)
    scores = (q.double() @ k.double().T * scale).masked_fill((query - key).abs() > 16, -torch.inf)
    weights = scores.softmax(-1) * (key <= query // 16 * 16 + 16)
    assert (weights @ v.double() - case["out"][:, 0]).abs().max() < 1e-3


def test_the_recorded_flashinfer_fault_scales_twice_and_caps_the_bias():
    case, scale, q, k, v = load_paged_fault("flashinfer-alibi-softcap")
    biased = q.double() @ k.double().T * scale + case["alibi_slopes"] * torch.arange(len(k))
    weights = (30 * torch.tanh(biased * scale / 30)).softmax(-1)
    assert (weights @ v.double() - case["out"][:, 0]).abs().max() < 4e-3


def test_the_recorded_sglang_fault_is_16_bit_products():
    case, scale, q, k, v = load_paged_fault("sglang-one-head")
    weights = ((q * k).double().sum(1) * scale).softmax(0)
    assert (weights @ v.double()).half().equal(case["out"][0, 0])


def test_the_recorded_sink_faults_are_infinite_lses():
    assert load_fault("fa3-sink-no-keys")[0]["lse"].item() == -torch.inf
    case, scale, q, k, _ = load_paged_fault("sglang-sink-overflow")
    assert (
        case["lse"].isposinf() and (case["sinks"] - q.float() @ k.float().T * scale).exp().isinf()
    )


def test_the_newest_deepgemm_is_refused_on_blackwell(monkeypatch):
    from in_process import load_paths

    from lastbit._worker.function import UsageError

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    with pytest.raises(UsageError, match="needs MX scales"):
        load_paths("deepgemm-indexer", "cuda")
