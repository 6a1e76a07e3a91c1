"""SGLang's kernels for the ops around attention."""

from __future__ import annotations

import torch

from .._worker.path import KernelPath
from .batches import is_heads_first, lengths_by_row
from .library import Library

_LATENT_WIDTH = 512
_MLA_WIDTH = 576


def _library(module: str, function: str) -> Library:
    return Library("SGLang", f"sglang.kernels.ops.{module}", function)


def _merge(device: str) -> KernelPath:
    library = _library("attention.merge_state", "merge_state_triton")

    def run(
        prefix_out: torch.Tensor,
        prefix_lse: torch.Tensor,
        suffix_out: torch.Tensor,
        suffix_lse: torch.Tensor,
        lse_layout: str,
        out: torch.Tensor,
        lse: torch.Tensor,
    ) -> None:
        if is_heads_first(prefix_lse, prefix_out, lse_layout):
            raise NotImplementedError("its LSEs are tokens by heads")
        library.module.merge_state_triton(prefix_out, prefix_lse, suffix_out, suffix_lse, out, lse)

    return library.path(device)(run=run, profile="sglang-merge")


def _topk(device: str) -> KernelPath:
    library = _library("attention.fast_topk", "fast_topk")

    def run(
        logits: torch.Tensor,
        cu_seqlen_ks: torch.Tensor,
        cu_seqlen_ke: torch.Tensor,
        seq_lens: torch.Tensor | None,
        topk_indices: torch.Tensor,
    ) -> object:
        rows, k = topk_indices.shape
        if logits.dtype != torch.float32 or k not in (512, 2048):
            raise NotImplementedError("it takes 512 or 2048 of fp32 logits")
        if seq_lens is not None:
            return library.module.fast_topk(logits, lengths_by_row(seq_lens, rows).flatten(), k)
        lengths = (cu_seqlen_ke - cu_seqlen_ks).clamp(min=0)
        return library.module.fast_topk(logits, lengths, k, cu_seqlen_ks)

    return library.path(device)(run=run)


def _cache_store(device: str) -> KernelPath:
    library = _library("kvcache.mla_buffer", "set_mla_kv_buffer_triton")
    quantizer = _library("quantization.dsa_quant_k_cache", "quantize_k_cache_separate").module
    indexer = _library("kvcache.triton_store_cache", "triton_fused_store_indexer").module

    def run(
        kv: torch.Tensor, slot_mapping: torch.Tensor, kv_format: str, out_kv_cache: torch.Tensor
    ) -> None:
        """SGLang pads with slot 0, and not with -1, so skipped tokens are left out."""
        kv, slots = kv[slot_mapping >= 0], slot_mapping[slot_mapping >= 0].long()
        if kv_format == "fp8_indexer" and kv.shape[1] == 128:
            page_size = out_kv_cache.shape[1]
            indexer.triton_fused_store_indexer(kv, out_kv_cache.flatten(1), slots, page_size)
            return
        packed = kv_format == "fp8_ds_mla" and kv.dtype == torch.bfloat16
        if kv.shape[1] != _MLA_WIDTH or not (packed or out_kv_cache.dtype == kv.dtype):
            raise NotImplementedError("it writes rows of 576 as they are, or bf16 in fp8_ds_mla")
        parts = kv[:, :_LATENT_WIDTH], kv[:, _LATENT_WIDTH:]
        if packed:
            parts = quantizer.quantize_k_cache_separate(*parts)
        rows = out_kv_cache.view(-1, 1, out_kv_cache.shape[-1])
        library.module.set_mla_kv_buffer_triton(rows, slots, *parts, reserved_skip_index=-1)

    return library.path(device)(run=run)


_ADAPTERS = {"sglang-cache-store": _cache_store, "sglang-merge": _merge, "sglang-topk": _topk}
NAMES = frozenset(_ADAPTERS)


def paths(name: str, device: str) -> list[KernelPath]:
    return [_ADAPTERS[name](device)]
