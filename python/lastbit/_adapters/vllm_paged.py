"""vLLM's kernels for separate key and value caches: FlashAttention-3 and unified Triton."""

from __future__ import annotations

from typing import Any

import torch

from .._worker.path import KernelPath, Split
from .batches import require_mirrored_window, sizes_of
from .library import Library, accepted

# As in vLLM's Triton back end.
_SEGMENTS = 16
_LEAST_PROGRAMS = 128


class _Fa3:
    def __init__(self, flash_attn: Any) -> None:
        self._varlen = flash_attn.flash_attn_varlen_func

    def run(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        qo_indptr: torch.Tensor,
        sm_scale: float,
        causal: bool,
        window_left: int,
        window_right: int,
        softcap: float,
        sinks: torch.Tensor | None,
        q_scale: torch.Tensor | None,
        k_scale: torch.Tensor | None,
        v_scale: torch.Tensor | None,
        out: torch.Tensor,
        num_kv_splits: int = 0,
    ) -> object:
        scales = {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale}
        shape = (len(seq_lens), k_cache.shape[2])
        result, lse = self._varlen(
            q,
            k_cache,
            v_cache,
            max_seqlen_q=max(sizes_of(qo_indptr)),
            cu_seqlens_q=qo_indptr,
            max_seqlen_k=max(int(seq_lens.max()), 1),
            seqused_k=seq_lens,
            softmax_scale=sm_scale,
            causal=causal,
            window_size=[window_left, window_right],
            softcap=softcap,
            block_table=block_table,
            return_softmax_lse=True,
            out=out,
            num_splits=num_kv_splits,
            fa_version=3,
            s_aux=None if sinks is None else sinks.bfloat16(),
            **{name: scale.expand(shape) for name, scale in scales.items() if scale is not None},
        )
        return result, lse.T


class _Unified:
    def __init__(self, module: Any) -> None:
        self._module = module

    def run(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        qo_indptr: torch.Tensor,
        sm_scale: float,
        causal: bool,
        window_left: int,
        window_right: int,
        softcap: float,
        sinks: torch.Tensor | None,
        alibi_slopes: torch.Tensor | None,
        q_scale: torch.Tensor | None,
        k_scale: torch.Tensor | None,
        v_scale: torch.Tensor | None,
        out_scale: torch.Tensor | None,
        out: torch.Tensor,
    ) -> object:
        require_mirrored_window(causal, window_left, window_right)
        partials = self._partials(q, k_cache.shape[2])
        self._module.unified_attention(
            q=q,
            k=k_cache,
            v=v_cache,
            out=out,
            cu_seqlens_q=qo_indptr,
            max_seqlen_q=max(sizes_of(qo_indptr)),
            seqused_k=seq_lens,
            max_seqlen_k=int(seq_lens.max()),
            softmax_scale=sm_scale,
            causal=causal,
            window_size=(window_left, 0 if causal else window_right),
            block_table=block_table,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            output_scale=out_scale,
            **self._scales(k_cache, q_scale, k_scale, v_scale),
            **partials,
        )
        maxima = partials.get("softmax_segm_max")
        used = isinstance(maxima, torch.Tensor) and not maxima.isnan().all()
        return Split(out=out, count=_SEGMENTS) if used else out

    def _scales(self, cache: torch.Tensor, *scales: torch.Tensor | None) -> dict[str, object]:
        names = ("q_descale", "k_descale", "v_descale")
        if cache.element_size() > 1:
            return dict.fromkeys(names)
        modes = self._module.KVQuantMode
        q, k, v = (cache.new_ones(1, dtype=torch.float32) if s is None else s for s in scales)
        if k.dim() == v.dim() == 1:
            return dict(zip(names, (q, k, v), strict=True), kv_quant_mode=modes.FP8_PER_TENSOR)
        if k.dim() != v.dim() or scales[0] is not None:
            raise NotImplementedError("token scales must be of both caches, with 16-bit queries")
        mode = modes.FP8_PER_TOKEN_HEAD
        return dict(dict.fromkeys(names), kv_quant_mode=mode, k_scale_cache=k, v_scale_cache=v)

    def _partials(self, q: torch.Tensor, kv_heads: int) -> dict[str, object]:
        """Room for the path that splits the keys, which vLLM takes for small batches."""
        shape = (*q.shape[:2], _SEGMENTS)
        width = 1 << (q.shape[2] - 1).bit_length()

        def poison(*sizes: int) -> torch.Tensor:
            return torch.full(sizes, torch.nan, device=q.device)

        return accepted(
            self._module.unified_attention,
            seq_threshold_3D=_LEAST_PROGRAMS // kv_heads,
            num_par_softmax_segments=_SEGMENTS,
            softmax_segm_output=poison(*shape, width),
            softmax_segm_max=poison(*shape),
            softmax_segm_expsum=poison(*shape),
        )


def paths(name: str, device: str) -> list[KernelPath]:
    if name == "vllm-fa3":
        library = Library("vLLM", "vllm.vllm_flash_attn", "flash_attn_varlen_func")
        return [
            library.path(device)(
                run=_Fa3(library.module).run,
                profile=name,
                dtypes="bf16,fp16,e4m3fn",
                kv_formats="same",
                head_dims="64,80,96,128,192,256",
                features="strides,head-scales,bf16-sinks",
            )
        ]
    module = "vllm.v1.attention.ops.triton_unified_attention"
    library = Library("vLLM", module, "unified_attention", "KVQuantMode")
    run = _Unified(library.module).run
    return [library.path(device)(run=run, profile=name, features="strides,token-scales")]
