"""Stands in for aiter.mla, with the kernels that it has and their known defects."""

import torch
from plain import attend, gather, require_int32

from . import get_gfx


def _has_kernel(q, kv_buffer, queries, persistent, causal):
    """Of the shapes with up to four queries. The real one aborts the process without one."""
    heads, fp8_q, fp8_kv = q.shape[1], q.element_size() == 1, kv_buffer.element_size() == 1
    fp8 = torch.float8_e4m3fnuz if get_gfx() == "gfx942" else torch.float8_e4m3fn
    if {q.dtype, kv_buffer.dtype} - {torch.bfloat16, fp8} or queries > 4:
        return False
    if heads == 8:
        new = get_gfx() == "gfx950"
        if persistent:
            kernel = (True, 4) if new else (False, 2)
            return fp8_q == fp8_kv and (fp8_q, queries) == kernel and (causal or new)
        return fp8_q == fp8_kv and (queries == 1 or (queries == 2 and causal and new and not fp8_q))
    if not persistent:
        return not fp8_kv and heads in (16, 32, 128) and (causal or queries == 1)
    if not causal and queries > 1:
        lacking = fp8_q != fp8_kv or (fp8_q and (heads, queries) == (16, 2))
        if get_gfx() != "gfx950" or lacking:
            return False
    return heads in range(16, 129, 16)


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
    num_kv_splits_indptr=None,
    work_meta_data=None,
    work_indptr=None,
    work_info_set=None,
    reduce_indptr=None,
    reduce_final_map=None,
    reduce_partial_map=None,
    q_scale=None,
    kv_scale=None,
    intra_batch_mode=False,
    return_logits=False,
    return_lse=False,
    causal=True,
):
    persistent, lengths = work_meta_data is not None, kv_indptr.diff()
    require_int32(qo_indptr, kv_indptr, kv_indices, kv_last_page_lens)
    assert _has_kernel(q, kv_buffer, max_seqlen_q, persistent, causal)
    assert q.is_contiguous() and o.dtype == torch.bfloat16
    assert kv_buffer.shape[1:] == (page_size, nhead_kv, 576) and (kv_last_page_lens == 1).all()
    assert (qo_indptr.diff() == max_seqlen_q).all()
    assert q.element_size() == 2 or q_scale is not None
    assert kv_buffer.element_size() == 2 or kv_scale is not None
    if persistent:
        assert not return_lse or get_gfx() == "gfx950"
        assert work_info_set[:, 0].equal(lengths) and len(work_indptr) == 3
        assert (work_info_set[:, 1] == causal).all()
    lse = torch.empty(q.shape[:2])
    for i, length in enumerate(lengths):
        rows = slice(qo_indptr[i], qo_indptr[i + 1])
        keys = gather(kv_buffer, kv_indices[kv_indptr[i] :], length).double() * (kv_scale or 1)
        queries = q[rows].double() * (q_scale or 1)
        out, lse[rows] = attend(queries, keys, keys[..., :512], sm_scale, causal)
        if persistent and get_gfx() == "gfx942" and length > 16:  # Its merge truncates.
            out = (out.float().view(torch.int32) & -65536).view(torch.float32)
        o[rows] = out
    splits = num_kv_splits or (1 if len(lengths) >= 200 or lengths.sum() == 0 else 16)
    if not persistent and splits == 1 and (q.shape[1], max_seqlen_q) != (16, 1):
        lse.fill_(12345)  # Nothing writes it.
    return torch.empty(len(q), splits, q.shape[1], 0), lse if return_lse else None
