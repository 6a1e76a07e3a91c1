"""Finding the entry point of a submission to GPU MODE's MLA task."""

from __future__ import annotations

import sys
import types
import typing
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NoReturn

import torch

from .._worker.function import Function, UsageError, find
from .amd import fp8_of, gpu_architecture

_PREFIX = "gpumode:"
_ENTRY = "custom_kernel"


def _split(spec: str) -> tuple[str, str]:
    """The file or module, and the function."""
    if _is_declared(spec):
        spec = spec.removeprefix(_PREFIX)
    if spec.endswith(".py") or ":" not in spec:
        return spec, _ENTRY
    place, _, name = spec.rpartition(":")
    return place, name


def _is_declared(spec: str) -> bool:
    # A user's own module may be called gpumode.
    return spec.startswith(_PREFIX) and any(mark in spec[len(_PREFIX) :] for mark in "./:")


def _is_named(spec: str) -> bool:
    return _is_declared(spec) or _split(spec)[1] == _ENTRY


def may_be_meant(spec: str) -> bool:
    """As far as one can tell before importing it."""
    file = Path(_split(spec)[0])
    return _is_named(spec) or (file.is_file() and _ENTRY.encode() in file.read_bytes())


def _no_checker(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError("lastbit does not supply the contest's checker")


def _no_reference(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError("it calls into the contest's reference.py: put that file beside it")


def _reference_contents() -> dict[str, object]:
    """The task's sizes. Its functions can be imported, but not called."""
    functions = ("ref_kernel", "generate_input", "check_implementation")
    quantizers = ("quantize_fp8", "quantize_mxfp4", "dequantize_mxfp4")
    return dict.fromkeys((*functions, *quantizers), _no_reference) | {
        "NUM_HEADS": 16,
        "NUM_KV_HEADS": 1,
        "KV_LORA_RANK": 512,
        "QK_ROPE_HEAD_DIM": 64,
        "QK_HEAD_DIM": 576,
        "V_HEAD_DIM": 512,
        "SM_SCALE": 1 / 24,
        "PAGE_SIZE": 1,
        "NUM_KV_SPLITS": 32,
        "FP8_DTYPE": fp8_of(gpu_architecture("cuda" if torch.cuda.is_available() else "cpu")),
    }


def _supply_contest_modules(folder: Path) -> None:
    """Stands in for what the contest puts beside a submission, and its template imports."""
    test_spec = dict.fromkeys(("batchsize", "qseqlen", "kvseqlen", "seed"), int)
    modules: dict[str, dict[str, object]] = {
        "task": {
            "input_t": typing.Any,
            "output_t": typing.Any,
            "TestSpec": type("TestSpec", (dict,), {"__annotations__": test_spec}),
        },
        "utils": {"make_match_reference": lambda *_, **__: _no_checker},
        "reference": _reference_contents(),
    }
    for name, contents in modules.items():
        found = PathFinder.find_spec(name, [str(folder), *sys.path])
        if found is None or found.origin is None:  # A mere folder of that name is no module.
            vars(sys.modules.setdefault(name, types.ModuleType(name))).update(contents)


def find_entry(spec: str) -> Callable[..., Any]:
    place, name = _split(spec)
    _supply_contest_modules(Path(place).resolve().parent if place.endswith(".py") else Path())
    try:
        return find(f"{place}:{name}")
    except UsageError as error:
        if spec.endswith(".py") and Path(place).is_file():
            raise UsageError(
                f"{error}, as a GPU MODE submission does; name any other kernel as file.py:function"
            ) from None
        raise


def is_entry(target: Callable[..., Any], spec: str) -> bool:
    """Whether the function takes the task's tuple, and not its inputs by name."""
    required = Function(target).required()
    return _is_declared(spec) or required == {"data"} or (_is_named(spec) and len(required) < 2)
