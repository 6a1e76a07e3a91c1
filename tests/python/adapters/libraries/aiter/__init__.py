"""Stands in for the planner of AITER's persistent mode. Each buffer gets a size of its own."""

import torch
from plain import require_int32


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
):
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
    max_split_per_batch=-1,
    intra_batch_mode=False,
    dtype_q=None,
    dtype_kv=None,
):
    require_int32(seqlens_qo_indptr, seqlens_kv_indptr, kv_last_page_lens)
    sizes = [len(one) for one in (work_indptr, reduce_indptr, reduce_final_map, reduce_partial_map)]
    assert sizes == [3, 5, 6, 7]
    work_info_set[:, 0] = seqlens_kv_indptr.diff()
