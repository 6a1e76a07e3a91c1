"""AITER's mla_decode_fwd, in the mode that each profile describes, and its prefill."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

import torch

from .._worker.function import UsageError
from .._worker.path import KernelPath
from .amd import fp8_of, gpu_architecture, gpu_name
from .batches import Chosen, in_even_batches, offsets_of, rows_of, sizes_of, slots_of
from .library import Library, accepted

_MOST_QUERIES = 4
_SPLIT_MODE = "a16w16"  # The other kinds are persistent.
_HEADS = {
    _SPLIT_MODE: "16,128",
    "a16w16-persistent": "16,32,64,128",
    "a16w8": "16",
    "a8w8": "16,32,64,128",
}
# The kernels for 8 heads: the kind, whether it is persistent, and the queries of a request.
_EIGHT_HEADS: dict[str, list[tuple[str, bool, tuple[int, ...]]]] = {
    "gfx942": [("a16w16", False, (1,)), ("a8w8", False, (1,)), ("a16w16-persistent", True, (2,))],
    "gfx950": [("a16w16", False, (1, 2)), ("a8w8", False, (1,)), ("a8w8", True, (4,))],
}
_WORK = (
    "work_meta_data",
    "work_indptr",
    "work_info_set",
    "reduce_indptr",
    "reduce_final_map",
    "reduce_partial_map",
)


class _Decode:
    """`counts` are the numbers of queries in a request that it has kernels for."""

    def __init__(
        self, mla: Any, kind: str, architecture: str, persistent: bool, counts: tuple[int, ...]
    ) -> None:
        self._decode, self._kind, self._architecture = mla.mla_decode_fwd, kind, architecture
        self._persistent, self._counts = persistent, counts
        self._aiter: Any = importlib.import_module("aiter")

    def run(
        self,
        q: torch.Tensor,
        kv_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        qo_indptr: torch.Tensor,
        sm_scale: float,
        causal: bool,
        q_scale: torch.Tensor | None,
        kv_scale: torch.Tensor | None,
    ) -> object:
        """The cache is passed as pages of one key, as vLLM passes it."""
        keys = kv_cache.view(-1, 1, 1, kv_cache.shape[2])
        one = torch.ones(1, device=q.device)
        scales = {
            name: one if scale is None else scale
            for name, scale, operand in (("q_scale", q_scale, q), ("kv_scale", kv_scale, keys))
            if operand.element_size() == 1
        }

        def decode(count: int, requests: Chosen, tokens: Chosen) -> list[torch.Tensor]:
            masked = causal or count == 1
            self._require_kernel(q.shape[1], count, masked)
            lengths, queries = seq_lens[requests], rows_of(q, tokens)
            slots = slots_of(block_table[requests], lengths, kv_cache.shape[1]).int()
            ones = torch.ones_like(lengths)
            query_offsets, key_offsets = offsets_of(ones * count), offsets_of(lengths)

            def call(**mode: object) -> tuple[torch.Tensor, Any]:
                out = one.new_full((*queries.shape[:2], 512), torch.nan, dtype=torch.bfloat16)
                return out, self._decode(
                    *(queries, keys, out, query_offsets, key_offsets, slots, ones, count),
                    sm_scale=sm_scale,
                    **scales,
                    **accepted(self._decode, causal=masked),
                    **mode,
                )

            if self._persistent:
                index = (query_offsets, key_offsets, ones)
                return [call(**self._plan(queries, keys, index, count, masked))[0]]
            if self._kind != _SPLIT_MODE or not accepted(self._decode, return_lse=True):
                return [call()[0]]
            out, (partials, lse) = call(return_lse=True)
            if _leaves_lse_unwritten(partials, q.shape[1], count):
                _, (_, lse) = call(return_lse=True, num_kv_splits=2)
            return [out, lse.view(out.shape[:2])]

        return in_even_batches(qo_indptr, decode)

    def _require_kernel(self, heads: int, count: int, masked: bool) -> None:
        """AITER aborts the process if it is asked for a kernel that it lacks."""
        if count > _MOST_QUERIES:
            raise NotImplementedError(f"AITER takes at most {_MOST_QUERIES} queries a request")
        if count not in self._counts:
            counts = " or ".join(map(str, self._counts))
            raise NotImplementedError(f"this kernel's requests have a query count of {counts}")
        has_unmasked = (
            self._architecture == "gfx950"
            and self._kind in ("a16w16-persistent", "a8w8")
            and (self._kind, heads, count) != ("a8w8", 16, 2)
            and accepted(self._decode, causal=False)
        )
        if not masked and not has_unmasked:
            raise NotImplementedError("AITER's kernel for these queries is causal")

    def _plan(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        index: tuple[torch.Tensor, ...],
        count: int,
        masked: bool,
    ) -> dict[str, Any]:
        """vLLM's work list. The planner of `intra_batch_mode` divides by zero on short requests."""
        heads = q.shape[1]
        sizes = self._aiter.get_mla_metadata_info_v1(
            len(q) // count, count, heads, q.dtype, keys.dtype, is_sparse=False, fast_mode=True
        )
        work = {
            name: torch.empty(shape, dtype=dtype, device=q.device)
            for name, (shape, dtype) in zip(_WORK, sizes, strict=True)
        }
        self._aiter.get_mla_metadata_v1(
            *(*index, heads, 1, masked),
            *(work[name] for name in (_WORK[0], _WORK[2], _WORK[1], *_WORK[3:])),
            page_size=1,
            kv_granularity=16,
            max_seqlen_qo=count,
            uni_seqlen_qo=count,
            fast_mode=True,
            dtype_q=q.dtype,
            dtype_kv=keys.dtype,
        )
        return work


def _leaves_lse_unwritten(partials: torch.Tensor | None, heads: int, count: int) -> bool:
    """Only the merge writes it, which one split gets only with 16 heads and one query."""
    unsplit = partials is not None and (partials.ndim == 3 or partials.shape[1] == 1)
    return unsplit and (heads, count) != (16, 1)


def _is_before(release: int, library: Library) -> bool:
    own = re.match(r"v?0\.1\.(\d+)", library.version)
    return own is not None and int(own[1]) < release


def _require_working_lse(library: Library) -> None:
    """Earlier releases that have `return_lse` leave the LSE unwritten, or abort."""
    if _is_before(19, library) and accepted(library.module.mla_decode_fwd, return_lse=1):
        raise UsageError(
            f"{library.source} is too old: its split mode returns no LSE. Install v0.1.19 or "
            "later, or use the persistent mode: --kernel aiter"
        )


def _prefill(device: str) -> KernelPath:
    library = Library("AITER", "aiter", "flash_attn_varlen_func")

    def run(
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        sm_scale: float,
        causal: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        first, end = kv_indptr[0], kv_indptr[-1]
        if first == end:
            raise NotImplementedError("vLLM makes no call without keys")
        out, lse = library.module.flash_attn_varlen_func(
            q=q,
            k=k[first:end],
            v=v[first:end],
            cu_seqlens_q=qo_indptr,
            cu_seqlens_k=kv_indptr - first,
            max_seqlen_q=max(sizes_of(qo_indptr)),
            max_seqlen_k=max(sizes_of(kv_indptr)),
            softmax_scale=sm_scale,
            causal=causal,
            return_lse=True,
        )
        return out, lse.T

    return library.path(device)(run=run, profile="aiter-prefill", dtypes="bf16", features="")


def _path(library: Library, device: str, kind: str, architecture: str) -> Callable[..., KernelPath]:
    fp8 = str(fp8_of(architecture)).removeprefix("torch.float8_")
    return functools.partial(
        library.path(device),
        profile=f"aiter-{kind}-{architecture}",
        dtypes=fp8 if kind == "a8w8" else "bf16",
        kv_formats=fp8 if kind == "a16w8" else "same",
        features="",
    )


def _eight_heads(library: Library, device: str) -> list[KernelPath]:
    if _is_before(20, library):
        raise UsageError(
            f"{library.source} is too old: it lacks some kernels for 8 heads, and would abort. "
            "Install v0.1.20 or later"
        )
    architecture = gpu_architecture(device)
    return [
        _path(library, device, kind, architecture)(
            run=_Decode(library.module, kind, architecture, persistent, counts).run, heads="8"
        )
        for kind, persistent, counts in _EIGHT_HEADS[architecture]
    ]


def paths(name: str, device: str) -> list[KernelPath]:
    library = Library("AITER", "aiter.mla", "mla_decode_fwd")
    if not gpu_name(device).startswith(("gfx942", "gfx950")):
        raise UsageError(f"AITER's MLA kernels need a gfx942 or a gfx950, not {gpu_name(device)}")
    if name == "aiter-prefill":
        return [_prefill(device)]
    if name == "aiter-8-heads":
        return _eight_heads(library, device)
    if name == "aiter":
        architecture = gpu_architecture(device)
        persistent = hasattr(importlib.import_module("aiter"), "get_mla_metadata_v1")
        kinds = [kind for kind in _HEADS if (kind != _SPLIT_MODE) == persistent]
    else:
        kind, _, architecture = name.removeprefix("aiter-").rpartition("-")
        kinds = [kind]
        if device != "cpu" and architecture != gpu_architecture(device):
            raise UsageError(f"this GPU is a {gpu_architecture(device)}, not a {architecture}")
        if kind != _SPLIT_MODE:
            Library("AITER", "aiter", "get_mla_metadata_v1")
    if _SPLIT_MODE in kinds:
        _require_working_lse(library)
    counts = tuple(range(1, _MOST_QUERIES + 1))
    return [
        _path(library, device, kind, architecture)(
            run=_Decode(library.module, kind, architecture, kind != _SPLIT_MODE, counts).run,
            heads=_HEADS[kind],
        )
        for kind in kinds
    ]
