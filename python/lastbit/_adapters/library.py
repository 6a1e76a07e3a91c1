"""Importing the user's library, and coping with its versions."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._worker.function import UsageError
from .._worker.path import KernelPath

_NEEDS_GPU = "It probably needs a GPU, and the tensors were on the CPU."
# What CUDA, ROCm and CANN say of a kernel that did run, and went wrong.
_DEVICE_FAULT = re.compile(
    "illegal (memory access|instruction)|misaligned address|launch failure|device-side assert"
    "|memory access fault|aicore exception",
    re.IGNORECASE,
)


def _import(module: str, formerly: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not formerly or not module.startswith(error.name or ""):
            raise
        try:
            return importlib.import_module(formerly)
        except ModuleNotFoundError as other:
            if formerly.startswith(other.name or ""):
                raise error from None
            raise


def _version_of(package: str) -> str:
    if version := getattr(sys.modules[package], "__version__", ""):
        return str(version)
    distributions = importlib.metadata.packages_distributions().get(package)
    return importlib.metadata.version(distributions[0]) if distributions else ""


class Library:
    """A module of the library called `title`, which must define `needed`.

    `formerly` is the module's name in earlier versions, or in a library that has a copy of it.
    """

    def __init__(self, title: str, module: str, *needed: str, formerly: str = "") -> None:
        package = module.partition(".")[0]
        advice = "Install it, or choose another interpreter with --python."
        try:
            self.module: Any = _import(module, formerly)
        except Exception as error:  # Without a GPU or a driver, libraries raise anything.
            if isinstance(error, ModuleNotFoundError) and error.name == package:
                problem = f"{title} is not installed: {sys.executable} has no module '{package}'"
                raise UsageError(f"{problem}. {advice}") from None
            raise UsageError(
                f"{title} cannot be used: importing {module} in {sys.executable} raised "
                f"{type(error).__name__}: {error}"
            ) from None
        found = self.module.__name__.partition(".")[0]
        self.version = _version_of(found)
        if found != package:
            title = f"{title} of {found}"
        self.source = f"{title} {self.version}".strip()
        for name in needed:
            self.require(name)

    def path(self, device: str, versions: str = "") -> Callable[..., KernelPath]:
        """Makes this library's paths."""
        advice = advice_on(self.source, device, versions)
        return functools.partial(KernelPath, source=self.source, advice=advice)

    def require(self, name: str) -> None:
        if not hasattr(self.module, name):
            raise UsageError(
                f"the module {self.module.__name__} of {self.source} has no '{name}', so it is not "
                "a version that this adapter knows"
            )


def accepted(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Those of the arguments that this version of the function has."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def advice_on(source: str, device: str, versions: str = "") -> Callable[[str], str]:
    """What to tell the user if a library raises on every call."""
    text = (
        f"{source} may lack this GPU, or be a version that the adapter does not know. {versions}"
        "lastbit's manual lists the known ones, under Adapters."
    )
    advice = f"{_NEEDS_GPU} Or {text}" if device == "cpu" else text
    return lambda error: "" if _DEVICE_FAULT.search(error) else advice


def advice_on_submission(device: str) -> Callable[[str], str]:
    """Only a missing GPU excuses one."""
    wants_gpu = re.compile(r"\bcuda|\bgpus?\b|\bhip\b|\bdrivers?\b", re.IGNORECASE)
    return lambda error: _NEEDS_GPU if device == "cpu" and wants_gpu.search(error) else ""
