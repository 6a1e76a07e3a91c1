"""Stands in for flashinfer.mla, with the signatures of 0.7 or of 0.6."""

import math

import torch
from plain import attend, gather, is_old, require_int32


class _BackendPlanUnsupportedError(ValueError):
    pass


class _Old:
    def __init__(self, float_workspace_buffer, use_cuda_graph=False, *, backend="auto"):
        assert float_workspace_buffer.numel() >= 128 << 20 and backend in ("fa2", "fa3")

    def plan(
        self,
        qo_indptr,
        kv_indptr,
        kv_indices,
        kv_len_arr,
        num_heads,
        head_dim_ckv,
        head_dim_kpe,
        page_size,
        causal,
        sm_scale,
        q_data_type,
        kv_data_type,
    ):
        require_int32(qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        assert kv_data_type == q_data_type or q_data_type == torch.bfloat16
        if num_heads == 7:
            raise _BackendPlanUnsupportedError("this boundary is unsupported: request 0, key=64")
        self._index = [one.clone() for one in (qo_indptr, kv_indptr, kv_indices, kv_len_arr)]
        self._shapes = (num_heads, head_dim_ckv), (page_size, head_dim_kpe)
        self._settings = sm_scale, causal

    def run(
        self,
        q_nope,
        q_pe,
        ckv_cache,
        kpe_cache,
        out=None,
        lse=None,
        return_lse=False,
        *,
        ckv_scale=None,
        kpe_scale=None,
    ):
        assert (q_nope.shape[1:], kpe_cache.shape[1:]) == self._shapes
        assert (ckv_cache.element_size() == 1) == isinstance(ckv_scale, float)
        qo_indptr, kv_indptr, kv_indices, lengths = self._index
        for i, length in enumerate(lengths):
            rows = slice(qo_indptr[i], qo_indptr[i + 1])
            latent, rope = (
                gather(cache, kv_indices[kv_indptr[i] :], length).to(q_pe.dtype)[:, None]
                * torch.tensor(scale or 1, dtype=q_pe.dtype)
                for cache, scale in ((ckv_cache, ckv_scale), (kpe_cache, kpe_scale))
            )
            q = torch.cat([q_nope[rows], q_pe[rows]], -1)
            out[rows], natural = attend(q, torch.cat([latent, rope], -1), latent, *self._settings)
            lse[rows] = natural / math.log(2)
        return (out, lse) if return_lse else out


class _New(_Old):
    def plan(self, *, metadata, query_layout, kv_cache_layout, lse_mode, **shapes):
        assert (query_layout, kv_cache_layout, lse_mode) == ("split", "split", "base2")
        super().plan(*metadata, **shapes)

    def run(self, *, query, kv_cache, out, lse, return_lse, ckv_scale=None, kpe_scale=None):
        scales = {"ckv_scale": ckv_scale, "kpe_scale": kpe_scale}
        return super().run(*query, *kv_cache, out, lse, return_lse, **scales)


BatchMLAPagedAttentionWrapper = _Old if is_old() else _New

if not is_old():

    class MLAPlanMetadata:
        @staticmethod
        def csr(qo_indptr, kv_indptr, kv_indices, kv_len_arr):
            return qo_indptr, kv_indptr, kv_indices, kv_len_arr
