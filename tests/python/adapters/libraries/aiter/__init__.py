"""Stands in for AITER's planner and prefill. Each work buffer gets a size of its own."""

import itertools
import os

import torch
from plain import attend, require_int32


def get_gfx():
    return os.environ.get("STAND_IN_GPU", "gfx950")


def get_mla_metadata_info_v1(
    batch_size,
    max_seqlen_qo,
    num_head_qo,
    q_dtype,
    kv_dtype,
    is_sparse,
    fast_mode=True,
    num_kv_splits=32,
    intra_batch_mode=False,
    max_split_per_batch=-1,
):
    assert num_head_qo % 8 == 0
    return [(2, torch.uint64), *((size, torch.int32) for size in (3, (batch_size, 8), 5, 6, 7))]


def get_mla_metadata_v1(
    seqlens_qo_indptr,
    seqlens_kv_indptr,
    kv_last_page_lens,
    num_heads_per_head_k,
    num_heads_k,
    is_causal,
    work_metadata_ptrs,
    work_info_set,
    work_indptr,
    reduce_indptr,
    reduce_final_map,
    reduce_partial_map,
    page_size=1,
    kv_granularity=16,
    max_seqlen_qo=-1,
    uni_seqlen_qo=-1,
    fast_mode=True,
    topk=-1,
    max_split_per_batch=-1,
    intra_batch_mode=False,
    dtype_q=None,
    dtype_kv=None,
):
    require_int32(seqlens_qo_indptr, seqlens_kv_indptr, kv_last_page_lens)
    sizes = [len(one) for one in (work_indptr, reduce_indptr, reduce_final_map, reduce_partial_map)]
    assert sizes == [3, 5, 6, 7]
    lengths = seqlens_kv_indptr.diff()
    if intra_batch_mode and not fast_mode:
        lengths = lengths.clamp(min=1)
        if get_gfx() != "gfx942" and lengths.min() < 196:
            raise ZeroDivisionError("a request gets no split")
    work_info_set[:, 0], work_info_set[:, 1] = lengths, is_causal


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    min_seqlen_q=0,
    dropout_p=0.0,
    softmax_scale=None,
    logits_soft_cap=0.0,
    causal=False,
    return_lse=False,
):
    require_int32(cu_seqlens_q, cu_seqlens_k)
    assert q.dtype == torch.bfloat16 and (q.shape[2], v.shape[2]) == (192, 128)
    assert cu_seqlens_k[0] == 0 and cu_seqlens_k[-1] == len(k)
    assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= cu_seqlens_k.diff().max()
    k, v = (one.repeat_interleave(q.shape[1] // k.shape[1], 1) for one in (k, v))
    spans = (itertools.pairwise(offsets.tolist()) for offsets in (cu_seqlens_q, cu_seqlens_k))
    results = [
        attend(q[slice(*rows)], k[slice(*keys)], v[slice(*keys)], softmax_scale, causal)
        for rows, keys in zip(*spans, strict=True)
    ]
    out, lse = map(torch.cat, zip(*results, strict=True))
    return (out.to(q.dtype), lse.float().T) if return_lse else out.to(q.dtype)
