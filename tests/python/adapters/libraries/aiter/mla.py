"""Stands in for aiter.mla."""

import torch
from plain import attend, gather, require_int32


def mla_decode_fwd(
    q,
    kv_buffer,
    o,
    qo_indptr,
    kv_indptr,
    kv_indices,
    kv_last_page_lens,
    max_seqlen_q,
    page_size=1,
    nhead_kv=1,
    sm_scale=None,
    logit_cap=0.0,
    num_kv_splits=None,
    work_meta_data=None,
    work_indptr=None,
    work_info_set=None,
    reduce_indptr=None,
    reduce_final_map=None,
    reduce_partial_map=None,
    q_scale=None,
    kv_scale=None,
    intra_batch_mode=False,
    return_lse=False,
):
    require_int32(qo_indptr, kv_indptr, kv_indices, kv_last_page_lens)
    assert q.is_contiguous() and q.shape[1] in (16, 128) and o.dtype == torch.bfloat16
    assert kv_buffer.shape[1:] == (page_size, nhead_kv, 576) and (kv_last_page_lens == 1).all()
    assert max_seqlen_q == qo_indptr.diff().max() <= 4
    assert (q.element_size() == 1) == (q_scale is not None)
    if kv_buffer.element_size() == 1:
        assert work_info_set[:, 0].equal(kv_indptr.diff()) and len(work_indptr) == 3
    lse = torch.empty(q.shape[:2])
    for i, length in enumerate(kv_indptr.diff()):
        rows = slice(qo_indptr[i], qo_indptr[i + 1])
        keys = gather(kv_buffer, kv_indices[kv_indptr[i] :], length).double() * (kv_scale or 1)
        queries = q[rows].double() * (q_scale or 1)
        o[rows], lse[rows] = attend(queries, keys, keys[..., :512], sm_scale, causal=True)
    return None, lse if return_lse else None
