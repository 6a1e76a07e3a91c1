"""The arithmetic that the stand-in libraries share: fp64, one request at a time."""

import os

import torch


def attend(q, k, v, scale, causal=False, sinks=None):
    """q [n,H,D], k [L,1 or H,D] and v give fp64 out [n,H,Dv], and the natural LSE without sinks."""
    if os.environ.get("STAND_IN_FAULT") == "last-key" and len(k) > 1:
        k, v = k[:-1], v[:-1]
    q, k, v = (one.double().transpose(0, 1) for one in (q, k, v))
    queries, keys = q.shape[1], k.shape[1]
    scores = (q @ k[0].T if len(k) == 1 else q @ k.mT) * scale
    if causal:
        scores.masked_fill_(torch.ones(queries, keys).triu(keys - queries + 1) > 0, -torch.inf)
    lse = scores.logsumexp(-1)
    total = lse if sinks is None else torch.logaddexp(lse, sinks.double()[:, None])
    weights = torch.where(scores == -torch.inf, 0, (scores - total[..., None]).exp())
    return (weights @ (v[0] if len(v) == 1 else v)).transpose(0, 1), lse.T


def gather(cache, pages, length):
    """The first keys of these pages of a cache [pages,page_size,...]."""
    keys = torch.arange(int(length))
    raw = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    return raw[pages[keys // cache.shape[1]].long(), keys % cache.shape[1]].view(cache.dtype)


def stacked(results):
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def require_int32(*tensors):
    assert all(tensor.dtype == torch.int32 for tensor in tensors)


def is_old():
    """Whether to offer the interface of the library's earlier versions."""
    return os.environ.get("STAND_IN_VERSION") == "old"
