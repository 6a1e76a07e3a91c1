"""Checks and builds what a serving engine derives from lengths and a block table."""

import json
from dataclasses import dataclass
from typing import Any

from lastbit._extension import core


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong. A member is None where it does not apply."""

    field: str
    request: int | None
    index: int | None
    found: int | None
    expected: int | None
    message: str

    def __str__(self) -> str:
        return self.message


def check_metadata(**fields: object) -> list[Finding]:
    """What is wrong in the derived fields that are given with a batch; empty if nothing is.

    Values are integers, lists, or arrays and tensors on any device. Raises ValueError for an
    unknown name, a malformed batch, or a call that leaves nothing to check.
    """
    report, _ = _check(fields)
    if not report["findings"] and not report["checked"]:
        raise ValueError(
            "the batch is sound, but has no derived field to check; build_metadata builds them"
        )
    return [Finding(**finding) for finding in report["findings"]]


def build_metadata(**batch: object) -> dict[str, Any]:
    """Every field that the batch determines, as integers and lists.

    Raises ValueError if the batch contradicts itself.
    """
    report, built = _check(batch)
    if report["findings"]:
        raise ValueError("\n".join(finding["message"] for finding in report["findings"]))
    return dict(json.loads(built))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"a batch holds integers, lists and tensors, not {type(value).__name__}")
    return value.tolist()


def _check(fields: dict[str, object]) -> tuple[dict[str, Any], str]:
    report, built = core.check_batch(json.dumps(fields, default=_plain))
    return json.loads(report), built
