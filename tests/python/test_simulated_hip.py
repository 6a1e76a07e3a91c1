"""The HIP kernel's source, run on the CPU. The simulation is slow, so the cases are small."""

import ml_dtypes
import numpy as np
import pytest
from command import LASTBIT, save, verify

LIBRARY = LASTBIT.parent / "tests" / "kernels" / "liblastbit_simulated_hip.so"
PAGES, PAGE_SIZE, HEADS = 30, 7, 5


def paged(random):
    """Several row groups, three splits, an empty request, and more queries than keys."""
    return 9, {
        "block_table": np.int32([random.permutation(PAGES - 1)[:20] + 1 for _ in range(4)]),
        "seq_lens": np.int32([131, 0, 2, 64]),
        "qo_indptr": np.int32([0, 4, 5, 8, 9]),
    }


def sparse(random):
    """Holes, a leading split of nothing but holes, and a list that is cut short."""
    slots = random.integers(PAGE_SIZE, PAGES * PAGE_SIZE, (2, 100), dtype=np.int32)
    slots[random.random(slots.shape) < 0.2] = -1
    slots[0, :64] = -1
    return 2, {"topk_indices": slots, "topk_length": np.int32([100, 33])}


def make_case(path, index, cache_format, sinks):
    random = np.random.default_rng(0)
    tokens, tensors = index(random)
    metadata = {"format": "lastbit-case", "version": "1", "sm_scale": "0.0721"}
    metadata["causal"] = str(index is paged).lower()
    tensors["q"] = random.standard_normal((tokens, HEADS, 576)).astype(ml_dtypes.bfloat16)
    cache = random.standard_normal((PAGES, PAGE_SIZE, 576))
    cache[0] = np.nan
    if cache_format == "bf16":
        tensors["kv_cache"] = cache.astype(ml_dtypes.bfloat16)
    else:
        tensors["kv_cache"] = (cache / 0.037).astype(ml_dtypes.float8_e4m3fnuz).view(np.uint8)
        tensors["kv_scale"] = np.float32([0.037])
        metadata["kv_format"] = cache_format
    if sinks:
        tensors["sinks"] = np.float32([-np.inf, np.inf, 4, 6, -20])
    return save(path, tensors, metadata)


@pytest.mark.parametrize("tier", ["tight", "exact"])
@pytest.mark.parametrize("cache_format", ["bf16", "e4m3fnuz"])
def test_it_keeps_its_contract_and_follows_its_recipe(tmp_path, cache_format, tier):
    cases = [
        make_case(tmp_path / f"{index.__name__}-{sinks}.safetensors", index, cache_format, sinks)
        for index in (paged, sparse)
        for sinks in (False, True)
    ]
    done = verify("--kernel", LIBRARY, "--tier", tier, "--failures", tmp_path / "failures", *cases)
    assert [case["verdict"] for case in done.report["cases"]] == ["pass"] * 4, done.stdout
