"""DeepGEMM's indexer logits, over contiguous and over paged keys."""

from __future__ import annotations

from typing import Any

import torch

from .._worker.function import UsageError
from .._worker.path import KernelPath
from .batches import Chosen, in_even_batches, lengths_by_row, rows_of
from .library import Library

_MOST_QUERIES = 2  # Of one request, in the paged kernel on Hopper.


class _Indexer:
    def __init__(self, deep_gemm: Any) -> None:
        self._deep_gemm = deep_gemm
        # Later versions have only the functions that also take fp4.
        self._is_legacy = hasattr(deep_gemm, "fp8_mqa_logits")

    def run(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        k: torch.Tensor | None,
        k_scale: torch.Tensor,
        cu_seqlen_ks: torch.Tensor,
        cu_seqlen_ke: torch.Tensor,
        kv_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        qo_indptr: torch.Tensor | None,
        max_context_len: int,
    ) -> torch.Tensor:
        q = q.flatten(0, -3)
        if k is not None:
            return self._contiguous(q, (k, k_scale), weights, cu_seqlen_ks, cu_seqlen_ke)
        if qo_indptr is None:
            qo_indptr = torch.arange(0, len(q) + 1, len(q) // len(seq_lens), device=q.device)
        columns = max_context_len or block_table.shape[1] * kv_cache.shape[1]
        cache = kv_cache.view(*kv_cache.shape[:2], 1, -1)

        def paged(count: int, requests: Chosen, tokens: Chosen) -> list[torch.Tensor]:
            table = block_table[requests]
            lengths = lengths_by_row(seq_lens[requests], len(table) * count)
            if count > _MOST_QUERIES:  # Each becomes a request, as in vLLM.
                lengths, table = lengths.reshape(-1, 1), table.repeat_interleave(count, 0)
            queries = rows_of(q, tokens).unflatten(0, lengths.shape)
            return [self._paged(queries, cache, weights[tokens], lengths, table, columns)]

        return in_even_batches(qo_indptr, paged)[0]

    def _contiguous(
        self,
        q: torch.Tensor,
        keys: tuple[torch.Tensor, torch.Tensor],
        weights: torch.Tensor,
        starts: torch.Tensor,
        ends: torch.Tensor,
    ) -> torch.Tensor:
        if self._is_legacy:
            return self._deep_gemm.fp8_mqa_logits(q, keys, weights, starts, ends)
        longest = max(int((ends - starts).max()), 1)
        spans = self._deep_gemm.fp8_fp4_mqa_logits(
            (q, None), keys, weights, starts, ends, max_seqlen_k=longest
        )
        # Each row's span starts at column 0.
        columns = torch.arange(len(keys[0]), device=q.device) - starts[:, None]
        return spans.gather(1, columns.clamp(0, longest - 1))

    def _paged(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        weights: torch.Tensor,
        lengths: torch.Tensor,
        table: torch.Tensor,
        columns: int,
    ) -> torch.Tensor:
        library = self._deep_gemm
        if not hasattr(library, "get_paged_mqa_logits_metadata"):
            raise NotImplementedError("this build of DeepGEMM has no paged kernel")
        plan = library.get_paged_mqa_logits_metadata(lengths, cache.shape[1], library.get_num_sms())
        rest = (cache, weights, lengths, table, plan, columns)
        if self._is_legacy:
            return library.fp8_paged_mqa_logits(q, *rest, clean_logits=False)
        return library.fp8_fp4_paged_mqa_logits((q, None), *rest)


def paths(name: str, device: str) -> list[KernelPath]:
    library = Library("DeepGEMM", "deep_gemm", formerly="vllm.third_party.deep_gemm")
    if not hasattr(library.module, "fp8_mqa_logits"):
        library.require("fp8_fp4_mqa_logits")
        if device == "cuda" and torch.cuda.get_device_capability()[0] >= 10:
            raise UsageError(
                f"on Blackwell, {library.source} needs MX scales and bf16 weights, which this op "
                "does not have. Use a Hopper GPU, or a version that has fp8_mqa_logits"
            )
    run = _Indexer(library.module).run
    return [library.path(device)(run=run, profile=name, heads="32,64", page_sizes="64")]
