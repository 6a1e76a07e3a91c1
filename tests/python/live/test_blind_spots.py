"""The plain kernels of benchmarks/mutation pass, and with a slip fail the family that is for it."""

import subprocess

import pytest
from command import ROOT
from harness import verify

SOURCES = ROOT / "benchmarks" / "mutation"
FLAGS = ["-O1", "-fPIC", f"-I{ROOT / 'kernels' / 'include'}", f"-I{SOURCES}"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    runtime = tmp_path_factory.mktemp("runtime") / "runtime.o"
    optimised = [*FLAGS, "-O3", "-fopenmp-simd"]
    subprocess.run(["cc", *optimised, "-c", SOURCES / "runtime.c", "-o", runtime], check=True)

    def library(folder, kernel, old="", new=""):
        source = (SOURCES / f"{kernel}.c").read_text()
        assert old in source
        (folder / "kernel.c").write_text(source.replace(old, new))
        words = ["cc", *FLAGS, "-shared", "kernel.c", runtime, "-o", "kernel.so", "-lm"]
        subprocess.run(words, cwd=folder, check=True)
        return "./kernel.so"

    return library


@pytest.mark.parametrize("kernel", ["mla", "gqa"])
def test_the_kernels_pass_a_share_of_quick(kernel, build, tmp_path):
    run = verify(tmp_path, build(tmp_path, kernel), "--shard", "1/23")
    assert run.status == 0, run.stdout


SLIPS = {
    "slot 0 is padding": ("mla", "slot >= 0", "slot > 0", "page-zero-first-topk"),
    "page 0 is padding": ("gqa", "float factor = 1;", "float factor = page > 0;", "page-zero-last"),
    "bits follow the pages": (
        "mla",
        "kFewestTiles);",
        "p->block_table[0] ? 99 : 2);",
        "page-invariant",
    ),
    "a split's length is rounded down": (
        "gqa",
        "(Max(end_tile - first_tile, 0) + splits - 1) / splits",
        "(b->end / splits + kTile - (b->end > 2048)) / kTile",
        "long-past-7-tiles",
    ),
    "a masked split has the maximum 0": (
        "gqa",
        "partial[0] = peaks[r];\n    if (totals[r] == 0) continue;",
        "partial[0] = totals[r] == 0 && begin < end_tile ? 0 : peaks[r];",
        "masked-split-150-causal",
    ),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_fails_its_family(slip, build, tmp_path):
    kernel, old, new, trial = SLIPS[slip]
    profile = "version = 1\n[contract]\nrepeatable = true\n"
    (tmp_path / "p.toml").write_text(profile)
    # A known failure is not diagnosed, which saves time.
    known = f'version = 1\n[[failure]]\ncase = "{trial}"\nreason = "Planted."\n'
    (tmp_path / "known.toml").write_text(known)
    words = ["--profile=p.toml", "--known-failures=known.toml", f"--only={trial}"]
    right = verify(tmp_path, build(tmp_path, kernel), *words)
    assert right.verdicts() == {trial: "pass"}
    wrong = verify(tmp_path, build(tmp_path, kernel, old, new), *words, "--only=witness-bf16")
    assert wrong.verdicts() == {"witness-bf16": "pass", trial: "fail"}
