"""Files that an earlier release wrote still open whole. They must never be written again.

The captures in tests/data do the same for case files.
"""

import json

from command import EXAMPLES, ROOT, run, verify

STORED = ROOT / "tests" / "data" / "format-1"
FA3 = next(EXAMPLES.glob("flashinfer-fa3-*"))


def test_a_report_still_shows_that_no_bit_has_changed(tmp_path):
    done = run("diff", STORED / "report.json", EXAMPLES, "--json", tmp_path / "diff.json")
    changes = json.loads((tmp_path / "diff.json").read_text())["changes"]
    assert (done.returncode, [entry["change"] for entry in changes]) == (0, ["bit-identical"] * 3)


def test_an_identified_profile_is_still_exact():
    done = verify(FA3, "--tier", "exact", "--profile", STORED / "identified.toml")
    assert (done.returncode, done.case["differing"]) == (0, 0)


def test_known_failures_still_apply():
    kernel = ["--kernel", "emulator:last-page-len-wrong", "--only", "pages-16-decoys"]
    done = verify(*kernel, "--known-failures", STORED / "known-failures.toml")
    assert done.case["known_failure"].startswith("The tail of the last page is read.")
