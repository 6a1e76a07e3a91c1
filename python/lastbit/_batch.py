"""Checks and builds what a serving engine derives from lengths and a block table."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lastbit._calls import run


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
    with tempfile.TemporaryDirectory() as folder:
        return _check(Path(folder), fields)


def build_metadata(**batch: object) -> dict[str, Any]:
    """Every field that the batch determines, as integers and lists.

    Raises ValueError if the batch contradicts itself.
    """
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "built.json")
        if findings := _check(Path(folder), batch, f"--output={built}"):
            raise ValueError("\n".join(map(str, findings)))
        return dict(json.loads(built.read_bytes()))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"a batch holds integers, lists and tensors, not {type(value).__name__}")
    return value.tolist()


def _check(folder: Path, fields: dict[str, object], *flags: str) -> list[Finding]:
    batch, report = folder / "batch.json", folder / "report.json"
    batch.write_text(json.dumps(fields, default=_plain))
    run("check-metadata", str(batch), f"--json={report}", *flags)
    result = json.loads(report.read_bytes())
    if result["verdict"] == "error":
        raise ValueError(result["message"])
    return [Finding(**finding) for finding in result["findings"]]
