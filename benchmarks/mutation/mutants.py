"""Has universalmutator change one line of a kernel at a time, and compiles the results."""

import contextlib
import hashlib
import io
import subprocess
from dataclasses import dataclass
from pathlib import Path

from universalmutator import mutator

HERE = Path(__file__).resolve().parent
KERNELS = ("mla", "gqa")
START = "/* Mutants start here. */\n"
RULES = ["universal.rules", "c_like.rules", "c.rules"]
CC = ["gcc", "-pipe", "-fPIC", f"-I{HERE}", f"-I{HERE.parents[1] / 'kernels' / 'include'}"]
# What any build would refuse is no mutant.
STRICT = ["-Werror", "-Wreturn-type", "-Wuninitialized", "-Wno-aggressive-loop-optimizations"]


@dataclass(frozen=True)
class Mutant:
    kernel: str
    line: int
    old: str
    twins: int  # Earlier lines with the same text.
    new: str

    @property
    def id(self) -> str:
        text = f"{self.kernel} {self.twins} {self.old} {self.new}"
        return hashlib.sha256(text.encode()).hexdigest()[:10]

    @property
    def half(self) -> str:
        return "held-back" if int(self.id, 16) % 2 else "development"

    def __str__(self) -> str:
        return f"{self.id} {self.kernel}.c:{self.line} {' '.join(self.new.split())}"


def source_of(kernel: str) -> list[str]:
    return (HERE / f"{kernel}.c").read_text().splitlines(keepends=True)


def mutants_of(kernel: str) -> list[Mutant]:
    source = source_of(kernel)
    with contextlib.redirect_stdout(io.StringIO()):
        changes = mutator.mutants_regexp(source, RULES, ignorePatterns=[])
    first = source.index(START)
    found = [
        Mutant(kernel, line, source[line - 1], source[: line - 1].count(source[line - 1]), new)
        for line, new, *_ in changes
        if line > first
    ]
    return sorted(found, key=lambda mutant: mutant.id)


class Builder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._runtime = folder / "runtime.o"
        fast = ["-O3", "-march=native", "-fno-trapping-math", "-fopenmp-simd", "-DCPU_SECONDS=1"]
        subprocess.run([*CC, *fast, "-c", HERE / "runtime.c", "-o", self._runtime], check=True)

    def original(self, kernel: str) -> Path:
        library = self._folder / f"{kernel}.so"
        if not self._compile(source_of(kernel), library):
            raise RuntimeError(f"{kernel}.c does not compile")
        return library

    def library(self, mutant: Mutant) -> Path:
        return self._folder / f"{mutant.id}.so"

    def build(self, mutant: Mutant) -> bool:
        source = source_of(mutant.kernel)
        source[mutant.line - 1] = mutant.new
        return self._compile(source, self.library(mutant))

    def _compile(self, source: list[str], library: Path) -> bool:
        flags = [*STRICT, "-Wfatal-errors", "-O1", "-s", "-shared", "-o", str(library)]
        words = [*CC, *flags, "-xc", "-", "-xnone", str(self._runtime), "-lm"]
        done = subprocess.run(words, input="".join(source).encode(), capture_output=True)
        return done.returncode == 0


def digest_of(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
