"""SGLang's Triton decode and extend kernels. Their caches have one key to a page."""

from __future__ import annotations

from typing import Any

import torch

from .._worker.path import KernelPath
from . import sglang_ops
from .batches import flat_mask, offsets_of, require_mirrored_window, sizes_of
from .library import Library

_SPLITS = 8  # SGLang's default limit.


class _Kernels:
    def __init__(self, module: Any) -> None:
        self._module = module

    def decode(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        kv_indptr: torch.Tensor,
        kv_indices: torch.Tensor,
        seq_lens: torch.Tensor,
        sm_scale: float,
        softcap: float,
        sinks: torch.Tensor | None,
        out: torch.Tensor,
        num_kv_splits: int = _SPLITS,
    ) -> None:
        shape = (*q.shape[:2], num_kv_splits)
        self._module.decode_attention_fwd(
            q,
            k_cache[:, 0],
            v_cache[:, 0],
            out,
            kv_indptr,
            kv_indices.long(),
            torch.full((*shape, out.shape[2]), torch.nan, device=q.device),
            torch.full(shape, torch.nan, device=q.device),
            torch.full_like(seq_lens, num_kv_splits),
            num_kv_splits,
            sm_scale,
            k_scale=1.0,
            v_scale=1.0,
            logit_cap=softcap,
            sinks=sinks,
        )

    def extend(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        kv_indices: torch.Tensor,
        seq_lens: torch.Tensor,
        sm_scale: float,
        causal: bool,
        window_left: int,
        window_right: int,
        softcap: float,
        sinks: torch.Tensor | None,
        mask: torch.Tensor | None,
        out: torch.Tensor,
        lse: torch.Tensor,
    ) -> None:
        """The queries' own keys go in tensors of their own, and the earlier ones by index."""
        counts = qo_indptr.diff()
        if (counts > seq_lens).any():
            raise NotImplementedError("every query must have a key of its own")
        if window_left == 0:
            raise NotImplementedError("SGLang takes a window of 0 to mean none")
        require_mirrored_window(causal, window_left, window_right)
        slots = kv_indices[: int(kv_indptr[-1])].long()
        first_new = (kv_indptr[1:] - counts).repeat_interleave(seq_lens)
        is_new = torch.arange(len(slots), device=q.device) >= first_new
        keys, values = k_cache[:, 0], v_cache[:, 0]
        self._module.extend_attention_fwd(
            q,
            keys[slots[is_new]],
            values[slots[is_new]],
            out,
            keys,
            values,
            qo_indptr,
            offsets_of(seq_lens - counts),
            slots[~is_new],
            None if mask is None else flat_mask(mask, qo_indptr, seq_lens, causal),
            causal,
            None if mask is None else offsets_of(counts * seq_lens).long(),
            max(sizes_of(qo_indptr)),
            k_scale=1.0,
            v_scale=1.0,
            sm_scale=sm_scale,
            logit_cap=softcap,
            skip_prefix_custom_mask=False,
            sliding_window_size=window_left,
            sinks=sinks,
            window_kv_offsets=torch.zeros_like(seq_lens),
            lse_extend=lse,
        )


def paths(name: str, device: str) -> list[KernelPath]:
    if name in sglang_ops.NAMES:
        return sglang_ops.paths(name, device)
    step = name.removeprefix("sglang-")
    module = f"sglang.kernels.ops.attention.{step}_attention"
    library = Library("SGLang", module, f"{step}_attention_fwd")
    run = getattr(_Kernels(library.module), step)
    return [
        library.path(device)(
            run=run, profile="sglang-triton", page_sizes="1", head_dims="64,80,96,128,192,256"
        )
    ]
