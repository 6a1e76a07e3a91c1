"""Stands in for the operators of torch_npu that vllm-ascend calls."""

import itertools
import types

import torch
from plain import attend, gather


def _spans(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    query_rope,
    key_rope,
    num_heads,
    num_key_value_heads,
    input_layout,
    scale,
    atten_mask=None,
    sparse_mode=0,
    block_table=None,
    block_size=0,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    softmax_lse_flag=False,
):
    assert query.shape[1] == num_heads and key.shape[1] == num_key_value_heads
    assert query.ndim == len(input_layout) and isinstance(actual_seq_lengths_kv, list)
    assert (sparse_mode == 3) == (atten_mask is not None and atten_mask.shape == (2048, 2048))
    q = torch.cat([query, query_rope], -1).reshape(len(query), num_heads, -1)
    results = []
    for i, rows in enumerate(_spans(actual_seq_lengths or range(1, len(q) + 1))):
        if block_table is None:
            k, rope, v = (one[_spans(actual_seq_lengths_kv)[i]] for one in (key, key_rope, value))
        else:
            assert key.shape[2] == block_size
            k, rope, v = (
                gather(cache.transpose(1, 2), block_table[i], actual_seq_lengths_kv[i])
                for cache in (key, key_rope, value)
            )
        results.append(attend(q[rows], torch.cat([k, rope], -1), v, scale, sparse_mode == 3))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return out.to(query.dtype).view(query.shape), lse.float()[..., None]


def _ring_mla(
    *,
    q_nope,
    q_rope,
    k_nope,
    k_rope,
    value,
    mask,
    seqlen,
    head_num,
    kv_head_num,
    pre_out,
    prev_lse,
    qk_scale,
    kernel_type,
    mask_type,
    input_layout,
    calc_type,
    output,
    softmax_lse,
):
    first = calc_type == "calc_type_first_ring"
    assert seqlen.dtype == torch.int32 and first == (pre_out is None) == (seqlen.ndim == 1)
    q, k = torch.cat([q_nope, q_rope], -1), torch.cat([k_nope, k_rope], -1)
    ends = seqlen.expand(2, -1).cumsum(1).tolist()
    for rows, keys in zip(*map(_spans, ends), strict=True):
        out, lse = attend(q[rows], k[keys], value[keys], qk_scale, mask_type == "mask_type_triu")
        if not first:
            before = prev_lse[:, rows].T.double()
            total = torch.logaddexp(before, lse)
            shares = [(part - total).exp()[..., None] for part in (before, lse)]
            out, lse = pre_out[rows] * shares[0] + out * shares[1], total
        output[rows], softmax_lse[:, rows] = out, lse.T


atb = types.SimpleNamespace(npu_ring_mla=_ring_mla)


def npu_kv_rmsnorm_rope_cache(
    kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon, cache_mode
):
    assert index.dtype == torch.int64 and cos.shape == (len(kv), 1, 1, 64) and cos.dtype == kv.dtype
    latent, rope = kv[:, 0, 0].double().split([512, 64], -1)
    latent = latent * (latent.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma
    even, odd = rope[:, 0::2], rope[:, 1::2]
    rope = torch.cat([even, odd], -1) * cos[:, 0, 0] + torch.cat([-odd, even], -1) * sin[:, 0, 0]
    for cache, rows in ((ckv_cache, latent), (k_cache, rope)):
        pages, size, _, width = cache.shape
        if cache_mode == "PA_NZ":
            cache = cache.view(pages, width // 16, size, 16).transpose(1, 2)
        for slot, row in zip(index.tolist(), rows, strict=False):
            if slot >= 0:
                cache[slot // size, slot % size] = row.view(cache.shape[2:])
