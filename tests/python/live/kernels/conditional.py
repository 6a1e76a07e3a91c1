"""Kernels that are wrong only under a condition, with thresholds that only bisecting finds."""

import math

import torch


def _rows(q, kv_cache, table, length, scale, kept=None):
    keys = kv_cache[table[: -(-length // kv_cache.shape[1])].long()].flatten(0, 1)[:length].float()
    keys = keys[:kept]
    return (q.float() @ keys.T * scale).softmax(-1) @ keys[:, :512]


def _decode(rows_of):
    def attention(q, kv_cache, block_table, seq_lens, sm_scale):
        requests = zip(q, block_table, seq_lens.tolist(), strict=True)
        rows = [rows_of(own, kv_cache, table, length, sm_scale) for own, table, length in requests]
        return torch.stack(rows).to(q.dtype)

    return attention


truncated = _decode(lambda *call: _rows(*call, kept=777))


def _hot_in_many_heads(q, kv_cache, table, length, scale):
    return _rows(q, kv_cache, table, length, scale * (1.25 if len(q) > 41 else 1))


hot_in_many_heads = _decode(_hot_in_many_heads)


def _two_bugs(q, kv_cache, table, length, scale):
    if kv_cache.shape[1] == 3:
        raise IndexError(f"slot {length} is out of range")
    return _hot_in_many_heads(q, kv_cache, table, length, scale)


two_bugs = _decode(_two_bugs)


def _two_exceptions(q, kv_cache, table, length, scale):
    assert len(q) > 2, "too few heads"
    if length > 1000:
        raise IndexError("too many splits")
    return _rows(q, kv_cache, table, length, scale)


two_exceptions = _decode(_two_exceptions)


def _hot_or_empty(q, kv_cache, table, length, scale):
    """A second bug lies in wait for whatever cuts the heads down to one."""
    return _hot_in_many_heads(q, kv_cache, table, length, scale) * (len(q) > 1)


hot_or_empty = _decode(_hot_or_empty)


def short_base2(q, kv_cache, block_table, seq_lens, sm_scale):
    """The path for short requests leaves its LSE in base 2."""
    lses = []
    for own, table, length in zip(q, block_table, seq_lens.tolist(), strict=True):
        keys = kv_cache[table[: -(-length // kv_cache.shape[1])].long()].flatten(0, 1)[:length]
        lse = (own.float() @ keys.float().T * sm_scale).logsumexp(-1)
        lses.append(lse / math.log(2) if length <= 192 else lse)
    return _decode(_rows)(q, kv_cache, block_table, seq_lens, sm_scale), torch.stack(lses)


def head_overrun(q, kv_cache, block_table, seq_lens, sm_scale):
    """A token stores 16 rows, whatever its heads."""
    tokens, heads, _ = q.shape
    padded = torch.nn.functional.pad(q, (0, 0, 0, max(0, 16 - heads)))
    blocks = _decode(_rows)(padded, kv_cache, block_table, seq_lens, sm_scale)
    rows = q.new_empty(tokens * heads + 16, 512)
    for token in reversed(range(tokens)):
        rows[token * heads : token * heads + blocks.shape[1]] = blocks[token]
    return rows[: tokens * heads].view(tokens, heads, 512)


def merge_of_few_parts(part_out, part_lse):
    lses = part_lse.masked_fill(part_lse.isinf(), -math.inf)[:11]
    weights = lses.softmax(0).nan_to_num()[..., None]
    return (weights * part_out[:11].float().nan_to_num(0, 0, 0)).sum(0).to(part_out.dtype)
