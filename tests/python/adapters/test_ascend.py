"""What the Ascend adapters rearrange, against a stand-in for torch_npu."""

import pytest

torch = pytest.importorskip("torch")

from in_process import assert_passes, call, integers, noise, paged_batch  # noqa: E402


def split(batch):
    q_nope, q_pe = batch.pop("q").split([512, 64], -1)
    ckv_cache, kpe_cache = batch.pop("kv_cache").split([512, 64], -1)
    return batch | {"q_nope": q_nope, "q_pe": q_pe, "ckv_cache": ckv_cache, "kpe_cache": kpe_cache}


@pytest.mark.parametrize("name", ["ascend-nz", "ascend-v2", "ascend-v2-nz"])
@pytest.mark.parametrize("queries", [1, 3])
def test_decode_in_each_layout(name, queries):
    batch = split(paged_batch([40, 17], queries, heads=4))
    out, profile = call(name, batch)
    assert_passes(profile, **batch, out=out)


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
