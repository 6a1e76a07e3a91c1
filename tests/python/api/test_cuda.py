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
