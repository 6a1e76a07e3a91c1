"""Calls an adapter here, which spares a start of PyTorch for each."""

import sys

import torch
from runs import HERE

import lastbit
from lastbit._worker.function import Function
from lastbit._worker.load import load_paths

sys.path.append(str(HERE / "libraries"))


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def noise(*shape):
    return torch.randn(*shape).bfloat16()


def call(name, fields, **more):
    """What the adapter's first path returns, and that path's profile."""
    path = load_paths(name, "cpu")[0]
    return Function(path.run)(fields | more), path.profile or "generic"


def assert_passes(profile, **fields):
    result = lastbit.verify(profile=profile, **fields)
    assert result.verdict == "pass", result.report


def paged_batch(lengths, queries, heads=16, page_size=16):
    """The index and queries of a decode, and a cache to go with them."""
    torch.manual_seed(0)
    width = -(-max(lengths) // page_size) + 1
    pages = len(lengths) * width
    return {
        "q": noise(len(lengths) * queries, heads, 576),
        "kv_cache": noise(pages, page_size, 576),
        "block_table": torch.randperm(pages).int().view(len(lengths), width),
        "seq_lens": integers(*lengths),
        "qo_indptr": integers(*range(0, len(lengths) * queries + 1, queries)),
        "sm_scale": 0.05,
        "causal": True,
    }
