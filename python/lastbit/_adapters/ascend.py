"""The attention operators of torch_npu, as vllm-ascend calls them."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .._worker.function import UsageError
from .._worker.path import KernelPath
from . import ascend_ops
from .ascend_graph import GraphedDecode
from .batches import sizes_of
from .library import Library
from .npu import ROPE_WIDTH, OnNpu, in_nz

_MOST_QUERIES = 16  # Of one request, in decode.
_END_ALIGNED = 3  # The sparse_mode of a causal mask.
_BY_TENSOR, _BY_TOKEN_AND_HEAD = 0, 3  # What one scale serves.
_POWERS_OF_TWO = "1,2,4,8,16,32,64,128"
_FP8_DEVICES = "Its fp8 decode needs an Ascend 950: the A2 and A3 quantise to int8. "


def _halves(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor[..., :-ROPE_WIDTH], tensor[..., -ROPE_WIDTH:]


def _require_prefill_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    if (q.shape[2], v.shape[2]) != (192, 128) or q.shape[1] != k.shape[1]:
        raise NotImplementedError("it takes widths of 192 and 128, and a key head for each head")


class _Operators(OnNpu):
    def __init__(self, torch_npu: Any, nz: bool, v2: Any) -> None:
        super().__init__(torch_npu)
        self._nz, self._v2 = nz, v2

    def _mask(self, causal: bool) -> dict[str, object]:
        if not causal:
            return {"atten_mask": None, "sparse_mode": 0}
        hidden = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
        return {"atten_mask": self._put(hidden), "sparse_mode": _END_ALIGNED}

    def _decode_operands(
        self,
        queries: tuple[torch.Tensor, torch.Tensor],
        caches: tuple[torch.Tensor, torch.Tensor],
        block_table: torch.Tensor,
        qo_indptr: torch.Tensor,
        causal: bool,
    ) -> tuple[torch.Tensor, torch.Tensor, str, dict[str, object]]:
        """The latent queries and keys, the queries' layout, and what every decode is told."""
        counts = sizes_of(qo_indptr)
        speculative = set(counts) != {1}
        if speculative and (not causal or min(counts) == 0 or max(counts) > _MOST_QUERIES):
            raise NotImplementedError(f"several queries must be causal, at most {_MOST_QUERIES}")
        layout = "TND" if speculative else "BSND" if self._nz else "BNSD"
        query, rope = (
            self._put(q if speculative else q.unsqueeze(layout.index("S"))) for q in queries
        )
        latent, key_rope = (
            self._put(in_nz(cache, 16) if self._nz else cache).unsqueeze(1) for cache in caches
        )
        common = {
            "query_rope": rope,
            "key_rope": key_rope,
            "num_key_value_heads": 1,
            "block_table": self._put(block_table),
            "block_size": caches[0].shape[1],
            **self._mask(speculative),
        }
        return query, latent, layout, common

    def decode(
        self,
        q_nope: torch.Tensor,
        q_pe: torch.Tensor,
        ckv_cache: torch.Tensor,
        kpe_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        qo_indptr: torch.Tensor,
        sm_scale: float,
        causal: bool,
    ) -> torch.Tensor:
        query, latent, layout, common = self._decode_operands(
            (q_nope, q_pe), (ckv_cache, kpe_cache), block_table, qo_indptr, causal
        )
        query_ends = qo_indptr[1:].tolist() if layout == "TND" else None
        if self._v2 is not None:  # Its output has the heads first.
            out, _ = self._v2(
                *(query, latent, latent),
                num_query_heads=q_nope.shape[1],
                input_layout=f"{layout}_{'NTD' if layout == 'TND' else 'NBSD'}",
                softmax_scale=sm_scale,
                actual_seq_qlen=query_ends,
                actual_seq_kvlen=seq_lens.tolist(),
                **common,
            )
            return out.cpu().flatten(1, -2).transpose(0, 1)
        out, _ = self._torch_npu.npu_fused_infer_attention_score(
            *(query, latent, latent),
            num_heads=q_nope.shape[1],
            input_layout=layout,
            scale=sm_scale,
            actual_seq_lengths=query_ends,
            actual_seq_lengths_kv=seq_lens.tolist(),
            **common,
        )
        return out.reshape(q_nope.shape).cpu()

    def decode_fp8(
        self,
        q_nope: torch.Tensor,
        q_pe: torch.Tensor,
        ckv_cache: torch.Tensor,
        kpe_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        qo_indptr: torch.Tensor,
        sm_scale: float,
        causal: bool,
        q_scale: torch.Tensor | None,
        kv_scale: torch.Tensor | None,
    ) -> torch.Tensor:
        """The rope parts are bf16, but both scales multiply their products too."""
        query, latent, layout, common = self._decode_operands(
            (q_nope, q_pe.bfloat16()),
            (ckv_cache, kpe_cache.bfloat16()),
            *(block_table, qo_indptr, causal),
        )
        of_rows, of_cache = (torch.ones(1) if one is None else one for one in (q_scale, kv_scale))
        speculative = layout == "TND"
        out, _ = self._v2(
            *(query, latent, latent),
            num_query_heads=q_nope.shape[1],
            input_layout="TND_NTD" if speculative else layout,
            softmax_scale=sm_scale,
            actual_seq_qlen=qo_indptr[1:].tolist() if speculative else None,
            actual_seq_kvlen=seq_lens.tolist(),
            query_quant_mode=_BY_TOKEN_AND_HEAD,
            key_quant_mode=_BY_TENSOR,
            value_quant_mode=_BY_TENSOR,
            dequant_scale_query=self._put(of_rows.expand(query.shape[:-1])),
            dequant_scale_key=self._put(of_cache),
            dequant_scale_value=self._put(of_cache),
            **common,
        )
        return out.cpu().transpose(0, 1) if speculative else out.cpu().reshape(q_nope.shape)

    def cache_load(
        self,
        q: torch.Tensor,
        ckv_cache: torch.Tensor,
        kpe_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        sm_scale: float,
    ) -> torch.Tensor:
        """The operator gathers each request's keys in two chunks, and the CPU attends to them."""
        page_size = ckv_cache.shape[1]
        caches = [self._put(cache).unsqueeze(2) for cache in (ckv_cache, kpe_cache)]
        middles = seq_lens // (2 * page_size) * page_size
        chunks = [
            self._gather(caches, block_table, starts, ends - starts)
            for starts, ends in ((torch.zeros_like(middles), middles), (middles, seq_lens))
        ]
        rows = []
        for query, parts in zip(q.double(), zip(*chunks, strict=True), strict=True):
            keys = torch.cat(parts).double()
            rows.append((query @ keys.T * sm_scale).softmax(-1) @ keys[:, :-ROPE_WIDTH])
        return torch.stack(rows).to(q.dtype)

    def _gather(
        self,
        caches: list[torch.Tensor],
        block_table: torch.Tensor,
        starts: torch.Tensor,
        lengths: torch.Tensor,
    ) -> list[torch.Tensor]:
        """Each request's keys."""
        total = int(lengths.sum())
        key, value = (cache.new_full((total, *cache.shape[2:]), torch.nan) for cache in caches)
        if total > 0:
            self._torch_npu.atb.npu_paged_cache_load(
                *caches,
                self._put(block_table),
                self._put(lengths),
                seq_starts=self._put(starts),
                key=key,
                value=value,
            )
        keys = torch.cat([key.cpu(), value.cpu()], -1)[:, 0]
        return list(torch.split(keys, lengths.tolist()))

    def prefill(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        sm_scale: float,
        causal: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        _require_prefill_shapes(q, k, v)
        first, end = kv_indptr[0], kv_indptr[-1]
        if first == end:
            raise NotImplementedError("it takes no call without keys")
        q_nope, q_rope, k_nope, k_rope = map(self._put, (*_halves(q), *_halves(k[first:end])))
        out, lse = self._torch_npu.npu_fused_infer_attention_score(
            q_nope,
            k_nope,
            self._put(v[first:end]),
            query_rope=q_rope,
            key_rope=k_rope,
            num_heads=q.shape[1],
            num_key_value_heads=k.shape[1],
            input_layout="TND",
            scale=sm_scale,
            softmax_lse_flag=True,
            actual_seq_lengths=qo_indptr[1:].tolist(),
            actual_seq_lengths_kv=(kv_indptr[1:] - first).tolist(),
            **self._mask(causal),
        )
        return out.cpu(), lse.reshape(q.shape[:2]).cpu()

    def chunked_prefill(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        sm_scale: float,
        chunk_length: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The new tokens first, then each chunk of the context, merged in place."""
        _require_prefill_shapes(q, k, v)
        counts = qo_indptr.diff()
        context_ends = kv_indptr[1:] - counts
        q_nope, q_rope = map(self._put, _halves(q))
        out = self._put(q.new_full((*q.shape[:2], v.shape[2]), torch.nan))
        lse = self._put(torch.full((q.shape[1], q.shape[0]), torch.nan))
        # The operator adds an fp16 mask to the scores, but multiplies a bf16 one by a large number.
        hidden = -torch.inf if q.dtype == torch.float16 else 1
        mask = self._put(q.new_full((512, 512), hidden).triu(1))

        def ring(starts: torch.Tensor, ends: torch.Tensor, **pass_arguments: object) -> None:
            spans = zip(starts.tolist(), ends.tolist(), strict=True)
            keys = torch.cat([torch.arange(start, end) for start, end in spans])
            k_nope, k_rope = map(self._put, _halves(k[keys]))
            self._torch_npu.atb.npu_ring_mla(
                q_nope=q_nope,
                q_rope=q_rope,
                k_nope=k_nope,
                k_rope=k_rope,
                value=self._put(v[keys]),
                mask=mask,
                head_num=q.shape[1],
                kv_head_num=k.shape[1],
                qk_scale=sm_scale,
                kernel_type="kernel_type_high_precision",
                input_layout="type_bsnd",
                output=out,
                softmax_lse=lse,
                **pass_arguments,
            )

        ring(
            context_ends,
            kv_indptr[1:],
            seqlen=counts,
            pre_out=None,
            prev_lse=None,
            mask_type="mask_type_triu",
            calc_type="calc_type_first_ring",
        )
        for offset in range(0, int((context_ends - kv_indptr[:-1]).max()), chunk_length):
            starts = torch.minimum(kv_indptr[:-1] + offset, context_ends)
            ends = torch.minimum(starts + chunk_length, context_ends)
            ring(
                starts,
                ends,
                seqlen=torch.stack([counts, ends - starts]),
                pre_out=out,
                prev_lse=lse,
                mask_type="no_mask",
                calc_type="calc_type_default",
            )
        return out.cpu(), lse.T.cpu()


def _second_version(name: str, library: Library) -> Any:
    """The decode's `_v2`, or None if the adapter calls the first."""
    if "-v2" not in name:
        return None
    library.require("npu_fused_infer_attention_score_v2")
    if name != "ascend-v2-graph":
        return library.module.npu_fused_infer_attention_score_v2
    library.require("_npu_fused_infer_attention_score_v2_get_max_workspace")
    return GraphedDecode(library.module)


def paths(name: str, device: str) -> list[KernelPath]:
    library = Library("vllm-ascend's torch_npu", "torch_npu")
    if device != "cpu":
        raise UsageError("its tensors go to the NPU from the CPU, so it needs --device cpu")
    path = functools.partial(library.path("npu"), profile="ascend", features="")
    if name in ascend_ops.NAMES:
        profile = name if name == "ascend-merge" else "ascend"
        return [path(run=ascend_ops.function_of(name, library), profile=profile)]
    operators = _Operators(library.module, name.endswith("-nz"), _second_version(name, library))
    if name == "ascend-prefill":
        return [path(run=operators.prefill, dtypes="bf16", heads=_POWERS_OF_TWO)]
    if name == "ascend-chunked-prefill":
        return [path(run=operators.chunked_prefill)]
    if name == "ascend-cache-load":
        return [path(run=operators.cache_load, profile="generic", heads="1,2", page_sizes="16,128")]
    if name == "ascend-v2-fp8":
        path = functools.partial(library.path("npu", _FP8_DEVICES), profile="ascend", features="")
        types = {"dtypes": "e4m3fn", "kv_formats": "same"}
        return [path(run=operators.decode_fp8, heads=_POWERS_OF_TWO, page_sizes="128", **types)]
    return [path(run=operators.decode, heads=_POWERS_OF_TWO, page_sizes="16,128")]
