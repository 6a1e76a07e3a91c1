"""Kernels of the op `paged_attention` and of DeepSeek V4, right and faulty."""

import math

import torch


def _softmax(scores, values, sinks):
    """[..., keys] and [..., keys, width]. A row with no keys gives zeros."""
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks)
    weights = (scores - lse.nan_to_num(neginf=0.0, posinf=math.inf)[..., None]).exp()
    return weights @ values, lse


def _scaled(cache, scale, pages, slots):
    rows = cache[pages, slots].float()
    if scale is None:
        return rows
    return rows * (scale[pages, slots] if scale.dim() == 3 else scale)[..., None]


def _attend(
    q, caches, table, lengths, offsets, scale, causal, sinks=None, scales=(None, None), faulty=False
):
    (k_cache, v_cache), heads = caches, q.shape[1]
    page_size, kv_heads = k_cache.shape[1:3]
    group = heads // kv_heads
    kv_head = torch.arange(heads) // group
    if faulty:  # The group is rounded up to a power of two, and values get the keys' strides.
        kv_head = (torch.arange(heads) >> (group - 1).bit_length()).clamp(max=kv_heads - 1)
        v_cache = v_cache.as_strided(v_cache.shape, k_cache.stride(), v_cache.storage_offset())
    width = q.shape[2] // 64 * 64 if faulty else q.shape[2]
    out = torch.empty(*q.shape[:2], v_cache.shape[3])
    lse = torch.empty(q.shape[:2])
    for request, length in enumerate(lengths.tolist()):
        first, end = offsets[request : request + 2].tolist()
        keys = torch.arange(length)
        pages, slots = table[request, keys // page_size].long(), keys % page_size
        k, v = (
            _scaled(c, s, pages, slots)[:, kv_head].transpose(0, 1)
            for c, s in zip((k_cache, v_cache), scales, strict=True)
        )
        scores = q[first:end, :, :width].float().transpose(0, 1) @ k[..., :width].mT * scale
        tokens = torch.arange(end - first)
        if faulty:
            tokens %= 128
        if causal:
            scores.masked_fill_(keys > (tokens + length - (end - first))[:, None], -math.inf)
        own = _softmax(scores, v, None if sinks is None else sinks[:, None])
        out[first:end], lse[first:end] = (part.transpose(0, 1) for part in own)
    return out, lse


def _kernel(faulty):
    def attention(q, k_cache, v_cache, block_table, seq_lens, qo_indptr, sm_scale, causal, sinks):
        index = (block_table, seq_lens, qo_indptr)
        out, lse = _attend(q, (k_cache, v_cache), *index, sm_scale, causal, sinks, faulty=faulty)
        return out.to(q.dtype), lse

    return attention


right = _kernel(faulty=False)
four_faults = _kernel(faulty=True)


def finite_sinks(q, k_cache, v_cache, block_table, seq_lens, qo_indptr, sm_scale, causal, sinks):
    """As in every library's kernel, a sink of +inf gives NaN."""
    out, lse = right(q, k_cache, v_cache, block_table, seq_lens, qo_indptr, sm_scale, causal, sinks)
    if sinks is not None:
        out[:, sinks == math.inf] = math.nan
    return out, lse


def fp8(
    q,
    k_cache,
    v_cache,
    block_table,
    seq_lens,
    qo_indptr,
    sm_scale,
    causal,
    v_head_dim,
    q_scale,
    k_scale,
    v_scale,
    out_scale,
):
    dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
    q = q.float()
    if q_scale is not None:
        q = q * q_scale.repeat_interleave(q.shape[1] // len(q_scale))[:, None]
    index = (block_table, seq_lens, qo_indptr)
    out, lse = _attend(q, (k_cache, v_cache), *index, sm_scale, causal, None, (k_scale, v_scale))
    if out_scale is None:
        return out.to(dtype), lse
    return (out / out_scale).clamp(-448, 448).to(torch.float8_e4m3fn), lse


def latent_heads(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal):
    """MLA with several KV heads."""
    caches = (kv_cache, kv_cache[..., :512])
    out, lse = _attend(q, caches, block_table, seq_lens, qo_indptr, sm_scale, causal)
    return out.to(q.dtype), lse


def _v4_keys(cache, slots):
    """Decodes slots of an fp8_ds_v4 cache."""
    size = cache.shape[1]
    pages = cache.as_strided((len(cache), size * 584), (cache.stride(0), 1))
    page, key = (slots // size)[:, None], (slots % size)[:, None]
    body = pages[page, key * 576 + torch.arange(576)]
    at = size * 576 + key * 8 + torch.arange(7)
    scales = torch.exp2(pages[page, at].float() - 127).repeat_interleave(64, 1)
    latent = body[:, :448].contiguous().view(torch.float8_e4m3fn).float() * scales
    return torch.cat([latent, body[:, 448:].contiguous().view(torch.bfloat16).float()], 1)


def _v4_kernel(faulty):
    def attention(
        q,
        kv_cache,
        topk_indices,
        topk_length,
        extra_kv_cache,
        extra_topk_indices,
        extra_topk_length,
        sinks,
        sm_scale,
    ):
        lists = [(kv_cache, topk_indices, topk_length)]
        if extra_kv_cache is not None:
            lengths = None if faulty else extra_topk_length
            lists.append((extra_kv_cache, extra_topk_indices, lengths))
        out, lse = torch.empty_like(q), torch.empty(q.shape[:2])
        for token in range(len(q)):
            keys = []
            for cache, indices, lengths in lists:
                slots = indices[token, : None if lengths is None else lengths[token]].long()
                keys.append(_v4_keys(cache, slots[slots >= 0]))
            both = torch.cat(keys)
            out[token], lse[token] = _softmax(q[token].float() @ both.T * sm_scale, both, sinks)
        return out, lse

    return attention


v4 = _v4_kernel(faulty=False)
v4_extra_length_ignored = _v4_kernel(faulty=True)
