"""Imports the compiled engine: the installed one, or in a checkout the one that was built."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from lastbit._command import executable


def _load() -> Any:
    if importlib.util.find_spec("lastbit._core") is None:
        sys.modules["lastbit"].__path__.append(str(Path(executable()).absolute().parent / "python"))
    if importlib.util.find_spec("lastbit._core") is None:
        raise ImportError(
            "lastbit's extension is not built for this interpreter. Run `pip install .`, or "
            f"configure CMake with -DPython_EXECUTABLE={sys.executable} and build."
        )
    return importlib.import_module("lastbit._core")


core = _load()
