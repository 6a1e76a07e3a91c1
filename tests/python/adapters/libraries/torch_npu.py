"""Stands in for the operators of torch_npu that vllm-ascend calls."""

import itertools
import types

import npu_graphs as npu
import torch
from plain import attend, gather, require_int32


def _spans(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def _require_packed(*tensors):
    assert all(tensor.is_contiguous() for tensor in tensors)


def _as_pages(cache):
    """From [pages,1,page_size,D], or NZ's [pages,1,D/16,page_size,16], to [pages,page_size,1,D]."""
    if cache.ndim == 5:
        assert cache.shape[4] == 16
        cache = cache.transpose(2, 3).flatten(3)
    return cache.transpose(1, 2)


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
    _value_scale=1,
):
    _require_packed(query, key, value, query_rope, key_rope)
    assert query.dtype == key.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert query.ndim == len(input_layout) and query.shape[input_layout.index("N")] == num_heads
    assert key.shape[1] == num_key_value_heads and isinstance(actual_seq_lengths_kv, list)
    assert (input_layout == "TND") == (actual_seq_lengths is not None)
    assert sparse_mode == (0 if atten_mask is None else 3)
    assert atten_mask is None or atten_mask.equal(torch.ones(2048, 2048, dtype=torch.int8).triu(1))
    q = torch.cat([query, query_rope], -1).reshape(len(query), num_heads, -1)
    results = []
    for i, rows in enumerate(_spans(actual_seq_lengths or range(1, len(q) + 1))):
        if block_table is None:
            k, rope, v = (one[_spans(actual_seq_lengths_kv)[i]] for one in (key, key_rope, value))
        else:
            require_int32(block_table)
            assert num_heads in (1, 2, 4, 8, 16, 32, 64, 128) and len(q[rows]) <= 16
            assert key.shape[-2] == block_size and block_size in (16, 128)
            assert key.ndim == 4 or input_layout != "BNSD"
            k, rope, v = (
                gather(_as_pages(cache), block_table[i], actual_seq_lengths_kv[i])
                for cache in (key, key_rope, value)
            )
        results.append(attend(q[rows], torch.cat([k, rope], -1), v, scale, sparse_mode == 3))
    out, lse = map(torch.cat, zip(*results, strict=True))
    out = out * _value_scale
    lse = lse.float().masked_fill(lse == -torch.inf, torch.inf)
    return out.to(query.dtype).reshape(query.shape), lse[..., None] if softmax_lse_flag else None


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    num_query_heads,
    input_layout,
    softmax_scale,
    actual_seq_qlen,
    actual_seq_kvlen,
    **unchanged,
):
    value_scale = 1
    if query.dtype == torch.float8_e4m3fn:
        assert input_layout in ("TND_NTD", "BNSD") and key.dtype == query.dtype
        assert unchanged["query_rope"].dtype == unchanged["key_rope"].dtype == torch.bfloat16
        modes = [unchanged.pop(f"{name}_quant_mode") for name in ("query", "key", "value")]
        of_rows, of_keys, value_scale = (
            unchanged.pop(f"dequant_scale_{name}") for name in ("query", "key", "value")
        )
        assert modes == [3, 0, 0] and of_rows.shape == query.shape[:-1] and of_keys.shape == (1,)
        _require_packed(of_rows)
        softmax_scale *= of_rows.unique().item() * of_keys.item()
        query, key, value = (one.bfloat16() for one in (query, key, value))
    else:
        assert input_layout in ("TND_NTD", "BSND_NBSD", "BNSD_NBSD")
    before, after = input_layout.split("_")[0], input_layout.split("_")[-1]
    out, lse = npu_fused_infer_attention_score(
        *(query, key, value),
        num_heads=num_query_heads,
        input_layout=before,
        scale=softmax_scale,
        actual_seq_lengths=actual_seq_qlen,
        actual_seq_lengths_kv=actual_seq_kvlen,
        _value_scale=value_scale,
        **unchanged,
    )
    return out.permute([before.index(axis) for axis in after]).contiguous(), lse


def _npu_fused_infer_attention_score_v2_get_max_workspace(query, key, value, **options):
    return torch.empty(len(query))


def _decode_into(*operands, workspace, out, **options):
    assert len(workspace) == len(operands[0])

    def task():
        result, _ = npu_fused_infer_attention_score_v2(*operands, **options)
        assert result.shape == out[0].shape
        out[0].copy_(result)

    npu.launch(task)


npu_fused_infer_attention_score_v2.out = _decode_into


def npu_attention_update(lse, local_out, update_type):
    assert update_type == 0 and len(lse) == len(local_out) <= 16
    lse, out = torch.stack(lse), torch.stack(local_out)
    assert lse.dtype == out.dtype == torch.float32 and out.shape[:2] == lse.shape
    lse = lse.masked_fill(lse == torch.inf, -torch.inf)
    return (lse.double().softmax(0)[..., None] * out).sum(0).float(), None


def npu_transpose_batchmatmul(x, weight, *, perm_y):
    _require_packed(x, weight)
    assert perm_y == (1, 0, 2) and weight.shape[1] % 16 == weight.shape[2] % 16 == 0
    return (x.double() @ weight.double()).permute(perm_y).to(x.dtype)


def npu_format_cast(tensor, acl_format):
    assert acl_format == 29
    return tensor


def _paged_cache_load(key_cache, value_cache, block_table, context_lens, *, seq_starts, key, value):
    require_int32(block_table, context_lens, seq_starts)
    size = key_cache.shape[1]
    assert key_cache.ndim == 4 and len(key) == context_lens.sum() and not (seq_starts % size).any()
    for i, rows in enumerate(_spans(context_lens.cumsum(0).tolist())):
        pages = block_table[i, seq_starts[i] // size :]
        key[rows], value[rows] = (
            gather(c, pages, context_lens[i]) for c in (key_cache, value_cache)
        )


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


atb = types.SimpleNamespace(npu_ring_mla=_ring_mla, npu_paged_cache_load=_paged_cache_load)


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def normalize(x, gamma, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma


def store(cache, slots, rows, nz):
    pages, size, _, width = cache.shape
    if nz:
        cache = cache.view(pages, width // 16, size, 16).transpose(1, 2)
    for slot, row in zip(slots.tolist(), rows, strict=True):
        if slot >= 0:
            cache[slot // size, slot % size] = row.view(cache.shape[2:])


def npu_interleave_rope(x, cos, sin):
    assert x.ndim == 4 and cos.shape == sin.shape == (len(x), 1, 1, 64) and cos.dtype == x.dtype
    halves = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
    return rotate_halves(halves.double(), cos, sin).to(x.dtype)


def npu_kv_rmsnorm_rope_cache(
    kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon, cache_mode, is_output_kv=False
):
    _require_packed(kv, gamma, cos, sin, k_cache, ckv_cache)
    assert index.dtype == torch.int64 and cache_mode in ("PA", "PA_NZ") and gamma.dtype == kv.dtype
    latent = normalize(kv[..., :512].double(), gamma, epsilon).to(kv.dtype)
    rope = npu_interleave_rope(kv[..., 512:], cos, sin)
    for cache, rows in ((ckv_cache, latent), (k_cache, rope)):
        store(cache, index, rows, cache_mode == "PA_NZ")
    return k_cache, ckv_cache, *((rope, latent) if is_output_kv else (None, None))
