"""Judges a case file."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lastbit._calls import run


@dataclass(frozen=True, kw_only=True)
class Result:
    """The verdict on one case. It is true only if the case passed."""

    name: str
    verdict: Literal["pass", "fail", "skipped", "inconclusive"]
    tier: str
    worst_ratio: float
    diagnosis: tuple[str, ...]
    message: str
    report: str = field(repr=False)

    def __bool__(self) -> bool:
        return self.verdict == "pass"


def verify(
    case: str | os.PathLike[str],
    *,
    profile: str | os.PathLike[str] | None = None,
    tier: Literal["bound", "tight", "exact"] = "tight",
    threads: int | None = None,
) -> Result:
    """Judges the outputs in a case file of any op. Raises ValueError if it cannot be judged."""
    if os.path.isdir(case):
        raise ValueError(f"{os.fspath(case)} is a folder, but verify takes one case file")
    flags = [f"--tier={tier}"]
    if profile is not None:
        flags.append(f"--profile={os.fspath(profile)}")
    if threads is not None:
        flags.append(f"--threads={threads}")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        process = run("verify", os.path.abspath(case), f"--json={report}", *flags)
        cases = json.loads(report.read_bytes())["cases"] if report.exists() else []
    if not cases:
        raise ValueError(process.stderr.strip())
    entry = cases[0]
    if entry["verdict"] == "error":
        raise ValueError(f"{os.fspath(case)}: {entry['message']}")
    return Result(
        name=entry["name"],
        verdict=entry["verdict"],
        tier=entry["tier"],
        worst_ratio=entry["worst_ratio"],
        diagnosis=tuple(entry["diagnosis"]),
        message=entry["message"],
        report=process.stdout,
    )
