"""Correct CPU kernels, in every dialect and with every liberty that `generic` allows."""

import math

import torch

VALUE_WIDTH = 512


def online_softmax(q, k, v, visible, scale, tile, backward):
    """One split of rows q [R,D] over keys k [N,D]. Returns the output and the LSE in fp32."""
    weight_type = q.dtype if q.element_size() == 2 else torch.bfloat16
    q = q.float()
    peak = torch.full((len(q), 1), -math.inf)
    total = torch.zeros(len(q), 1)
    out = torch.zeros(len(q), v.shape[-1])
    starts = range(0, len(k), tile)
    for start in reversed(starts) if backward else starts:
        keys = slice(start, start + tile)
        scores = (q @ k[keys].T * scale).masked_fill(~visible[:, keys], -math.inf)
        new_peak = torch.maximum(peak, scores.amax(1, keepdim=True))
        base = new_peak.nan_to_num(neginf=0.0)
        weights, rescale = (scores - base).exp(), (peak - base).exp()
        total = total * rescale + weights.sum(1, keepdim=True)
        out = out * rescale + weights.to(weight_type).float() @ v[keys]
        peak = new_peak
    return out / total.clamp(min=1e-30), (peak + total.log()).squeeze(1)


def merge(outs, lses):
    outs, lses = torch.stack(outs), torch.stack(lses)
    peak = lses.amax(0).nan_to_num(neginf=0.0, posinf=math.inf)
    weights = torch.where(lses == peak, 1.0, (lses - peak).exp())
    total = weights.sum(0)
    return (outs * weights[..., None]).sum(0) / total.clamp(min=1e-30)[:, None], peak + total.log()


def attend(q, k, v, scale, causal=False, sinks=None, *, tile=4096, backward=False, splits=1):
    """One request: q [T,H,D] over fp32 keys. Partial outputs are rounded if there are splits."""
    tokens, heads, _ = q.shape
    out_type = q.dtype if q.element_size() == 2 else torch.bfloat16
    limits = len(k) - (torch.arange(tokens).flip(0) if causal else torch.zeros(tokens))
    visible = torch.arange(len(k)) < limits.repeat_interleave(heads)[:, None]
    rows = q.reshape(tokens * heads, q.shape[-1])
    outs, lses = [], []
    for split in range(splits):
        keys = slice(len(k) * split // splits, len(k) * (split + 1) // splits)
        out, lse = online_softmax(rows, k[keys], v[keys], visible[:, keys], scale, tile, backward)
        outs.append(out.to(out_type).float() if splits > 1 else out)
        lses.append(lse)
    if sinks is not None:
        outs.append(torch.zeros_like(outs[0]))
        lses.append(sinks.repeat(tokens))
    out, lse = merge(outs, lses)
    return out.to(out_type).view(tokens, heads, v.shape[-1]), lse.view(tokens, heads)


def gather(cache, pages, length):
    """The first `length` rows of `pages`, in fp32."""
    used = pages[: -(-length // cache.shape[1])].long()
    return cache.view(torch.uint8)[used].view(cache.dtype).flatten(0, 1)[:length].float()


def joined(results):
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses)


def paged(**style):
    def kernel(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal, sinks=None):
        results = []
        for request, length in enumerate(seq_lens.tolist()):
            k = gather(kv_cache, block_table[request], length)
            rows = q[qo_indptr[request] : qo_indptr[request + 1]]
            results.append(attend(rows, k, k[:, :VALUE_WIDTH], sm_scale, causal, sinks, **style))
        return joined(results)

    return kernel


plain = paged()
odd_tiles_backward = paged(tile=333, backward=True)
rounded_partials = paged(splits=3)


def sink_after_rounding(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal, sinks):
    out, lse = plain(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal)
    if sinks is None:
        return out, lse
    kept = torch.sigmoid(lse - sinks).nan_to_num(0.0)
    return (out.float() * kept[..., None]).to(q.dtype), torch.logaddexp(lse, sinks)


def whole_table(q, kv_cache, block_table, seq_lens, sm_scale):
    """Gathers every page of the padded table before it looks at the lengths."""
    keys = kv_cache.index_select(0, block_table.flatten()).view(len(q), -1, kv_cache.shape[-1])
    rows = [k[:length].float() for k, length in zip(keys, seq_lens.tolist(), strict=True)]
    return joined(attend(q[[i]], k, k[:, :VALUE_WIDTH], sm_scale) for i, k in enumerate(rows))[0]


def halves(
    *,
    q_nope,
    q_pe,
    ckv_cache,
    kpe_cache,
    kv_indptr,
    kv_indices,
    kv_last_page_len,
    qo_indptr,
    sm_scale,
    causal,
    ckv_scale,
    kpe_scale,
    out,
    lse,
):
    q = torch.cat([q_nope, q_pe], -1)
    for request, last in enumerate(kv_last_page_len.tolist()):
        pages = kv_indices[kv_indptr[request] : kv_indptr[request + 1]]
        length = max(len(pages) - 1, 0) * ckv_cache.shape[1] + last
        latent, rope = gather(ckv_cache, pages, length), gather(kpe_cache, pages, length)
        if ckv_cache.element_size() == 1 and ckv_scale is not None:
            latent, rope = latent * ckv_scale, rope * kpe_scale
        rows = slice(qo_indptr[request], qo_indptr[request + 1])
        k = torch.cat([latent, rope], -1)
        out[rows], lse[rows] = attend(q[rows], k, latent, sm_scale, causal)


def page_lists(
    q, kv_cache, kv_indptr, kv_indices, seq_lens, sm_scale, q_scale, kv_scale, v_head_dim
):
    if q.element_size() == 1 and q_scale is not None:
        sm_scale *= q_scale.item()
    results = []
    for request, length in enumerate(seq_lens.tolist()):
        k = gather(kv_cache, kv_indices[kv_indptr[request] :], length)
        if kv_cache.element_size() == 1 and kv_scale is not None:
            k = k * kv_scale
        results.append(attend(q[request : request + 1], k, k[:, :v_head_dim], sm_scale))
    return joined(results)


def decode_rows(rows, scales, kv_format):
    if kv_format == "fp8_ds_mla":
        groups = rows[:, 512:528].contiguous().view(torch.float32).repeat_interleave(128, 1)
        latent = rows[:, :512].view(torch.float8_e4m3fn).float() * groups
        return torch.cat([latent, rows[:, 528:].contiguous().view(torch.bfloat16).float()], 1)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([rows & 15, rows >> 4], -1).flatten(1).long()
    powers = (scales.float() - 127).exp2().repeat_interleave(32, 1)
    return torch.cat([magnitudes, -magnitudes])[codes] * powers


def top_k(q, kv_cache, topk_indices, topk_length, sm_scale, sinks, kv_scale, kv_format):
    results = []
    for token, slots in enumerate(topk_indices):
        slots = slots if topk_length is None else slots[: topk_length[token]]
        slots = slots[slots >= 0].long()
        where = slots // kv_cache.shape[1], slots % kv_cache.shape[1]
        k = kv_cache.view(torch.uint8)[where].view(kv_cache.dtype)
        if kv_format is not None:
            k = decode_rows(k, kv_scale[where] if kv_format == "mxfp4" else None, kv_format)
        elif k.element_size() == 1 and kv_scale is not None:
            k = k.float() * kv_scale
        k = k.float()
        results.append(attend(q[token : token + 1], k, k[:, :VALUE_WIDTH], sm_scale, False, sinks))
    return joined(results)


def top_k_without_lengths(q, kv_cache, topk_indices, sm_scale, sinks):
    return top_k(q, kv_cache, topk_indices, None, sm_scale, sinks, None, None)


def expanded(q, k, v, qo_indptr, kv_indptr, sm_scale, causal, sinks):
    group = q.shape[1] // k.shape[1]
    results = []
    for request in range(len(qo_indptr) - 1):
        rows = q[qo_indptr[request] : qo_indptr[request + 1]]
        keys = slice(kv_indptr[request], kv_indptr[request + 1])
        parts = []
        for head in range(k.shape[1]):
            heads = slice(head * group, (head + 1) * group)
            own_sinks = None if sinks is None else sinks[heads]
            operands = rows[:, heads], k[keys, head].float(), v[keys, head].float()
            parts.append(attend(*operands, sm_scale, causal, own_sinks))
        results.append([torch.cat(outputs, 1) for outputs in zip(*parts, strict=True)])
    return joined(results)
