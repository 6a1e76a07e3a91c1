"""Finding a kernel function, and what it asks for."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any


class UsageError(Exception):
    """The message says it all, and needs no traceback."""


class Function:
    """A callable that takes its inputs by name."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self._target = target
        # A torch.nn.Module's own signature is (*args, **kwargs).
        signature = inspect.signature(getattr(target, "forward", target))
        self.parameters = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    def required(self) -> set[str]:
        return {name for name, entry in self.parameters.items() if entry.default is entry.empty}

    def __call__(self, values: Mapping[str, Any]) -> Any:
        positional, named = [], {}
        for name, parameter in self.parameters.items():
            default = None if parameter.default is parameter.empty else parameter.default
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(values.get(name, default))
            else:
                named[name] = values.get(name, default)
        return self._target(*positional, **named)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    path = path.resolve()
    sys.path.insert(0, str(path.parent))
    name = f"_kernel_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Cached bytecode can be stale for a file that was edited within the second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def find(spec: str) -> Callable[..., Any]:
    """Imports `file.py:function` or `package.module:function`."""
    place, _, name = spec.rpartition(":")
    is_file = place.endswith(".py")
    found: Any = _import_file(Path(place)) if is_file else importlib.import_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{place} defines no '{name}'")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"'{name}' is a {type(found).__name__}, not a function")
    target: Callable[..., Any] = found
    return target
