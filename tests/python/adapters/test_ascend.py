"""What the Ascend adapters rearrange, against a stand-in for torch_npu."""

import types

import pytest

torch = pytest.importorskip("torch")

from in_process import assert_passes, call, integers, noise, paged_batch  # noqa: E402

import lastbit  # noqa: E402
from lastbit._worker.function import Function  # noqa: E402
from lastbit._worker.load import load_paths  # noqa: E402


def split(batch):
    q_nope, q_pe = batch.pop("q").split([512, 64], -1)
    ckv_cache, kpe_cache = batch.pop("kv_cache").split([512, 64], -1)
    return batch | {"q_nope": q_nope, "q_pe": q_pe, "ckv_cache": ckv_cache, "kpe_cache": kpe_cache}


@pytest.mark.parametrize("name", ["ascend-nz", "ascend-v2", "ascend-v2-nz", "ascend-v2-graph"])
@pytest.mark.parametrize("queries", [1, 3])
def test_decode_in_each_layout(name, queries):
    batch = split(paged_batch([40, 17], queries, heads=4))
    out, profile = call(name, batch)
    assert_passes(profile, **batch, out=out)


@pytest.mark.parametrize("queries", [1, 3])
def test_fp8_decode_gets_bf16_rope_parts_and_a_scale_for_each_row(queries):
    batch = paged_batch([140, 17], queries, heads=4, page_size=128)
    batch |= {name: batch[name].to(torch.float8_e4m3fn) for name in ("q", "kv_cache")}
    batch = split(batch) | {"q_scale": torch.tensor([0.7]), "kv_scale": torch.tensor([1.9])}
    out, profile = call("ascend-v2-fp8", batch)
    assert_passes(profile, **batch, out=out)


def test_one_graph_serves_batches_of_one_shape(monkeypatch):
    import npu_graphs

    graphs, new = [], npu_graphs.NPUGraph
    monkeypatch.setattr("npu_graphs.NPUGraph", lambda: graphs.append(new()) or graphs[-1])
    decode = Function(load_paths("ascend-v2-graph", "cpu")[0].run)
    captures = []
    for lengths in ([40, 17], [3, 45], [3, 45, 9]):
        batch = split(paged_batch(lengths, 1, heads=4))
        batch["ckv_cache"] = batch["ckv_cache"] + lengths[0]
        assert_passes("ascend", **batch, out=decode(batch))
        captures.append(len(graphs))
    assert captures == [1, 1, 2]


def test_a_graph_that_keeps_the_lengths_of_its_capture_fails(monkeypatch):
    import npu_graphs

    def to_nowhere(stream, handle):
        begin(stream, types.SimpleNamespace())

    begin = npu_graphs.graph_task_update_begin
    monkeypatch.setattr("npu_graphs.graph_task_update_begin", to_nowhere)
    batch = split(paged_batch([40, 17], 1, heads=4))
    out, profile = call("ascend-v2-graph", batch)
    assert lastbit.verify(profile=profile, **batch, out=out).verdict == "fail"


def test_a_graph_declines_requests_with_unlike_numbers_of_queries():
    batch = split(paged_batch([40, 17], 2, heads=4)) | {"qo_indptr": integers(0, 1, 4)}
    with pytest.raises(NotImplementedError, match="as many queries"):
        call("ascend-v2-graph", batch)


def test_the_gather_is_judged_by_attention_over_its_keys():
    whole = paged_batch([70, 0, 17], 1, heads=2)
    batch = split(dict(whole))
    out, profile = call("ascend-cache-load", batch, q=whole["q"])
    assert_passes(profile, **batch, out=out)


@pytest.mark.parametrize("name", ["ascend-cache-rows", "ascend-rope"])
def test_rows_that_an_operator_returns_are_judged_in_the_cache(name):
    torch.manual_seed(0)
    write = {"kv": noise(3, 576), "gamma": noise(512), "cos": noise(3, 32), "sin": noise(3, 32)}
    write |= {"slot_mapping": integers(5, -1, 2), "epsilon": 1e-6}
    for part, width in (("ckv", 512), ("kpe", 64)):
        write[f"{part}_cache"] = noise(2, 4, width)
        write[f"out_{part}_cache"] = write[f"{part}_cache"].clone()
    _, profile = call(name, write)
    assert_passes(profile, op="cache_write", **write)


def test_merge_and_projection():
    torch.manual_seed(0)
    parts = {"part_out": noise(3, 5, 2, 128), "part_lse": torch.randn(3, 5, 2)}
    out, profile = call("ascend-merge", parts)
    assert_passes(profile, op="merge_states", **parts, out=out)
    product = {"x": noise(5, 2, 128), "weight": noise(2, 128, 32)}
    out, profile = call("ascend-projection", product)
    assert_passes(profile, op="projection", **product, out=out)
