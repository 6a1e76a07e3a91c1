"""Judges every call of PyTorch's scaled_dot_product_attention within a block."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lastbit._case import Call, Case
from lastbit._gpu import Judge, checked
from lastbit._profile import ProfileLike, engine_profile
from lastbit._result import Result, Tier
from lastbit._sdpa_case import Unsupported, sdpa_case
from lastbit._verify import judged


@dataclass(frozen=True, kw_only=True)
class SdpaCall:
    caller: str
    """The file and line."""
    shapes: str
    verdict: Literal["pass", "fail", "skipped", "inconclusive", "error"]
    message: str
    result: Result | None = field(default=None, repr=False)
    case: Case | None = field(default=None, repr=False)
    """Kept only for the first few calls that do not pass."""


@dataclass(frozen=True)
class SdpaCheck:
    """True if some call passed, and every other was skipped. It prints as a table."""

    calls: list[SdpaCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return {call.verdict for call in self.calls} - {"skipped"} == {"pass"}

    def __str__(self) -> str:
        if not self.calls:
            return "scaled_dot_product_attention was not called, so nothing was checked"
        rows = [("call", "from", "inputs", "verdict", "ratio", "")]
        for index, call in enumerate(self.calls):
            ratio = f"{call.result.worst_ratio:.2f}" if call.result is not None else ""
            message = "" if call.verdict == "pass" else call.message
            rows.append((str(index), call.caller, call.shapes, call.verdict, ratio, message))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        passed = sum(call.verdict == "pass" for call in self.calls)
        return "\n".join([*lines, f"{passed} of {len(self.calls)} calls passed"])


_MOST_CASES_KEPT = 4


def _caller() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class _Judge:
    def __init__(
        self, judge: Callable[[Call], tuple[Result, Case | None]], save: Path | None
    ) -> None:
        self.check = SdpaCheck()
        self._judge = judge
        self._save = save

    def add(self, out: Any, args: Any, kwargs: Any) -> None:
        self.check.calls.append(self._judged(out, args, kwargs))

    def _judged(self, out: Any, args: Any, kwargs: Any) -> SdpaCall:
        caller, name = _caller(), f"sdpa-{len(self.check.calls)}"
        try:
            shapes, call = sdpa_case(name, out, *args, **kwargs)
        except Unsupported as reason:
            return SdpaCall(caller=caller, shapes="", verdict="skipped", message=str(reason))
        try:
            result, case = self._judge(call)
        except ValueError as error:
            message = str(error).partition("\n")[0]
            return SdpaCall(caller=caller, shapes=shapes, verdict="error", message=message)
        if not result and case is not None and self._save is not None:
            self._save.mkdir(parents=True, exist_ok=True)
            case.save(self._save / f"{name}.safetensors")
        kept = sum(earlier.case is not None for earlier in self.check.calls)
        return SdpaCall(
            caller=caller,
            shapes=shapes,
            verdict=result.verdict,
            message=result.message,
            result=result,
            case=case if not result and kept < _MOST_CASES_KEPT else None,
        )


class _StandIn:
    """Takes the place of the function, or of whatever has replaced it."""

    def __init__(self, functional: Any, report: Callable[[Any, Any, Any], None]) -> None:
        self._functional = functional
        self._report: Callable[[Any, Any, Any], None] | None = report
        self._before = functional.scaled_dot_product_attention
        self._wrapped: dict[object, Callable[..., Any]] = {}
        self._thread = threading.local()

    def install(self) -> None:
        function = self._functional.scaled_dot_product_attention
        if function in self._wrapped or getattr(self._thread, "busy", False):
            return

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.call(function, args, kwargs)

        self._wrapped[wrapper] = function
        self._functional.scaled_dot_product_attention = wrapper

    def remove(self) -> None:
        self._report = None
        self._functional.scaled_dot_product_attention = self._before

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """What `function` calls in turn is not reported."""
        if self._report is None or getattr(self._thread, "busy", False):
            return function(*args, **kwargs)
        self._thread.busy = True
        # PyTorch's own mask classes know the function by its place in the module.
        current = self._functional.scaled_dot_product_attention
        self._functional.scaled_dot_product_attention = self._wrapped.get(current, current)
        try:
            out = function(*args, **kwargs)
            self._report(out, args, kwargs)
            return out
        finally:
            self._functional.scaled_dot_product_attention = current
            self._thread.busy = False


@contextlib.contextmanager
def _watching(report: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    import torch

    builtin = torch._C._nn.scaled_dot_product_attention
    stand_in = _StandIn(torch.nn.functional, report)

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """Sees the calls of modules that imported the function by name."""

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            stand_in.install()  # A replacement that is made within the block is judged too.
            if func is builtin:
                return stand_in.call(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))

    stand_in.install()
    try:
        with Mode():
            yield
    finally:
        stand_in.remove()


@contextlib.contextmanager
def check_sdpa(
    *,
    profile: ProfileLike | None = None,
    tier: Tier = "tight",
    threads: int | None = None,
    judge: Judge | None = None,
    save: str | os.PathLike[str] | None = None,
    raises: bool = True,
) -> Iterator[SdpaCheck]:
    """Judges every `scaled_dot_product_attention` call in the block, and prints a table of them.

    If that function has been replaced, the replacement is judged. At the end, raises
    AssertionError unless the check is true or `raises` is false. Calls that do not pass are written
    to the folder `save`.
    """
    __tracebackhide__ = True
    chosen = engine_profile(profile)  # A wrong name is refused now, and not once for each call.
    checked(judge)
    watcher = _Judge(
        lambda call: judged(call, chosen, tier, threads, judge),
        None if save is None else Path(save),
    )
    with _watching(watcher.add):
        yield watcher.check
    if watcher.check or not raises:
        print(watcher.check)
        return
    results = (call.result for call in watcher.check.calls if call.result is not None)
    first = next((result.report for result in results if not result), "")
    raise AssertionError(f"{watcher.check}\n\n{first}".rstrip())
