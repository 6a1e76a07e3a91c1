"""A kernel that can be captured in a CUDA graph: it never looks at the lengths from the host."""

import math

import torch


def attention(q, kv_cache, block_table, seq_lens, sm_scale):
    if block_table.numel() * kv_cache.shape[1] > 1 << 18:
        raise NotImplementedError("the padded table is too large")
    keys = kv_cache[block_table.long()].flatten(1, 2).float()
    unused = torch.arange(keys.shape[1], device=q.device) >= seq_lens[:, None]
    keys = keys.masked_fill(unused[..., None], 0)
    scores = (q.float() @ keys.mT * sm_scale).masked_fill(unused[:, None], -math.inf)
    weights = scores.softmax(-1).masked_fill(unused[:, None], 0)
    return (weights @ keys[..., :512]).to(q.dtype), scores.logsumexp(-1)


attention.graph = True


def frozen_lengths(q, kv_cache, block_table, seq_lens, sm_scale):
    """Wrong only in a graph, which keeps reading the first plan's tensor."""
    return attention(q, kv_cache, block_table, plans[-1], sm_scale)


plans = []
frozen_lengths.plan = lambda seq_lens: plans.append(seq_lens.clone())
frozen_lengths.graph = True
