"""Bringing a batch into the shapes that libraries take."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

# What a library is called on: the number of queries a request, the requests, and their tokens.
Chosen: TypeAlias = slice | torch.Tensor
EvenCall = Callable[[int, Chosen, Chosen], Sequence[torch.Tensor]]


def sizes_of(offsets: torch.Tensor) -> list[int]:
    return [end - start for start, end in itertools.pairwise(offsets.tolist())]


def offsets_of(sizes: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).to(torch.int32)


def rows_of(tensor: torch.Tensor, chosen: Chosen) -> torch.Tensor:
    """`tensor[chosen]`, which PyTorch lacks for some fp8 types."""
    if tensor.element_size() > 1:
        return tensor[chosen]
    return tensor.view(torch.uint8)[chosen].view(tensor.dtype)


def in_even_batches(qo_indptr: torch.Tensor, call: EvenCall) -> tuple[torch.Tensor, ...]:
    """Calls a library that needs as many queries in every request, once for each such number.

    `call` returns tensors with a row for each token. An even batch is passed and returned as it is.
    """
    counts = sizes_of(qo_indptr)
    if len(set(counts)) == 1:
        return tuple(call(counts[0], slice(None), slice(None)))
    results: list[torch.Tensor] = []
    for count in sorted(set(counts) - {0}):
        requests = (qo_indptr.diff() == count).nonzero().flatten()
        tokens = (qo_indptr[requests, None] + torch.arange(count, device=requests.device)).flatten()
        parts = call(count, requests, tokens)
        results = results or [part.new_empty(sum(counts), *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[tokens] = part
    return tuple(results)


def slots_of(block_table: torch.Tensor, seq_lens: torch.Tensor, page_size: int) -> torch.Tensor:
    """The cache slots of all the requests' keys, one request after another."""
    device = block_table.device
    slots = block_table[:, :, None].long() * page_size + torch.arange(page_size, device=device)
    slots = slots.flatten(1)
    return slots[torch.arange(slots.shape[1], device=device) < seq_lens[:, None]]


def lengths_by_row(seq_lens: torch.Tensor, rows: int) -> torch.Tensor:
    """[B,n]: the keys that each of a request's n queries sees, if `seq_lens` is [B]."""
    if seq_lens.ndim == 2 and seq_lens.numel() == rows:
        return seq_lens
    later = torch.arange(rows // len(seq_lens) - 1, -1, -1).to(seq_lens)
    return (seq_lens.view(-1, 1) - later).clamp(min=0)


def is_heads_first(lse: torch.Tensor, out: torch.Tensor, lse_layout: str) -> bool:
    """Whether the LSE of an output [T,H,D] is [H,T]."""
    if out.ndim != 3:
        raise NotImplementedError("it takes outputs without batch and query axes")
    return lse_layout == "heads-tokens" or lse.shape != out.shape[:2]


def padded_lists(lists: torch.Tensor, multiple: int) -> torch.Tensor:
    """Top-k lists, filled up with -1."""
    missing = -lists.shape[-1] % multiple if lists.shape[-1] else multiple
    return torch.nn.functional.pad(lists, (0, missing), value=-1) if missing else lists


def visible_keys(
    queries: int, keys: int, causal: bool, mask: torch.Tensor | None, device: torch.device
) -> torch.Tensor:
    """[queries, keys] of one request, from the causal rule and that request's rows of a mask."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if causal:
        visible = visible.tril(keys - queries)
    return visible if mask is None else visible & mask[:, :keys]


def flat_mask(
    mask: torch.Tensor, qo_indptr: torch.Tensor, seq_lens: torch.Tensor, causal: bool
) -> torch.Tensor:
    """Each request's own rows and columns in turn, for a library whose mask replaces `causal`."""
    rows = mask.split(sizes_of(qo_indptr))
    return torch.cat(
        [
            visible_keys(len(own), length, causal, own, mask.device).flatten()
            for own, length in zip(rows, seq_lens.tolist(), strict=True)
        ]
    )


def require_mirrored_window(causal: bool, left: int, right: int) -> None:
    """For a library that has one number for both edges of its window."""
    if not causal and left != right:
        raise NotImplementedError("without causal, the window must reach as far both ways")
