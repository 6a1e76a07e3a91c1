"""Tensors on a GPU."""

import pytest
from calls import as_torch, decode, rounded

import lastbit

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def on_gpu(pages):
    call = decode()
    out = as_torch(rounded(**call)[0]).cuda()
    tensors = {name: as_torch(value).cuda() for name, value in call.items() if name != "sm_scale"}
    cache = torch.empty(pages, 2, 16, 576, dtype=torch.bfloat16, device="cuda")[:, 1]
    cache[:12] = tensors["kv_cache"]
    return out, call | tensors | {"kv_cache": cache}


@pytest.mark.parametrize(("pages", "copied"), [(12, 12), (20_000, 6)])
def test_of_a_large_cache_only_the_pages_in_use_are_copied(pages, copied):
    out, call = on_gpu(pages)
    lastbit.assert_attention(out, **call)
    with pytest.raises(AssertionError) as caught:
        lastbit.assert_attention(-out, **call)
    assert len(caught.value.case["kv_cache"]) == copied


def test_the_recorder_leaves_a_graph_capture_alone(tmp_path):
    out, call = on_gpu(12)
    recorder = lastbit.Recorder(tmp_path)
    kernel = recorder.wrap(lambda **inputs: out.clone())
    kernel(**call)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        kernel(**call)
    assert lastbit.verify(*recorder.paths)


@pytest.mark.parametrize("tier", ["bound", "tight"])
def test_cuda_tensors_are_judged_where_they_lie(tier, monkeypatch):
    out, call = on_gpu(20_000)
    cpu = lastbit.verify(out, **call, tier=tier, judge="cpu")
    monkeypatch.setattr(torch.Tensor, "cpu", lambda _: pytest.fail("a tensor was copied"))
    cuda = lastbit.assert_attention(out, **call, tier=tier)
    assert (cpu.judge, cuda.judge) == ("cpu", "cuda")
    assert "CUDA judge" in cuda.report
    assert cuda.row_ratios == pytest.approx(cpu.row_ratios, rel=0.01)
    assert cuda.error.rms == pytest.approx(cpu.error.rms, rel=0.01)


def test_it_waits_for_the_callers_stream():
    out, call = on_gpu(12)
    late = torch.zeros_like(out)
    lastbit.assert_attention(out, **call)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(out)
        assert lastbit.assert_attention(late, **call).judge == "cuda"


def test_a_failure_and_bad_input_are_explained_as_on_the_cpu():
    out, call = on_gpu(12)
    cpu, cuda = (lastbit.verify(out * 1.02, **call, judge=judge) for judge in ("cpu", None))
    assert (cuda.verdict, cuda.judge, cuda.diagnosis) == ("fail", "cuda", cpu.diagnosis)
    assert cuda.worst_ratio == pytest.approx(cpu.worst_ratio, rel=0.01)
    call["kv_cache"][call["block_table"][1, 0], 2, 5] = torch.nan
    with pytest.raises(ValueError, match=r"holds NaN in slot \d+ \(key 2 of request 1\)"):
        lastbit.verify(out, **call)


def test_host_arrays_are_uploaded_if_asked():
    call = decode()
    assert lastbit.verify(rounded(**call), **call).judge == "cpu"
    assert lastbit.assert_attention(rounded(**call), **call, judge="cuda").judge == "cuda"


def test_check_sdpa_uses_the_gpu():
    q, k, v = torch.randn(3, 2, 4, 200, 64, dtype=torch.float16, device="cuda")
    mask = torch.rand(200, 200, device="cuda") < 0.8
    with lastbit.check_sdpa() as check:
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.nn.functional.scaled_dot_product_attention(q[:1], k[:1], v[:1], attn_mask=mask)
    assert [call.result.judge for call in check.calls] == ["cuda", "cuda"]
