"""The formats of GPU MODE's MLA task, and operands that survive them unchanged."""

from __future__ import annotations

from dataclasses import dataclass

import torch

FORMATS = ("bf16", "fp8", "mxfp4")

_BLOCK = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

Scaled = tuple[torch.Tensor, torch.Tensor]


def quantize_fp8(values: torch.Tensor, fp8: torch.dtype) -> Scaled:
    """The task's quantiser, which works in bf16."""
    largest = torch.finfo(fp8).max
    scale = values.abs().amax().clamp(min=1e-12) / largest
    return (values / scale).clamp(-largest, largest).to(fp8), scale.float().reshape(1)


def quantize_mxfp4(values: torch.Tensor) -> Scaled:
    """AITER's quantiser: bytes of two codes, and an exponent byte for each block."""
    blocks = values.float().unflatten(-1, (-1, _BLOCK))
    rounded_up = blocks.abs().amax(-1).view(torch.int32) + 0x200000
    exponents = ((rounded_up >> 23) - 2).clamp(1, 254)
    scaled = (blocks * torch.exp2(127.0 - exponents).unsqueeze(-1)).flatten(-2)
    size = scaled.abs()
    # The grid has three step sizes, and rounding to even in each gives the even code.
    codes = torch.where(
        size < 2,
        (2 * size).round(),
        torch.where(size < 4, size.round() + 2, (size / 2).round() + 4),
    )
    codes = codes.clamp(max=7).to(torch.uint8) | (scaled < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4, exponents.to(torch.uint8)


def dequantize_mxfp4(packed: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([*_E2M1, *(-size for size in _E2M1)], device=packed.device)
    values = table[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()]
    scales = torch.exp2(exponents.float() - 127).unsqueeze(-1)
    return (values.unflatten(-1, (-1, _BLOCK)) * scales).flatten(-2)


def _power_above(size: torch.Tensor) -> torch.Tensor:
    return torch.exp2(size.clamp(min=2.0**-60).log2().ceil())


def _on_fp8_grid(values: torch.Tensor, fp8: torch.dtype) -> Scaled:
    """With a power of two for a scale, so that bf16 holds the products too."""
    scale = _power_above(values.abs().amax().double() / torch.finfo(fp8).max).float()
    return (values.float() / scale).to(fp8), scale.reshape(1)


def exact_queries(q: torch.Tensor, fp8: torch.dtype, *, in_mxfp4: bool) -> Scaled:
    """The nearest queries, roughly, that the usual ways of quantising them leave as they are.

    Each head's largest element becomes the format's largest number times a power of two. A scale
    taken from the largest element of a head, a token or the tensor is then a power of two.
    """
    largest = torch.finfo(fp8).max
    values = q.float()
    if in_mxfp4:
        return _on_fp8_grid(dequantize_mxfp4(*quantize_mxfp4(values)), fp8)
    values = torch.where(values.abs() < largest, values.to(fp8).float(), values)  # No scale at all.
    size, where = values.abs().max(-1, keepdim=True)
    raised = (_power_above(size.double() / largest) * largest).float()
    return _on_fp8_grid(values.scatter(-1, where, raised * values.gather(-1, where).sign()), fp8)


@dataclass(frozen=True)
class Caches:
    """The same keys in the three formats, a row for each."""

    bf16: torch.Tensor
    fp8: Scaled
    mxfp4: Scaled

    @staticmethod
    def of(keys: torch.Tensor, fp8: torch.dtype) -> Caches:
        keys = keys.bfloat16()
        return Caches(keys, quantize_fp8(keys, fp8), quantize_mxfp4(keys))

    @staticmethod
    def agreeing(keys: torch.Tensor, fp8: torch.dtype, *, in_mxfp4: bool) -> Caches:
        """Keys near these that bf16 and fp8 hold exactly, and if asked, MXFP4 too."""
        if in_mxfp4:
            keys = dequantize_mxfp4(*quantize_mxfp4(keys))
        codes, scale = _on_fp8_grid(keys, fp8)
        keys = (codes.float() * scale).bfloat16()
        return Caches(keys, (codes, scale), quantize_mxfp4(keys))
