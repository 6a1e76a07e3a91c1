"""An independent implementation of each op passes its suite, as a live kernel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lastbit._command import executable

pytest.importorskip("torch")

# A function, the op that its parameters select, and the families that it can express.
KERNELS = [
    ("indexer", "indexer_logits", 4),
    ("paged_indexer", "indexer_logits", 5),
    ("topk", "indexer_topk", 5),
    ("topk_by_length", "indexer_topk", 5),
    ("fused_topk", "indexer_topk", 4),
    ("slots", "slot_conversion", 2),
    ("merge", "merge_states", 20),
    ("merge_pair", "merge_states", 14),
    ("chunked_prefill", "chunked_prefill", 8),
    ("cache_write", "cache_write", 22),
    ("split_cache_write", "cache_write", 8),
    ("indexer_cache_write", "cache_write", 4),
    ("projection", "projection", 6),
    ("absorbed_layer", "mla_layer", 4),
    ("expanded_layer", "mla_layer", 4),
    ("preprocess", "mla_preprocess", 10),
    ("page_lists", "batch_metadata", 2),
    ("prefill_fields", "batch_metadata", 1),
]


@pytest.mark.parametrize(("function", "op", "families"), KERNELS)
def test_passes_its_suite(function, op, families, tmp_path):
    kernel = f"{Path(__file__).with_name('torch_ops.py')}:{function}"
    flags = ["--device", "cpu", "--python", sys.executable, "--json", tmp_path / "report.json"]
    process = subprocess.run(
        [executable(), "verify", "--kernel", kernel, *flags],
        cwd=tmp_path,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert all(case["name"].startswith(op) for case in cases)
    verdicts = {case["name"]: case["verdict"] for case in cases if case["verdict"] != "skipped"}
    assert verdicts.pop(f"{op}.remembered", "declined") != "inconclusive", process.stdout
    assert list(verdicts.values()) == ["pass"] * families, process.stdout
