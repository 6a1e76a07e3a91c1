"""One finding for each bug of a live kernel, with a condition that new calls have confirmed."""

import json
import shlex

import command
import pytest
from harness import KERNELS, verify

pytest.importorskip("torch")


def findings_of(folder, name, *families):
    only = [word for family in families for word in ("--only", family)]
    kernel = f"{KERNELS / 'conditional.py'}:{name}"
    assert verify(folder, kernel, "--device", "cpu", "--dtypes", "bf16", *only).status == 1
    return json.loads((folder / "report.json").read_text())["findings"]


def test_a_threshold_is_bisected_and_the_smallest_case_shows_it(tmp_path):
    (finding,) = findings_of(tmp_path, "truncated", "witness", "weak", "long-8192", "pages-16")
    assert finding["summary"].startswith("Keys 777 and above have no weight")
    assert finding["summary"].endswith("only when the request's length is above 777.")
    assert len(finding["cases"]) > 1
    assert finding["path"] in shlex.split(finding["rerun"])
    (again,) = command.verify(tmp_path / finding["path"]).report["findings"]
    assert "no weight" in again["summary"]


def test_overrun_heads_fail_only_below_16(tmp_path):
    (finding,) = findings_of(tmp_path, "head_overrun", "heads")
    assert "overwritten by the padding heads of an earlier token" in finding["summary"]
    assert "only when the number of heads is below 16" in finding["summary"]


@pytest.mark.parametrize("families", [("witness", "length"), ("length",)])
def test_a_base_that_only_one_path_has_is_a_fault_of_that_path(tmp_path, families):
    """Whether the first failing call has requests of both kinds, or only short ones."""
    findings = findings_of(tmp_path, "short_base2", *families)
    assert "base 2" in findings[0]["summary"] and "below 193" in findings[0]["summary"]
    assert "paths disagree" in findings[1]["summary"]
    assert not any("profile" in finding for finding in findings)


def test_two_bugs_are_two_findings(tmp_path):
    hot, crash = findings_of(tmp_path, "two_bugs", "heads", "pages")
    assert hot["summary"] == (
        "The softmax scale is 1.250 times the one given; "
        "it fails in this way only when the number of heads is above 41."
    )
    assert crash["summary"].startswith("The kernel raised IndexError: slot")
    assert "only when the page size is" in crash["summary"]
    assert not set(hot["cases"]) & set(crash["cases"])


def test_two_exceptions_are_two_findings_each_with_its_own_case(tmp_path):
    findings = findings_of(tmp_path, "two_exceptions", "heads-1", "heads-2", "weak")
    assert len(findings) == 2
    for finding in findings:
        kernel = f"{KERNELS / 'conditional.py'}:two_exceptions"
        (again,) = verify(tmp_path, kernel, "--device", "cpu", finding["path"]).cases.values()
        assert again["message"].split(":")[0].split()[-1] in finding["summary"]


def test_shrinking_does_not_slip_into_another_bug(tmp_path):
    (finding,) = findings_of(tmp_path, "hot_or_empty", "heads-128")
    tensors, _ = command.load(tmp_path / finding["path"])
    assert tensors["q"].shape[:2] == (1, 64)


def test_another_op_is_explained_and_shrunk(tmp_path):
    (finding,) = findings_of(tmp_path, "merge_of_few_parts", "merge_states")
    assert "only when the number of parts is above 11" in finding["summary"]
    tensors, _ = command.load(tmp_path / finding["path"])
    assert tensors["part_out"].shape[:3] == (12, 1, 1)
