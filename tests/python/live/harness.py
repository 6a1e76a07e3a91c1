"""Running `lastbit verify --kernel`, and small cases to run it on."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from command import LASTBIT, save

KERNELS = Path(__file__).parent / "kernels"


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    cases: dict

    def verdicts(self):
        return {name: case["verdict"] for name, case in self.cases.items()}

    def message(self, name):
        return self.cases[name]["message"]


def verify(folder, kernel, *arguments, **variables):
    """Runs in `folder`, with `variables` added to the environment."""
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    done = subprocess.run(
        [LASTBIT, "verify", "--kernel", str(kernel), "--json", report, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"LASTBIT_PYTHON": sys.executable} | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    cases = json.loads(report.read_text())["cases"] if report.exists() else []
    return Run(done.returncode, done.stdout, done.stderr, {case["name"]: case for case in cases})


def write_case(path, heads=2, lengths=(20, 5), tensors=None, **metadata):
    """Inputs only: one bf16 query a request, shuffled pages of 8, a table padded with -1."""
    random = np.random.default_rng([heads, *lengths])
    pages = iter(random.permutation(8))
    table = np.full((len(lengths), 4), -1)
    for request, length in enumerate(lengths):
        for column in range(-(-length // 8)):
            table[request, column] = next(pages)
    inputs = {
        "q": random.normal(size=(len(lengths), heads, 576)).astype(ml_dtypes.bfloat16),
        "kv_cache": random.normal(size=(8, 8, 576)).astype(ml_dtypes.bfloat16),
        "block_table": table,
        "seq_lens": np.array(lengths),
    }
    path = path.with_suffix(".safetensors")
    return save(path, inputs | (tensors or {}), {"sm_scale": "0.07"} | metadata)


def write_huge_case(path, heads=2):
    """Its pages lie at the far end of a cache of 18 GB."""
    ids = {"page_ids": 1_999_999 - 3 * np.arange(8)}
    return write_case(path, heads, tensors=ids, page_count="2000000")


def write_sequence(folder, name, batches, mode="fresh", agreement="none", heads=2):
    place = {"sequence": name, "sequence_mode": mode, "sequence_agreement": agreement}
    return [
        write_case(folder / f"{name}-{i}", heads, lengths, sequence_index=str(i), **place)
        for i, lengths in enumerate(batches)
    ]
