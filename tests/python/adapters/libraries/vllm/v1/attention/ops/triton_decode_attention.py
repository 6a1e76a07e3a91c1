"""Stands in for vLLM's Triton decode."""

import torch
from plain import attend, gather


def decode_attention_fwd(
    q,
    k_buffer,
    v_buffer,
    o,
    lse,
    req_to_token,
    b_seq_len,
    attn_logits,
    num_kv_splits,
    sm_scale,
    page_size=1,
    logit_cap=0.0,
    k_scale=None,
    v_scale=None,
    is_mla=False,
):
    assert attn_logits.shape == (*o.shape[:2], num_kv_splits, 513)
    assert attn_logits.dtype == torch.float32 and is_mla and k_buffer.shape[1:3] == (page_size, 1)
    for i, length in enumerate(b_seq_len):
        k, v = (
            (gather(cache, req_to_token[i], length).float() * (scale or 1)).to(q.dtype)
            for cache, scale in ((k_buffer, k_scale), (v_buffer, v_scale))
        )
        o[i : i + 1], lse[i : i + 1] = attend(q[i : i + 1], k, v, sm_scale)
        if length == 0:
            o[i] = torch.nan
