"""vLLM's Triton MLA decode."""

from __future__ import annotations

import torch

from .._worker.function import UsageError
from .._worker.path import KernelPath
from . import vllm_ops, vllm_paged
from .library import Library, accepted

_SPLITS = 4  # As in the profile's recipe.


def paths(name: str, device: str) -> list[KernelPath]:
    if name in vllm_ops.NAMES:
        return vllm_ops.paths(name, device)
    if name != "vllm-triton":
        return vllm_paged.paths(name, device)
    module = "attention.ops.triton_decode_attention"
    library = Library(
        "vLLM", f"vllm.v1.{module}", "decode_attention_fwd", formerly=f"vllm.{module}"
    )
    decode = library.module.decode_attention_fwd
    if not accepted(decode, lse=None):
        raise UsageError(f"{library.source} is too old: its decode_attention_fwd writes no LSE")

    def run(
        q: torch.Tensor,
        kv_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        sm_scale: float,
        kv_scale: torch.Tensor | None,
        out: torch.Tensor,
        lse: torch.Tensor,
        num_kv_splits: int = _SPLITS,
    ) -> None:
        tokens, heads, width = out.shape
        keys = kv_cache.unsqueeze(2)
        partials = lse.new_full((tokens, heads, num_kv_splits, width + 1), torch.nan)
        decode(
            q,
            keys,
            keys[..., :width],
            out,
            lse,
            block_table,
            seq_lens,
            partials,
            num_kv_splits,
            sm_scale,
            kv_cache.shape[1],
            **accepted(decode, k_scale=kv_scale, v_scale=kv_scale, is_mla=True),
        )

    return [
        library.path(device)(
            run=run,
            profile=name,
            kv_formats="same,e4m3fn" if accepted(decode, k_scale=None) else "same",
        )
    ]
