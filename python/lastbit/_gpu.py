"""Chooses the judge of a call, and hands the CUDA judge tensors where they lie."""

import functools
import sys
import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from lastbit._arrays import TensorLike, is_torch, lent, to_array, to_engine
from lastbit._command import nvrtc_folders
from lastbit._extension import core
from lastbit._keywords import ATTENTION_OPS, word

Judge: TypeAlias = Literal["cpu", "cuda"]

_KEYS = ("kv_cache", "ckv_cache", "k_cache", "k")


class Stream(NamedTuple):
    device: int
    handle: int


def checked(judge: object) -> Judge | None:
    if judge is None:
        return None
    name = word("judge", judge)
    if name not in ("cpu", "cuda"):
        raise ValueError(core.unknown_name("judge", name, ["cpu", "cuda"]))
    return "cpu" if name == "cpu" else "cuda"


def _device_of(value: TensorLike) -> int | None:
    """PyTorch calls AMD's GPUs `cuda` too."""
    if is_torch(value) and value.is_cuda and sys.modules["torch"].version.hip is None:
        return int(value.device.index)
    return None


def _device_of_cache(tensors: Mapping[str, TensorLike]) -> int | None:
    return next((_device_of(tensors[name]) for name in _KEYS if name in tensors), None)


@functools.cache
def _refusal(device: int) -> str:
    """The first call for a device loads the judge, and compiles it if no process has."""
    try:
        core.load_judge(device, nvrtc_folders())
    except ValueError as error:
        return str(error)
    return ""


def stream_for(
    judge: Judge | None, tensors: Mapping[str, TensorLike], metadata: Mapping[str, str], tier: str
) -> Stream | None:
    """Where the CUDA judge is to work; None if the CPU judges."""
    device = _device_of_cache(tensors)
    if judge == "cpu" or (judge is None and device is None):
        return None
    if metadata.get("op", ATTENTION_OPS[0]) not in ATTENTION_OPS or tier == "exact":
        return None
    if refusal := _refusal(device or 0):
        if judge == "cuda":
            raise ValueError(refusal)
        warnings.warn(f"lastbit judges on the CPU, since {refusal}", RuntimeWarning, stacklevel=4)
        return None
    if device is None:
        return Stream(0, 0)
    cuda = sys.modules["torch"].cuda
    if cuda.is_current_stream_capturing():
        raise ValueError("a call cannot be judged while a CUDA graph is being captured")
    return Stream(device, cuda.current_stream(device).cuda_stream)


def can_stay(tensors: Mapping[str, TensorLike], metadata: Mapping[str, str]) -> bool:
    """Whether the cache is on a GPU, with each row's elements side by side."""
    if _device_of_cache(tensors) is None or metadata.get("kv_layout") == "nz":
        return False
    caches = (value for name, value in tensors.items() if name.endswith("_cache"))
    return all(cache.stride()[-1:] == (1,) for cache in caches if is_torch(cache))


def case_in_place(
    name: str, tensors: Mapping[str, TensorLike], metadata: Mapping[str, str], stream: Stream
) -> tuple[Any, list[str]]:
    """The engine's case, and the names of its tensors that lie on the stream's GPU."""
    there = [key for key, value in tensors.items() if _device_of(value) == stream.device]
    parts = {
        key: lent(key, value) if key in there else to_engine(to_array(key, value))
        for key, value in tensors.items()
    }
    return core.Case(name, dict(metadata), parts), there
