"""The designed suite as pytest tests. The plugin collects what `suite_test` makes."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from lastbit import _gpu
from lastbit._extension import core
from lastbit._gpu import Judge
from lastbit._kernels import Kernel, kernel_flags, own_spec, same_modules, spec_from
from lastbit._keywords import thread_count, whole_number, word
from lastbit._result import Tier


@dataclass(frozen=True, kw_only=True)
class Settings:
    kernel: Kernel
    flags: Mapping[str, object]
    profile: str
    tier: str
    suite: str
    seed: int | Literal["random"]
    only: list[str]
    require: list[str]
    known_failures: str
    threads: int | None
    judge: Judge | None


class Outcome(NamedTuple):
    standing: str  # A verdict, "known failure" or "unexpected pass".
    message: str
    report: str
    known_reason: str
    demands: list[tuple[str, str]]
    declined_demands: list[tuple[str, str]]


def suite_test(
    kernel: Kernel,
    *,
    profile: str | os.PathLike[str] | None = None,
    tier: Tier = "tight",
    suite: Literal["quick", "full"] = "quick",
    seed: int | Literal["random"] = 0,
    only: str | Sequence[str] = (),
    require: str | int | float | Sequence[str | int | float] = (),
    known_failures: str | os.PathLike[str] | None = None,
    device: Literal["cpu", "cuda"] | None = None,
    dtypes: str | Iterable[object] | None = None,
    heads: int | str | Iterable[int] | None = None,
    kv_heads: int | str | Iterable[int] | None = None,
    head_dims: int | str | Iterable[int] | None = None,
    page_sizes: int | str | Iterable[int] | None = None,
    lse_base: Literal["e", "2", 2] | None = None,
    timeout: float | None = None,
    python: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    judge: Judge | None = None,
) -> Callable[..., None]:
    """A pytest test that becomes one test for each case of the suite.

        test_decode = lastbit.suite_test(decode, profile="flashinfer-fa3")

    `kernel` is a function, or anything that `lastbit verify --kernel` takes. The keywords are that
    command's flags.
    """
    if not callable(kernel) and not isinstance(kernel, str | os.PathLike):
        raise TypeError(f"kernel must be a function, a path or a string, not {kernel!r:.60}")
    if not isinstance(profile, str | os.PathLike | None):
        raise TypeError("profile must be a name or a path, so that the rerun command can give it")
    given = {"kernel": kernel, "profile": profile, "only": only, "known_failures": known_failures}
    for keyword, value in given.items():
        if value == "":
            raise ValueError(f"{keyword} is empty; is a variable not set?")
    items = [require] if isinstance(require, str | int | float) else require
    required = [str(item) for item in items]
    core.coverage([], required)  # Refuses what no run could meet.

    def test(self: object = None, /, *, lastbit_trial: Callable[[], None]) -> None:
        lastbit_trial()

    settings = Settings(
        kernel=kernel,
        flags=kernel_flags(
            device, dtypes, heads, page_sizes, lse_base, timeout, python, kv_heads, head_dims
        ),
        profile=os.fspath(profile or ""),
        tier=word("tier", tier),
        suite=word("suite", suite),
        seed="random" if seed == "random" else whole_number("seed", seed, 0, 2**64 - 1),
        only=[only] if isinstance(only, str) else [word("only", each) for each in only],
        require=required,
        known_failures=os.fspath(known_failures or ""),
        threads=thread_count(threads),
        judge=_gpu.checked(judge),
    )
    # The kernel's process finds one that has no name of its own, such as a lambda, as `kernel`.
    vars(test).update(lastbit_settings=settings, kernel=kernel)
    _note_maker(test)
    return test


# The tests that each module made while it was imported, with their lines, by the module's name.
made_by: dict[str, list[tuple[object, int]]] = {}


def _note_maker(test: object) -> None:
    """The plugin checks that what a module makes is collected. What a test makes never is."""
    advice = "Assign it at the top of a test file: test_kernel = lastbit.suite_test(...)"
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        if frame.f_globals.get("__name__") == "_pytest.runner" and frame.f_code.co_name in (
            "pytest_runtest_setup",
            "pytest_runtest_call",
        ):
            raise RuntimeError(f"suite_test makes tests, and runs nothing inside one. {advice}")
        frame = frame.f_back
    if frame is None:
        return
    module = frame.f_globals.get("__name__", "")
    made_by.setdefault(module, []).append((test, frame.f_lineno))
    if module == "__main__" and "pytest" not in sys.modules:
        warnings.warn(f"suite_test runs nothing without pytest. {advice}", stacklevel=3)


def _near(path: str, test_file: Path) -> str:
    """A relative path is first looked for beside the test."""
    beside = test_file.parent / path
    found = beside if beside.is_file() else Path(path)
    return os.path.abspath(found) if path and found.is_file() else path


def _threads() -> int | None:
    """pytest-xdist's workers share the processors."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    return max(1, len(os.sched_getaffinity(0)) // workers) if workers > 1 else None


class Suite:
    """One `suite_test`. Its kernel's process starts when it is needed, and serves many tests."""

    def __init__(
        self,
        settings: Settings,
        module: ModuleType,
        test_name: str,
        overrides: Mapping[str, object],
        drawn_seed: int,
    ) -> None:
        test_file = Path(module.__file__ or "")
        if callable(kernel := settings.kernel):
            self._spec = own_spec(kernel) or spec_from(module, f"{test_name}.kernel")
        else:
            place, colon, function = os.fspath(kernel).rpartition(":")
            is_function = colon and place.endswith(".py")
            path, rest = (place, colon + function) if is_function else (os.fspath(kernel), "")
            self._spec = _near(path, test_file) + rest
        self._settings = settings
        self.require = settings.require
        self._threads = settings.threads or _threads()
        profile = settings.profile
        self._run = {
            "profile": profile if profile in core.profile_names() else _near(profile, test_file),
            "tier": settings.tier,
            "suite": settings.suite,
            "seed": settings.seed,
            "only": settings.only,
            "known_failures": _near(settings.known_failures, test_file),
            **overrides,
        }
        if self._run["seed"] == "random":
            self._run["seed"] = drawn_seed
        self.seed = self._run["seed"]
        self._session: Any = None
        self._on_gpu = False
        self._places: dict[str, int] = {}

    def ids(self) -> list[str]:
        """Raises ValueError if the kernel or the judge cannot be loaded."""
        if self._session is None:
            stream = _gpu.stream_for(self._settings.judge, {}, {}, self._settings.tier)
            self._on_gpu = stream is not None
            with self._kernel_running():
                flags = dict(self._settings.flags)
                self._session = core.KernelSession(
                    self._spec, flags, self._run, self._threads, self._on_gpu
                )
            self._places = {trial: place for place, trial in enumerate(self._session.ids())}
        return list(self._places)

    def warnings(self) -> tuple[str, ...]:
        return () if self._session is None else tuple(self._session.warnings())

    def run(self, trial: str) -> Outcome:
        if self._session is None:
            self.ids()
        with self._kernel_running():
            return Outcome(*self._session.run(self._places[trial], self._threads, self._on_gpu))

    def close(self) -> None:
        self._session = None

    @contextlib.contextmanager
    def _kernel_running(self) -> Iterator[None]:
        try:
            with same_modules(self._settings.flags):
                yield
        except BaseException:
            self.close()  # It may have been stopped in the middle of a call.
            raise
