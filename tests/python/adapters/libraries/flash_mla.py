"""Stands in for FlashMLA, with its signatures and the checks of its Hopper kernels."""

import torch
from plain import attend, gather, require_int32, stacked

__version__ = "1.stand-in"


def get_mla_metadata(*args, **kwargs):
    return "plan", None


def _finish(out, lse, dtype):
    return out.to(dtype), torch.where(lse == -torch.inf, torch.inf, lse).float()


def _dequantized(cache, slots):
    rows = cache[slots // cache.shape[1], slots % cache.shape[1]]
    latent = rows[..., :512].view(torch.float8_e4m3fn).bfloat16()
    scales = rows[..., 512:528].view(torch.float32).bfloat16().repeat_interleave(128, -1)
    return torch.cat([latent * scales, rows[..., 528:].view(torch.bfloat16)], -1)


def _one_token(q, keys, scale, sinks):
    out, lse = attend(q[None], keys, keys[..., :512], scale, sinks=sinks)
    return out[0], lse[0]


def flash_mla_with_kvcache(
    q,
    k_cache,
    block_table,
    cache_seqlens,
    head_dim_v,
    tile_scheduler_metadata,
    num_splits=None,
    softmax_scale=None,
    causal=False,
    is_fp8_kvcache=False,
    indices=None,
    attn_sink=None,
):
    assert (tile_scheduler_metadata, num_splits, head_dim_v) == ("plan", None, 512)
    assert q.ndim == 4 and k_cache.shape[2] == 1
    results = []
    for i, queries in enumerate(q):
        if indices is None:
            require_int32(block_table, cache_seqlens)
            assert k_cache.shape[1] == 64 and k_cache.dtype == q.dtype and attn_sink is None
            keys = gather(k_cache, block_table[i], cache_seqlens[i])
            results.append(attend(queries, keys, keys[..., :512], softmax_scale, causal))
            continue
        require_int32(indices)
        assert is_fp8_kvcache and not causal and k_cache.stride(1) == 656
        assert q.shape[2] in (64, 128) and indices.shape[2] % 64 == 0
        tokens = [
            _one_token(one, _dequantized(k_cache, slots[slots != -1]), softmax_scale, attn_sink)
            for one, slots in zip(queries, indices[i], strict=True)
        ]
        results.append(stacked(tokens))
    out, lse = _finish(*stacked(results), q.dtype)
    return out, lse.transpose(1, 2).contiguous()


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
    require_int32(indices)
    assert q.dtype == kv.dtype == torch.bfloat16 and q.shape[1] in (64, 128)
    assert kv.shape[1:] == (1, 576) and indices.shape[1] == 1 and indices.shape[2] % 128 == 0
    results = []
    for i, slots in enumerate(indices[:, 0]):
        slots = slots if topk_length is None else slots[: topk_length[i]]
        keys = kv[slots[(slots >= 0) & (slots < len(kv))]]
        results.append(_one_token(q[i], keys, sm_scale, attn_sink))
    out, lse = _finish(*stacked(results), q.dtype)
    return out, torch.zeros_like(lse), lse
