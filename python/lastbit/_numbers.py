"""Rounding and quantisation, bit for bit as the emulator does them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lastbit._arrays import TensorLike, like, to_array, to_engine
from lastbit._extension import core
from lastbit._keywords import format_name, whole_number, word


def _source(x: TensorLike) -> Any:
    array = to_array("x", x)
    is_python = isinstance(x, int | list | tuple)
    return to_engine(array.astype(np.float64) if is_python else array)


def round_to(
    x: TensorLike,
    format: str | object,
    *,
    rounding: Literal["nearest-even", "ties-away", "toward-zero"] = "nearest-even",
    saturate: bool = False,
) -> TensorLike:
    """Each value rounded once to `format`, such as "bf16" or "e4m3fn".

    The result is a tensor or an array like `x`, in fp64 if `x` is and else in fp32. A value beyond
    the format's range becomes infinity or NaN, or with `saturate` the largest finite number.
    """
    mode = word("rounding", rounding)
    return like(x, core.round_to(_source(x), format_name(format), mode, bool(saturate)))


@dataclass(frozen=True, kw_only=True, eq=False)
class Quantized:
    """Tensors or arrays, like the one that was quantised. It unpacks as `values, scale`."""

    values: TensorLike
    scale: TensorLike
    """None for fp8_ds_mla, whose scales lie among the values."""
    dequantized: TensorLike
    """What the values stand for, in fp32."""

    def __iter__(self) -> Iterator[TensorLike]:
        return iter((self.values, self.scale))


def quantize(
    x: TensorLike, format: str | object, *, group: int | None = None, scale_rule: str | None = None
) -> Quantized:
    """Quantises to an fp8 type, "mxfp4" or "fp8_ds_mla", in the layout that a case takes.

    An fp8 type has one scale, or one for each `group` values of the last axis. `scale_rule` is
    "exact" (default) or "power-of-two"; for mxfp4, "floor" (default), "round-up", "even" or "ceil".
    """
    size = None if group is None else whole_number("group", group, 1, 2**31)
    rule = None if scale_rule is None else word("scale_rule", scale_rule)
    values, scale, dequantized = core.quantize(_source(x), format_name(format), size, rule)
    return Quantized(
        values=like(x, values),
        scale=None if scale is None else like(x, scale),
        dequantized=like(x, dequantized),
    )
