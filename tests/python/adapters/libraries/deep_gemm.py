"""Stands in for DeepGEMM's indexer, with the signatures of 2.8 or of earlier versions."""

import torch
from plain import is_old, require_int32


def get_num_sms():
    return 132


def get_paged_mqa_logits_metadata(context_lens, block_kv, num_sms):
    assert context_lens.ndim == 2 and context_lens.is_contiguous() and block_kv == 64
    return context_lens.clone()


def _logits(q, keys, scales, weights):
    assert q.dtype == keys.dtype == torch.float8_e4m3fn and q.shape[1] in (32, 64)
    return (weights.double()[..., None] * (q.double() @ keys.double().T).relu()).sum(1) * scales


def _contiguous(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits=True):
    require_int32(cu_seq_len_k_start, cu_seq_len_k_end)
    return _logits(q, *kv, weights).float()


def _paged(q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, **_):
    require_int32(context_lens, block_table)
    batch, count, _, width = q.shape
    assert count <= 2 and schedule_meta.equal(context_lens)
    assert kv_cache.shape[1:] == (64, 1, width + 4)
    logits = torch.full((batch * count, max_context_len), torch.nan)
    for row, length in enumerate(context_lens.flatten().tolist()):
        pages = kv_cache.flatten(1)[block_table[row // count, : -(-length // 64)]]
        keys = pages[:, : 64 * width].reshape(-1, width).view(q.dtype)[:length]
        scales = pages[:, 64 * width :].flatten().view(torch.float32)[:length]
        logits[row, :length] = _logits(q.flatten(0, 1)[row][None], keys, scales, weights[row][None])
    return logits


if is_old():
    fp8_mqa_logits, fp8_paged_mqa_logits = _contiguous, _paged
else:

    def fp8_fp4_mqa_logits(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k):
        whole = _contiguous(q[0], kv, weights, cu_seq_len_k_start, cu_seq_len_k_end)
        spans = torch.full((len(whole), max_seqlen_k), torch.nan)
        for row, (start, end) in enumerate(zip(cu_seq_len_k_start, cu_seq_len_k_end, strict=True)):
            spans[row, : end - start] = whole[row, start:end]
        return spans

    def fp8_fp4_paged_mqa_logits(q, *rest):
        return _paged(q[0], *rest)
