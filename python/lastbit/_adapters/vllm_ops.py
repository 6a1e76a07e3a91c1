"""vLLM's kernels for the ops around attention."""

from __future__ import annotations

from typing import Any

import torch

from .._worker.function import UsageError
from .._worker.path import KernelPath
from .amd import gpu_architecture
from .batches import Chosen, in_even_batches, is_heads_first, lengths_by_row, rows_of
from .library import Library

_LATENT_WIDTH = 512
_MLA_WIDTH = 576


def _start_workspace(device: str) -> None:
    """A server does this before it runs any kernel."""
    workspace = Library("vLLM", "vllm.v1.worker.workspace", "init_workspace_manager").module
    workspace.init_workspace_manager(torch.device(device))


class _Kernels:
    """Each method calls into the module that `_ADAPTERS` gives it."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def merge(
        self,
        prefix_out: torch.Tensor,
        prefix_lse: torch.Tensor,
        suffix_out: torch.Tensor,
        suffix_lse: torch.Tensor,
        lse_layout: str,
        out: torch.Tensor,
        lse: torch.Tensor,
    ) -> None:
        """vLLM's LSEs are [H,T]."""
        heads_first = is_heads_first(prefix_lse, prefix_out, lse_layout)
        prefix, suffix, merged = (
            one if heads_first else one.T.contiguous() for one in (prefix_lse, suffix_lse, lse)
        )
        self._module.merge_attn_states(out, prefix_out, prefix, suffix_out, suffix, merged)
        lse.copy_(merged if heads_first else merged.T)

    def indexer(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        kv_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        qo_indptr: torch.Tensor | None,
        max_context_len: int,
    ) -> torch.Tensor:
        q = q.flatten(0, -3)
        if qo_indptr is None:
            qo_indptr = torch.arange(0, len(q) + 1, len(q) // len(seq_lens), device=q.device)

        def paged(count: int, requests: Chosen, tokens: Chosen) -> list[torch.Tensor]:
            logits = self._module.rocm_fp8_paged_mqa_logits_triton(
                rows_of(q, tokens).unflatten(0, (-1, count)),
                kv_cache.view(*kv_cache.shape[:2], 1, -1),
                weights[tokens],
                seq_lens[requests],
                block_table[requests],
                max_context_len or block_table.shape[1] * kv_cache.shape[1],
            )
            return [logits.clone()]  # They lie in the workspace, which the next call reuses.

        return in_even_batches(qo_indptr, paged)[0]

    def topk(
        self,
        logits: torch.Tensor,
        cu_seqlen_ks: torch.Tensor,
        cu_seqlen_ke: torch.Tensor,
        seq_lens: torch.Tensor | None,
        topk_indices: torch.Tensor,
    ) -> None:
        """Spans go to the kernel of prefill, and lengths to the one that vLLM picks for decode."""
        if logits.dtype != torch.float32:
            raise NotImplementedError("it takes fp32 logits")
        rows, k = topk_indices.shape
        topk_indices.fill_(-1)  # As vLLM does before each step.
        if seq_lens is None:
            self._module.ops.top_k_per_row_prefill(
                logits, cu_seqlen_ks, cu_seqlen_ke, topk_indices, rows, *logits.stride(), k
            )
            return
        lengths = lengths_by_row(seq_lens, rows)
        select = self._module.get_indexer_topk("auto")
        select(logits, lengths, lengths.shape[1], topk_indices, k, int(lengths.max()))

    def slots(
        self,
        topk_indices: torch.Tensor,
        block_table: torch.Tensor,
        request_ids: torch.Tensor | None,
        qo_indptr: torch.Tensor,
        page_size: int,
        page_stride: int,
    ) -> object:
        if topk_indices.shape[1] % 128 != 0:
            raise NotImplementedError("it takes lists in multiples of 128")
        if request_ids is None:
            request_ids = torch.repeat_interleave(qo_indptr.diff()).int()
        return self._module.triton_convert_req_index_to_global_index(
            request_ids,
            block_table,
            topk_indices,
            BLOCK_SIZE=page_size,
            BLOCK_STRIDE_ROWS=page_stride or page_size,
            NUM_TOPK_TOKENS=topk_indices.shape[1],
        )

    def cache_store(
        self,
        kv: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_scale: torch.Tensor | None,
        kv_format: str,
        scale_rule: str,
        out_kv_cache: torch.Tensor,
    ) -> None:
        slots = slot_mapping.long()
        if kv_format == "fp8_indexer":
            scale_format = "" if scale_rule == "exact" else "ue8m0"
            self._module.indexer_k_quant_and_cache(kv, out_kv_cache, slots, 128, scale_format)
            return
        cache, cache_type = _mla_cache(kv, out_kv_cache, kv_format)
        scale = torch.ones(1, device=kv.device) if kv_scale is None else kv_scale
        latent, rope = kv[:, :_LATENT_WIDTH], kv[:, _LATENT_WIDTH:]
        self._module.concat_and_cache_mla(latent, rope, cache, slots, cache_type, scale)

    def cache_write(
        self,
        kv: torch.Tensor,
        gamma: torch.Tensor | None,
        cos: torch.Tensor | None,
        sin: torch.Tensor | None,
        slot_mapping: torch.Tensor,
        epsilon: float,
        rope_style: str,
        kv_scale: torch.Tensor | None,
        kv_format: str,
        out_kv_cache: torch.Tensor,
    ) -> None:
        """The same kernel normalises the queries. They are a copy of the latent, and ignored."""
        if gamma is None or cos is None or sin is None or rope_style != "interleaved":
            raise NotImplementedError("it always normalises, and rotates pairs in place")
        if cos.shape[1] * 2 != _MLA_WIDTH - _LATENT_WIDTH:
            raise NotImplementedError("its tables have an entry for each pair")
        cache, cache_type = _mla_cache(kv, out_kv_cache, kv_format)
        latent, rope = kv[:, :_LATENT_WIDTH], kv[:, _LATENT_WIDTH:]
        self._module.fused_norm_rope(
            torch.arange(len(kv), device=kv.device),
            *(latent.contiguous(), gamma, epsilon),
            *(latent, gamma, epsilon),
            *(rope, torch.cat([cos, sin], 1)),
            *(None, None, None, epsilon, None),
            slot_mapping.new_empty(len(kv), 1),
            slot_mapping=slot_mapping.long(),
            mla_kv_cache=cache,
            mla_kv_cache_dtype=cache_type,
            mla_k_scale=kv_scale,
            has_indexer=False,
        )


def _mla_cache(kv: torch.Tensor, cache: torch.Tensor, kv_format: str) -> tuple[torch.Tensor, str]:
    """The cache as vLLM holds it, and vLLM's name for its type."""
    if kv.shape[1] == _MLA_WIDTH:
        if cache.dtype == kv.dtype:
            return cache, "auto"
        if cache.dtype == torch.float8_e4m3fn:
            return cache.view(torch.uint8), "fp8"
        if kv_format == "fp8_ds_mla" and kv.dtype == torch.bfloat16:
            return cache, kv_format
    raise NotImplementedError("it writes rows of 576 as they are, in e4m3, or bf16 in fp8_ds_mla")


# The module, the function that it must have, and the method that calls it.
_ADAPTERS = {
    "vllm-cache-store": ("_custom_ops", "concat_and_cache_mla", "cache_store"),
    "vllm-cache-write": ("models.deepseek_v32.common.kernels", "fused_norm_rope", "cache_write"),
    "vllm-indexer": (
        "v1.attention.ops.rocm_aiter_mla_sparse",
        "rocm_fp8_paged_mqa_logits_triton",
        "indexer",
    ),
    "vllm-merge": ("v1.attention.ops.merge_attn_states", "merge_attn_states", "merge"),
    "vllm-merge-triton": (
        "v1.attention.ops.triton_merge_attn_states",
        "merge_attn_states",
        "merge",
    ),
    "vllm-slots": (
        "v1.attention.backends.mla.sparse_utils",
        "triton_convert_req_index_to_global_index",
        "slots",
    ),
    "vllm-topk": ("model_executor.layers.indexer_topk", "get_indexer_topk", "topk"),
}
NAMES = frozenset(_ADAPTERS)


def paths(name: str, device: str) -> list[KernelPath]:
    module, function, method = _ADAPTERS[name]
    library = Library("vLLM", f"vllm.{module}", function)
    if method in ("indexer", "cache_store", "cache_write") and gpu_architecture(device) == "gfx942":
        raise UsageError("on a gfx942 vLLM's fp8 is e4m3fnuz, which this op's suite lacks")
    if method in ("indexer", "topk"):
        _start_workspace(device)
    return [
        library.path(device)(
            run=getattr(_Kernels(library.module), method),
            profile=name if method == "merge" else "",
            heads="16,32,64,128" if method == "indexer" else "",
            page_sizes="64,128,256" if method == "indexer" else "",
        )
    ]
