"""Importing the user's library, and coping with its versions."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from .._worker.function import UsageError

_WANTS_GPU = re.compile(r"\bcuda|\bgpus?\b|\bhip\b|\bnpu\b|\bdrivers?\b", re.IGNORECASE)


def _import(module: str, formerly: str) -> object:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not formerly or not module.startswith(error.name or ""):
            raise
    return importlib.import_module(formerly)


class Library:
    """A module of the library called `title`, which must define `needed`.

    `formerly` is the module's name in earlier versions.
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
        version = getattr(sys.modules[package], "__version__", "")
        self.source = f"{title} {version}".strip()
        for name in needed:
            self.require(name)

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


def on_device(run: Callable[..., object], device: str) -> Callable[..., object]:
    """`run`, but on the CPU a library that asks for a GPU declines, as it has done no wrong."""
    if device != "cpu":
        return run

    @functools.wraps(run)
    def run_on_cpu(**inputs: Any) -> object:
        try:
            return run(**inputs)
        except Exception as error:
            if not _WANTS_GPU.search(str(error)):
                raise
            reason = str(error).strip().splitlines()[0]
            raise NotImplementedError(f"it needs a GPU ({reason})") from None

    return run_on_cpu
