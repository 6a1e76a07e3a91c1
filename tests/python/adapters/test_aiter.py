"""How AITER is called, against a stand-in that has its kernels and their defects."""

import contextlib
import itertools
import types

import pytest

torch = pytest.importorskip("torch")

from in_process import assert_passes, call, integers, noise, paged_batch  # noqa: E402

from lastbit._worker.function import Function, UsageError  # noqa: E402
from lastbit._worker.load import load_paths  # noqa: E402


def in_fp8(batch, dtype=torch.float8_e4m3fn):
    scale = torch.ones(1)
    quantised = {name: batch[name].to(dtype) for name in ("q", "kv_cache")}
    return batch | quantised | {"q_scale": scale, "kv_scale": scale}


def test_every_type_gets_the_work_list_that_vllm_asks_for(monkeypatch):
    import aiter

    plans, plan = [], aiter.get_mla_metadata_v1

    def recorded(*tensors, **options):
        plans.append(options)
        plan(*tensors, **options)

    monkeypatch.setattr(aiter, "get_mla_metadata_v1", recorded)
    short = paged_batch([3, 0, 195], 1)
    for name, batch in (("aiter", short), ("aiter-a8w8-gfx950", in_fp8(short))):
        (out,), profile = call(name, batch)
        assert_passes(profile, **batch, out=out)
    assert [(one["fast_mode"], "intra_batch_mode" in one) for one in plans] == [(True, False)] * 2


@pytest.mark.parametrize(
    ("name", "heads", "has_kernel"),
    [
        ("aiter-a16w16-persistent-gfx950", 16, True),
        ("aiter-a8w8-gfx950", 32, True),
        ("aiter-a8w8-gfx950", 16, False),
        ("aiter-a16w16-gfx950", 16, False),
        ("aiter-a16w16-persistent-gfx942", 16, False),
    ],
)
def test_queries_without_a_mask_go_only_to_kernels_that_exist(name, heads, has_kernel):
    batch = paged_batch([5, 9], 2, heads) | {"causal": False}
    batch = in_fp8(batch) if "a8" in name else batch
    if not has_kernel:
        with pytest.raises(NotImplementedError, match="is causal"):
            call(name, batch)
        return
    (out,), profile = call(name, batch)
    assert_passes(profile, **batch, out=out)


def test_an_lse_that_one_split_leaves_unwritten_is_not_judged():
    batch = paged_batch([2] * 200, 2, page_size=2)
    (out, lse), profile = call("aiter-a16w16-gfx950", batch)
    assert_passes(profile, **batch, out=out, lse=lse)


@pytest.mark.parametrize(
    ("gpu", "kernels"),
    [
        ("gfx942", [(2, 1), (1, 1), (2, 2)]),
        ("gfx950", [(2, 1), (2, 2), (1, 1), (1, 4)]),
    ],
)
def test_eight_heads_go_to_each_kernel_for_them_and_to_no_other(monkeypatch, gpu, kernels):
    monkeypatch.setenv("STAND_IN_GPU", gpu)
    monkeypatch.setattr("lastbit._adapters.aiter.gpu_architecture", lambda _: gpu)
    called = []
    for path, queries in itertools.product(load_paths("aiter-8-heads", "cpu"), range(1, 6)):
        batch = paged_batch([9, 40], queries, heads=8)
        if path.dtypes != "bf16":
            batch = in_fp8(batch, getattr(torch, f"float8_{path.dtypes}"))
        with contextlib.suppress(NotImplementedError):
            out, *_ = Function(path.run)(batch)
            assert_passes(path.profile, **batch, out=out)
            called.append((batch["q"].element_size(), queries))
    assert called == kernels


def test_a_release_that_would_abort_on_eight_heads_is_refused(monkeypatch):
    monkeypatch.setattr("aiter.__version__", "0.1.19.post2", raising=False)
    with pytest.raises(UsageError, match=r"v0\.1\.20 or later"):
        load_paths("aiter-8-heads", "cpu")


def test_prefill_gets_keys_from_offset_zero_and_its_lse_is_transposed():
    torch.manual_seed(0)
    batch = {"q": noise(5, 2, 192), "k": noise(14, 2, 192), "v": noise(14, 2, 128)}
    batch |= {"qo_indptr": integers(0, 2, 5), "kv_indptr": integers(1, 8, 12)}
    batch |= {"sm_scale": 0.1, "causal": True}
    (out, lse), profile = call("aiter-prefill", batch)
    assert_passes(profile, **batch, out=out, lse=lse, lse_layout="tokens-heads")


@pytest.mark.parametrize(
    ("name", "gpu", "refusal"),
    [
        ("aiter", "gfx90a:sramecc+", "need a gfx942 or a gfx950"),
        ("aiter-a8w8-gfx950", "gfx942:sramecc+", "this GPU is a gfx942"),
    ],
)
def test_another_gpu_is_refused(monkeypatch, name, gpu, refusal):
    properties = types.SimpleNamespace(gcnArchName=gpu, name="AMD")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    with pytest.raises(UsageError, match=refusal):
        load_paths(name, "cuda")
