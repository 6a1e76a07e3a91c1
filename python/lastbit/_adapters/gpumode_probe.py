"""One call that shows what a submission reads.

Its three caches hold different keys. Each lights its own output channels, which shows where the
values come from. A third of the keys are marked, and light channels of their own, which gives their
share of the weight. Each head asks one question, by a score that moves that share or leaves it.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .gpumode_formats import FORMATS, Caches, quantize_fp8, quantize_mxfp4

_HEADS, _WIDTH = 16, 576
_LIT = 2.0  # Like every element of a key, exact in all formats.
_SHARE = slice(128, 160)
_RAISED, _LOWERED = slice(256, 272), slice(272, 288)
_ANCHOR = 480  # No key has anything here.

# Heads 0 to 5 ask which format the latent and the rope part of a score come from.
_FP8_HEAD, _MXFP4_HEAD, _PLAIN_HEAD = 6, 7, 15


def _value_channels(number: int) -> slice:
    return slice(32 * number, 32 * number + 32)


def _score_channels(head: int) -> slice:
    start = (320, 512)[head // len(FORMATS)] + 8 * (head % len(FORMATS))
    return slice(start, start + 8)


@dataclass(frozen=True)
class Reading:
    formats: tuple[str, ...] = ()
    queries: str = "bf16"  # The format that it rounds them to.
    faithful: bool = False  # The values came out as they went in.


def probe_queries(tokens: int, fp8: torch.dtype, device: str) -> torch.Tensor:
    q = torch.zeros(_HEADS, _WIDTH, device=device)
    q[:, _ANCHOR] = torch.finfo(fp8).max / 64  # Makes a dynamic scale a power of two.
    for head in range(2 * len(FORMATS)):
        q[head, _score_channels(head)] = 2
    for head, lost in ((_FP8_HEAD, 7 / 64), (_MXFP4_HEAD, 1 / 4)):  # What rounding takes from 2.
        q[head, _RAISED], q[head, _LOWERED] = 2 + lost, 2
    return q.bfloat16().repeat(tokens, 1, 1)


def probe_caches(fp8: torch.dtype, device: str) -> Caches:
    """Row 0 is a plain key, and row 1 a marked one."""
    keys = torch.zeros(len(FORMATS), 2, _WIDTH, dtype=torch.bfloat16, device=device)
    keys[:, 1, _SHARE], keys[:, 1, _RAISED], keys[:, 1, _LOWERED] = _LIT, 4, -4
    for number in range(len(FORMATS)):
        keys[number, :, _value_channels(number)] = _LIT
        for head in (number, number + len(FORMATS)):
            keys[number, 1, _score_channels(head)] = 4
    return Caches(keys[0], quantize_fp8(keys[1], fp8), quantize_mxfp4(keys[2]))


def probe_rows(count: int, device: str) -> torch.Tensor:
    return (torch.arange(count, device=device) % 3 == 1).long()


def reading_of(out: torch.Tensor) -> Reading:
    """From one token's output."""
    out = out.float().cpu()
    shares = out[:, _SHARE].mean(1) / _LIT
    moved = ((shares - shares[_PLAIN_HEAD]).abs() > 0.02 * shares[_PLAIN_HEAD].abs()).tolist()
    values = [out[_PLAIN_HEAD, _value_channels(number)] for number in range(len(FORMATS))]
    formats = tuple(
        name
        for number, name in enumerate(FORMATS)
        if values[number].abs().nan_to_num().max() > 2**-10
        or moved[number]
        or moved[number + len(FORMATS)]
    )
    queries = "bf16"
    if any(moved[: 2 * len(FORMATS)]) and not moved[_FP8_HEAD]:
        queries = "fp8" if moved[_MXFP4_HEAD] else "mxfp4"
    return Reading(formats, queries, bool(((sum(values) - _LIT).abs() < _LIT / 8).all()))
