"""Mutation testing of the suite. docs/mutation.md has the method.

Results are kept in --folder. A later run tries only the survivors, and only on new trials.
"""

import argparse
import json
import resource
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

import tomllib
from fuzz import Fuzzer
from hunt import Hunter
from mutants import HERE, KERNELS, Builder, Mutant, digest_of, mutants_of

HARMLESS = ("equivalent", "within the contract")
FIRST_TRIAL = "dense-bf16"  # Normal inputs and short rows, much as in a usual test.


@dataclass
class Record:
    digest: str = ""  # Of its library; empty if it does not compile.
    fuzzed: str = ""
    killer: str = ""
    how: str = ""
    passed: list[str] = field(default_factory=list)


class Records(dict[str, Record]):
    """By a mutant's id. Each change is appended to the file, so a run may be stopped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        for line in path.read_text().splitlines() if path.exists() else []:
            name, values = json.loads(line)
            self[name] = Record(**values)

    def save(self, name: str) -> None:
        with self._path.open("a") as file:
            print(json.dumps([name, asdict(self[name])]), file=file)


def read_classes() -> dict[str, str]:
    groups = tomllib.loads((HERE / "survivors.toml").read_text())["survivors"]
    return {name: group["class"] for group in groups for name in group["ids"].split()}


def distinct_mutants(kernel: str, builder: Builder, records: Records) -> list[Mutant]:
    """Those that compile, to other code than the original and than each other."""
    digests = {"", digest_of(builder.original(kernel))}
    found = []
    for mutant in mutants_of(kernel):
        if mutant.id not in records:
            built = builder.build(mutant)
            records[mutant.id] = Record(digest_of(builder.library(mutant)) if built else "")
            records.save(mutant.id)
        if records[mutant.id].digest not in digests:
            digests.add(records[mutant.id].digest)
            found.append(mutant)
    return found


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._builder = Builder(arguments.folder)
        self._records = Records(
            arguments.folder / f"{digest_of(*sorted(HERE.glob('*.[ch]')))}.jsonl"
        )
        self._classes = read_classes()
        self._counts: Counter[str] = Counter()
        self._by_line: dict[int, list[Mutant]] = {}

    def _is_faulty(self, mutant: Mutant) -> bool:
        if mutant.id in self._classes:
            return self._classes[mutant.id] not in HARMLESS
        return self._records[mutant.id].fuzzed == "beyond"

    def _hunt(self, mutant: Mutant, hunter: Hunter, suite: str, most: int | None = None) -> None:
        record = self._records[mutant.id]
        if record.killer:
            return
        library = self._builder.library(mutant)
        killers = [self._records[other.id].killer for other in self._by_line[mutant.line]]
        trials = list(dict.fromkeys([FIRST_TRIAL, *hunter.in_order(suite, killers)]))[:most]
        if kill := hunter.hunt(library, suite, trials, record.passed):
            record.killer, record.how, record.passed = kill.trial, kill.how, []
        self._records.save(mutant.id)

    def _check_original(self, original: Path, hunter: Hunter) -> None:
        suite = self._arguments.suite
        passed = self._records.setdefault(original.name, Record()).passed
        if kill := hunter.hunt(original, suite, hunter.trials[suite], passed):
            raise SystemExit(f"{original.name} itself fails {kill.trial}")
        self._records.save(original.name)

    def test(self, kernel: str) -> None:
        mutants = distinct_mutants(kernel, self._builder, self._records)
        original = self._builder.original(kernel)
        hunter = Hunter(self._arguments.lastbit, original)
        self._check_original(original, hunter)
        hunter.killers.update(self._records[mutant.id].killer for mutant in mutants)
        self._by_line = {}
        for mutant in mutants:
            self._by_line.setdefault(mutant.line, []).append(mutant)
        mutants = [mutant for mutant in mutants if mutant.half == self._arguments.half]
        if fresh := [mutant for mutant in mutants if not self._records[mutant.id].fuzzed]:
            fuzzer = Fuzzer(kernel, original)
            for mutant in fresh:
                self._records[mutant.id].fuzzed = fuzzer.outcome(self._builder.library(mutant))
                self._records.save(mutant.id)
        faulty = [mutant for mutant in mutants if self._is_faulty(mutant)]
        for suite in ("quick", "full") if self._arguments.suite == "full" else ("quick",):
            for mutant in faulty:
                self._hunt(mutant, hunter, suite)
        for mutant in mutants:
            if mutant not in faulty:
                self._hunt(mutant, hunter, "quick", self._arguments.harmless_trials)
            self._count(mutant, hunter)

    def _count(self, mutant: Mutant, hunter: Hunter) -> None:
        record = self._records[mutant.id]
        if not self._is_faulty(mutant):
            self._counts[self._classes.get(mutant.id, "unread")] += 1
            if record.killer:
                print(f"thought harmless, but fails {record.killer}: {mutant}")
            elif mutant.id not in self._classes:
                print(f"unread, and {record.fuzzed} when fuzzed: {mutant}")
            return
        self._counts["faulty"] += 1
        self._counts["first"] += record.killer == FIRST_TRIAL
        self._counts["quick"] += record.killer in hunter.trials["quick"]
        self._counts["full"] += record.killer in hunter.trials["full"]
        self._counts[record.how] += 1
        if record.killer not in hunter.trials["quick"]:
            print(f"survives quick{record.killer and ', but not '}{record.killer}: {mutant}")

    def report(self) -> None:
        counts = self._counts
        for name in (*HARMLESS, "unread"):
            print(f"{counts[name]:5} {name}")
        print(f"{counts['faulty']:5} change a result beyond the contract. Of those,")
        suites = {"first": f"{FIRST_TRIAL} alone", "quick": "quick", "full": "full"}
        if self._arguments.suite != "full":
            del suites["full"]
        for name, label in suites.items():
            print(f"{counts[name]:5} ({counts[name] / counts['faulty']:.2%}) fail {label}")
        print(f"{counts['crash']:5} by a crash, and {counts['time-out']} by a time-out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--half", choices=["development", "held-back"])
    job.add_argument("--show", nargs="+", metavar="ID", help="print these mutants")
    parser.add_argument("--lastbit", type=Path, default=Path("build/lastbit"))
    parser.add_argument("--folder", type=Path, default=Path("build-mutation"))
    parser.add_argument("--suite", choices=["quick", "full"], default="full")
    parser.add_argument(
        "--harmless-trials", type=int, default=15, help="how many a mutant gets that seems right"
    )
    arguments = parser.parse_args()
    if arguments.show:
        for kernel in KERNELS:
            for mutant in mutants_of(kernel):
                if mutant.id in arguments.show:
                    print(f"{mutant}\n    was: {mutant.old.strip()}")
        return
    arguments.lastbit, arguments.folder = arguments.lastbit.resolve(), arguments.folder.resolve()
    arguments.folder.mkdir(exist_ok=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    study = Study(arguments)
    for kernel in KERNELS:
        study.test(kernel)
    study.report()


if __name__ == "__main__":
    main()
