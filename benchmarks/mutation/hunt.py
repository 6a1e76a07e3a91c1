"""Looks for a trial of the suite that a mutant fails."""

import signal
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

# lastbit neither diagnoses nor shrinks a known failure.
ALL_KNOWN = 'version = 1\n[[failure]]\ncase = "*"\nreason = "A mutant."\n'
LARGEST_BATCH = 32


@dataclass(frozen=True)
class Kill:
    trial: str
    how: str  # "results", "crash" or "time-out"


def _how(report: str) -> str:
    if f"signal {signal.SIGPROF.value} " in report or "timed out" in report:
        return "time-out"
    return "crash" if "crashed with signal" in report else "results"


class Hunter:
    def __init__(self, lastbit: Path, original: Path) -> None:
        self._lastbit = lastbit
        self._folder = original.parent
        (self._folder / "known.toml").write_text(ALL_KNOWN)
        self.trials = {
            suite: self._verify(original, f"--suite={suite}", "--list").split()
            for suite in ("quick", "full")
        }
        self.killers: Counter[str] = Counter()

    def _verify(self, library: Path, *words: str) -> str:
        command: list[str | Path] = [self._lastbit, "verify", "--kernel", library, *words]
        return subprocess.run(command, cwd=self._folder, capture_output=True, text=True).stdout

    def run(self, library: Path, suite: str, trials: list[str]) -> list[Kill]:
        report = self._folder / "report.xml"
        report.unlink(missing_ok=True)
        flags = [f"--suite={suite}", "--threads=1", "--known-failures=known.toml"]
        self._verify(library, *flags, f"--junit={report}", *(f"--only={one}" for one in trials))
        cases = {case.attrib["name"]: case for case in ElementTree.parse(report).iter("testcase")}
        failures = {one: cases[one].find("*[@type='known failure']") for one in trials}
        return [Kill(one, _how(f.text or "")) for one, f in failures.items() if f is not None]

    def in_order(self, suite: str, likely: list[str]) -> list[str]:
        """The `likely` come first, then earlier killers, and then the families take turns."""
        turns: Counter[str] = Counter()
        ranks = {}
        for trial in self.trials[suite]:
            family = trial.split("-")[0]
            turns[family] += 1
            ranks[trial] = (trial not in likely, -self.killers[trial], turns[family])
        return sorted(ranks, key=ranks.__getitem__)

    def hunt(self, library: Path, suite: str, trials: list[str], passed: list[str]) -> Kill | None:
        """Tries those of `trials` that are not in `passed`, and adds to that."""
        left = [trial for trial in trials if trial not in passed]
        size = 1
        while left:
            batch, left = left[:size], left[size:]
            if kills := self.run(library, suite, batch):
                self.killers[kills[0].trial] += 1
                return kills[0]
            passed += batch
            size = min(2 * size, LARGEST_BATCH)
        return None
