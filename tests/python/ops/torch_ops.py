"""Each op around attention in plain PyTorch, written from its definition and as a user would.

They ask for their inputs by name, so `lastbit verify --kernel torch_ops.py:NAME` runs them.
"""

import math

import torch

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _logits(q, weights, k, k_scale):
    return (weights[:, None] * (q.float() @ k.float().T).relu()).sum(0) * k_scale


def indexer(q, weights, k, k_scale, cu_seqlen_ks, cu_seqlen_ke):
    keys = k.float() * k_scale[:, None]
    logits = (torch.einsum("thd,nd->thn", q.float(), keys).relu() * weights[..., None]).sum(1)
    column = torch.arange(len(k))
    visible = (column >= cu_seqlen_ks[:, None]) & (column < cu_seqlen_ke[:, None])
    return logits.masked_fill(~visible, -math.inf)


def paged_indexer(q, weights, kv_cache, block_table, seq_lens, qo_indptr, max_context_len):
    width, page_size = q.shape[-1], kv_cache.shape[1]
    pages = kv_cache.flatten(1)
    keys = pages[:, : page_size * width].reshape(-1, page_size, width)
    scales = pages[:, page_size * width :].contiguous().view(torch.float32)
    logits = torch.full((len(q), max_context_len), -math.inf)
    for request, table in enumerate(block_table.long()):
        first, end = qo_indptr[request : request + 2].tolist()
        for token in range(first, end):
            count = max(int(seq_lens[request]) - (end - 1 - token), 0)
            k = keys[table].flatten(0, 1)[:count].view(FP8)
            k_scale = scales[table].flatten()[:count]
            logits[token, :count] = _logits(q[token], weights[token], k, k_scale)
    return logits


def topk(logits, cu_seqlen_ks, cu_seqlen_ke, top_k):
    indices = torch.full((len(logits), top_k), -1, dtype=torch.int32)
    for row, (first, end) in enumerate(zip(cu_seqlen_ks, cu_seqlen_ke, strict=True)):
        best = logits[row, first:end].topk(min(top_k, int(end - first))).indices
        indices[row, : len(best)] = best
    return indices


def topk_by_length(logits, seq_lens, top_k):
    return topk(logits, torch.zeros_like(seq_lens), seq_lens, top_k)


def fused_topk(q, weights, k, k_scale, cu_seqlen_ks, cu_seqlen_ke, top_k):
    logits = indexer(q, weights, k, k_scale, cu_seqlen_ks, cu_seqlen_ke)
    return topk(logits, cu_seqlen_ks, cu_seqlen_ke, top_k)


def slots(topk_indices, block_table, request_ids, page_size, page_stride=0):
    column = topk_indices // page_size
    valid = (topk_indices >= 0) & (column < block_table.shape[1])
    page = block_table[request_ids].gather(1, column.where(valid, 0).long())
    return (page * (page_stride or page_size) + topk_indices % page_size).where(valid, -1)


def merge(part_out, part_lse, lse_base="e", lse_layout="tokens-heads"):
    to_natural = 1 if lse_base == "e" else math.log(2)
    swap = (lambda x: x.transpose(-1, -2)) if lse_layout == "heads-tokens" else (lambda x: x)
    lses = swap(part_lse) * to_natural
    empty = lses.isinf()
    lse = lses.masked_fill(empty, -math.inf).logsumexp(0)
    shares = (lses - lse).exp()[..., None] * part_out.float()
    out = shares.masked_fill(empty[..., None], 0).sum(0)
    return out.to(part_out.dtype), swap(lse / to_natural)


def merge_pair(prefix_out, prefix_lse, suffix_out, suffix_lse, v_head_dim=0):
    outs = torch.stack([out[..., : v_head_dim or None] for out in (prefix_out, suffix_out)])
    return merge(outs, torch.stack([prefix_lse, suffix_lse]))


def _attend(q, k, v, sm_scale, causal):
    """q [tokens, heads, width] against k and v [keys, heads or 1, width]."""
    scores = q.float().transpose(0, 1) @ k.float().permute(1, 2, 0) * sm_scale
    if causal:
        hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores = scores.masked_fill(hidden, -math.inf)
    out = scores.softmax(-1).to(q.dtype).float() @ v.float().transpose(0, 1)
    return out.transpose(0, 1).to(q.dtype), scores.logsumexp(-1).T


def chunked_prefill(q, k, v, qo_indptr, kv_indptr, sm_scale, chunk_length):
    results = []
    for request in range(len(qo_indptr) - 1):
        query = q[qo_indptr[request] : qo_indptr[request + 1]]
        first, end = kv_indptr[request : request + 2].tolist()
        new = end - len(query)
        out, lse = _attend(query, k[new:end], v[new:end], sm_scale, causal=True)
        for start in range(first, new, chunk_length):
            chunk = slice(start, min(start + chunk_length, new))
            more, more_lse = _attend(query, k[chunk], v[chunk], sm_scale, causal=False)
            out, lse = merge_pair(out, lse, more, more_lse)
        results.append((out, lse))
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def _rms(x, epsilon):
    return (x.float().square().mean(-1, keepdim=True) + epsilon).sqrt()


def rope(x, cos, sin, style):
    a, b = x.chunk(2, -1) if style == "halves" else (x[..., 0::2], x[..., 1::2])
    pair = (a * cos - b * sin, b * cos + a * sin)
    return torch.stack(pair, -1).flatten(-2) if style == "interleaved" else torch.cat(pair, -1)


def _bytes(x):
    return x.contiguous().view(torch.uint8).flatten(1)


def quantize_groups(rows, group):
    groups = rows.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (groups / scales).to(FP8).flatten(-2), scales[..., 0]


def _quantize_mxfp4(rows):
    blocks = rows.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True).log2().floor() - 2).clamp(min=-127)
    scaled = blocks.double() / torch.exp2(exponents.double())
    codes = (scaled.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (scaled < 0)
    codes = codes.flatten(1).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, (exponents[..., 0] + 127).to(torch.uint8)


def _store(cache, rows, slot_mapping, kv_layout="plain"):
    page_size = cache.shape[1]
    for row, slot in zip(rows, slot_mapping.tolist(), strict=True):
        if slot < 0:
            continue
        page, key = cache[slot // page_size], slot % page_size
        if kv_layout == "nz":
            page.view(-1, page_size, 16)[:, key] = row.view(-1, 16)
        else:
            page[key] = row


def cache_write(
    kv, gamma, cos, sin, slot_mapping, epsilon, rope_style, kv_format, kv_scale, kv_cache
):
    """In the model's type throughout, so that every product is rounded."""
    if kv_format == "fp8_indexer":
        raise NotImplementedError("see indexer_cache_write")
    if gamma is not None:
        latent = (kv[:, :512].float() / _rms(kv[:, :512], epsilon)).to(kv.dtype) * gamma
        kv = torch.cat([latent, rope(kv[:, 512:], cos, sin, rope_style)], -1)
    cache = kv_cache.clone()
    if kv_format == "mxfp4":
        scales = kv_scale.clone()
        for target, rows in zip((cache, scales), _quantize_mxfp4(kv), strict=True):
            _store(target, rows, slot_mapping)
        return cache, scales
    if kv_format == "fp8_ds_mla":
        fields = (*quantize_groups(kv[:, :512], 128), kv[:, 512:].bfloat16())
        kv = torch.cat([_bytes(field) for field in fields], 1)
    elif kv_scale is not None:
        kv = (kv.float() / kv_scale).clamp(-448, 448).to(FP8)
    _store(cache, kv, slot_mapping)
    return cache


def split_cache_write(kv, gamma, cos, sin, slot_mapping, kv_layout, out_ckv_cache, out_kpe_cache):
    """In fp32 until the store, and in place."""
    latent, rest = kv.float().split([512, 64], -1)
    if gamma is not None:
        latent = latent / _rms(latent, 1e-6) * gamma
        rest = rope(rest, cos, sin, "interleaved-to-halves")
    _store(out_ckv_cache, latent.to(kv.dtype), slot_mapping, kv_layout)
    _store(out_kpe_cache, rest.to(kv.dtype), slot_mapping, kv_layout)


def indexer_cache_write(kv, cos, sin, slot_mapping, rope_style, rope_position, kv_format, kv_cache):
    if kv_format != "fp8_indexer" or (cos is not None and rope_position != "first"):
        raise NotImplementedError("see cache_write")
    rotated = kv[:, :64] if cos is None else rope(kv[:, :64], cos, sin, rope_style)
    rows = torch.cat([rotated, kv[:, 64:]], -1)
    codes, scales = quantize_groups(rows, 128)
    cache, page_size = kv_cache.clone(), kv_cache.shape[1]
    pages = cache.flatten(1)
    _store(pages[:, : page_size * 128].unflatten(1, (-1, 128)), _bytes(codes), slot_mapping)
    _store(pages[:, page_size * 128 :].unflatten(1, (-1, 4)), _bytes(scales), slot_mapping)
    return cache


def projection(x, weight):
    return torch.einsum("tha,hab->thb", x.float(), weight.float()).to(x.dtype)


def _requests(kv_cache, block_table, seq_lens, qo_indptr):
    for request, table in enumerate(block_table.long()):
        keys = kv_cache[table].flatten(0, 1)[: seq_lens[request], None]
        yield slice(qo_indptr[request], qo_indptr[request + 1]), keys


def absorbed_layer(
    q_nope, q_pe, w_uk, w_uv, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal
):
    q = torch.cat([projection(q_nope, w_uk), q_pe], -1)
    latent = [
        _attend(q[tokens], keys, keys[..., :512], sm_scale, causal)[0]
        for tokens, keys in _requests(kv_cache, block_table, seq_lens, qo_indptr)
    ]
    return projection(torch.cat(latent), w_uv)


def expanded_layer(
    q_nope, q_pe, w_uk, w_uv, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal
):
    q = torch.cat([q_nope, q_pe], -1)
    outs = []
    for tokens, keys in _requests(kv_cache, block_table, seq_lens, qo_indptr):
        latent, k_pe = keys.expand(-1, q.shape[1], -1).split([512, 64], -1)
        k = torch.cat([projection(latent, w_uk.transpose(1, 2)), k_pe], -1)
        outs.append(_attend(q[tokens], k, projection(latent, w_uv), sm_scale, causal)[0])
    return torch.cat(outs)


def _int8_linear(x, weight, bias, scale, input_scale, input_offset, dtype):
    codes = (x.float() * (1 / input_scale) + input_offset).half().clamp(-128, 127).round()
    return ((codes.double() @ weight.double().T + bias).float() * scale).to(dtype)


# fmt: off
def preprocess(
    hidden, q_gamma, q_beta, w_uk, gamma, cos, sin, slot_mapping, kv_layout, ckv_cache, kpe_cache,
    down_weight, down_bias, down_scale, down_input_scale, down_input_offset,
    up_weight, up_bias, up_scale, up_input_scale, up_input_offset,
):
    # fmt: on
    down = (down_weight, down_bias, down_scale, down_input_scale, down_input_offset)
    up = (up_weight, up_bias, up_scale, up_input_scale, up_input_offset)
    kv, q = _int8_linear(hidden, *down, hidden.dtype).split([576, len(q_gamma)], -1)
    q = q.float() * (1 / _rms(q, 1e-6)) * q_gamma + q_beta
    q_nope, q_pe = _int8_linear(q, *up, hidden.dtype).unflatten(-1, (-1, 192)).split([128, 64], -1)
    q_pe = rope(q_pe.float(), cos[:, None], sin[:, None], "interleaved-to-halves")
    caches = ckv_cache.clone(), kpe_cache.clone()
    split_cache_write(kv, gamma, cos, sin, slot_mapping, kv_layout, *caches)
    return projection(q_nope, w_uk), q_pe.to(hidden.dtype), *caches


def page_lists(seq_lens, qo_indptr, block_table, page_size, kernel_page_size=0):
    """Returns kv_indptr, kv_indices and kv_last_page_len."""
    size = kernel_page_size or page_size
    ratio = page_size // size
    table = (block_table[..., None] * ratio + torch.arange(ratio)).flatten(1)
    counts = (seq_lens + size - 1) // size
    indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    indices = table[torch.arange(table.shape[1]) < counts[:, None]]
    return indptr.int(), indices.int(), seq_lens - (counts - 1) * size


def prefill_fields(
    seq_lens, qo_indptr, block_table, page_size, slot_mapping, cu_seqlen_ks, cu_seqlen_ke
):
    """Fills its last three parameters."""
    queries = qo_indptr.diff()
    request = torch.arange(len(seq_lens)).repeat_interleave(queries)
    position = (seq_lens - qo_indptr[1:])[request] + torch.arange(len(request))
    slot_mapping[:] = block_table[request, position // page_size] * page_size + position % page_size
    cu_seqlen_ks[:] = (seq_lens.cumsum(0) - seq_lens)[request]
    cu_seqlen_ke[:] = cu_seqlen_ks + position + 1
