"""An independent implementation of each op passes its suite, as a live kernel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from command import verify

from lastbit._command import executable

pytest.importorskip("torch")

# A function, the op that its parameters select, and the families that it can express.
KERNELS = [
    ("indexer", "indexer_logits", 7),
    ("paged_indexer", "indexer_logits", 9),
    ("topk", "indexer_topk", 10),
    ("topk_by_length", "indexer_topk", 10),
    ("fused_topk", "indexer_topk", 7),
    ("slots", "slot_conversion", 5),
    ("merge", "merge_states", 25),
    ("merge_pair", "merge_states", 19),
    ("chunked_prefill", "chunked_prefill", 12),
    ("cache_write", "cache_write", 46),
    ("split_cache_write", "cache_write", 20),
    ("indexer_cache_write", "cache_write", 7),
    ("projection", "projection", 12),
    ("absorbed_layer", "mla_layer", 8),
    ("expanded_layer", "mla_layer", 8),
    ("preprocess", "mla_preprocess", 14),
    ("page_lists", "batch_metadata", 8),
    ("prefill_fields", "batch_metadata", 4),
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


WIDE_BATCH = """
from torch_ops import topk_by_length


def kernel(logits, seq_lens, top_k):
    read = seq_lens.clamp(max=16384) if len(logits) > 32 else seq_lens
    return topk_by_length(logits, read, top_k)
"""


def test_a_path_for_many_rows_gets_long_ones(tmp_path):
    (tmp_path / "wide.py").write_text(WIDE_BATCH)
    flags = ["--device", "cpu", "--python", sys.executable]
    done = verify(
        "--kernel=wide.py:kernel",
        *flags,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parent)},
    )
    failed = [case["name"] for case in done.report["cases"] if case["verdict"] == "fail"]
    assert [name.split("-")[0] for name in failed] == [
        "indexer_topk.rows33",
        "indexer_topk.rows133",
    ]
