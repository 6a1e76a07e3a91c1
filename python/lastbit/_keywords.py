"""Sorts keywords into a case's tensors and metadata, and refuses any that would be ignored."""

import functools
import math
import numbers
import operator
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from lastbit._arrays import TensorLike, is_torch, to_array
from lastbit._extension import core

DEFAULT_OP = "mla_attention"
ATTENTION_OPS = (DEFAULT_OP, "attention", "paged_attention")

_FORMAT_SPELLINGS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float4_e2m1fn": "e2m1",
    "float4_e2m1fn_x2": "e2m1",
    "float8_e8m0fnu": "e8m0",
    "fp8_ds_mla": "fp8_ds_mla",
    "fp8_ds_v4": "fp8_ds_v4",
}
_OWN_KEYWORDS = ("op", "name", "tier", "threads", "judge")


class Names(NamedTuple):
    tensors: list[str]
    metadata: list[str]
    outputs: list[str]
    reals: list[str]  # Tensors of real numbers, even if they are written as integers.


class Meant(NamedTuple):
    """The field that a name stands for, in another library or by a slip."""

    field: str
    refused: bool  # The op does not compute it.
    neutral: bool  # The value says that it has no effect.


@functools.cache
def names_of(op: str) -> Names:
    return Names(*core.case_names(op))


def field_meant(op: str, name: str, value: object = None) -> Meant | None:
    plain = isinstance(value, str | numbers.Real | tuple)
    found = core.field_meant(op, name, ascii(value).strip("'") if plain else None)
    return None if found is None else Meant(*found)


def op_of(given: Collection[str]) -> str:
    """The attention op that the names speak for. Any other op must be named."""
    if "kv_cache" in given or "ckv_cache" in given:
        return DEFAULT_OP
    if "v_cache" in given:
        return "paged_attention"
    return "attention" if "k" in given or "v" in given else DEFAULT_OP


def _refusal(keyword: str, op: str) -> str:
    known = [*names_of(op).tensors, *names_of(op).metadata, *_OWN_KEYWORDS]
    if keyword in ("atol", "rtol"):
        return f"there is no '{keyword}': allowances follow from the profile and the tier"
    meant = field_meant(op, keyword)
    if meant and meant.refused:
        return f"unknown keyword '{keyword}': the op '{op}' takes no '{meant.field}'"
    if meant:
        return f"unknown keyword '{keyword}'; did you mean '{meant.field}'?"
    text: str = core.unknown_name("keyword", keyword, known)
    owners = [
        other for other in core.op_names() if any(keyword in part for part in names_of(other))
    ]
    if owners:
        text += f". The op is '{op}', but '{keyword}' belongs to op=" + " or ".join(
            map(repr, owners)
        )
    return text


def require_known(keywords: Iterable[str], op: str) -> None:
    names = names_of(op)
    for keyword in keywords:
        if keyword not in names.tensors and keyword not in names.metadata:
            raise TypeError(_refusal(keyword, op))


def format_name(format: object) -> str:
    """Also takes the dtypes of PyTorch, NumPy and ml_dtypes, and vLLM's spellings."""
    name = str(getattr(format, "__name__", format)).removeprefix("torch.")
    return _FORMAT_SPELLINGS.get(name, name.removeprefix("float8_").removeprefix("fp8_"))


def _word(name: str, value: TensorLike) -> str:
    if isinstance(value, str):
        return value
    if name == "kv_format":
        return format_name(value)
    if name == "device" and (torch := sys.modules.get("torch")) and isinstance(value, torch.device):
        return str(torch.cuda.get_device_name(value) if value.type == "cuda" else value)
    if name.endswith("_strides") and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if is_torch(value) or isinstance(value, np.ndarray | np.generic):
        if (array := to_array(name, value)).size != 1:
            raise TypeError(f"'{name}' must be one value, but has shape {list(array.shape)}")
        value = array.item()
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"'{name}' must be a number, a bool or a string, not {value!r:.60}")
    if name == "lse_base":
        return "e" if value == math.e else f"{value:g}"
    return str(value) if isinstance(value, numbers.Integral) else repr(float(value))


def _tensor(name: str, value: TensorLike, names: Names) -> TensorLike:
    """A kernel gets Python's numbers in fp32, even where they were written as integers."""
    if name in ("out", "lse") and str(getattr(value, "dtype", "")).endswith("float64"):
        return to_array(name, value).astype(np.float32)  # The widest that a contract speaks of.
    if not isinstance(value, int | float | list | tuple):
        return value
    array = to_array(name, value)
    holds_reals = array.dtype.kind == "f" or name in names.reals
    return np.atleast_1d(array.astype(np.float32) if holds_reals else array)


def with_outputs_apart(fields: Mapping[str, TensorLike]) -> dict[str, TensorLike]:
    """`out` may be all that a kernel returned: (out, lse)."""
    out = fields.get("out")
    if not isinstance(out, tuple | list) or not out or not hasattr(out[0], "shape"):
        return dict(fields)
    if len(out) != 2 or fields.get("lse") is not None:
        raise TypeError("several outputs must be (out, lse), and then lse cannot be a keyword too")
    return {**fields, "out": out[0], "lse": out[1]}


def apply(
    fields: Mapping[str, object], tensors: dict[str, TensorLike], metadata: dict[str, str]
) -> None:
    """Puts each field where it belongs. None takes a field away."""
    op = metadata.get("op", DEFAULT_OP)
    names = names_of(op)
    # None has no effect to be ignored, so a test may pass the same keywords for all attention ops.
    spare = {*tensors, *metadata}
    if op in ATTENTION_OPS:
        spare.update(name for each in ATTENTION_OPS for part in names_of(each) for name in part)
    require_known(
        (key for key, value in fields.items() if value is not None or key not in spare), op
    )
    for name, value in fields.items():
        if value is None:
            tensors.pop(name, None)
            metadata.pop(name, None)
        elif name in names.tensors:
            tensors[name] = _tensor(name, value, names)
        else:
            metadata[name] = _word(name, value)


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r:.60}")
    if not low <= (number := operator.index(value)) <= high:
        raise ValueError(f"{name} is {number}, but must be from {low} to {high}")
    return number


def thread_count(threads: object) -> int | None:
    return None if threads is None else whole_number("threads", threads, 1, 4096)


def word(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r:.60}")
    return value
