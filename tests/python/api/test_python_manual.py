"""The manual's examples run as written, and the package offers what it says."""

import re

import command

import lastbit

MANUAL = (command.ROOT / "docs" / "python.md").read_text(encoding="utf-8")


def test_the_examples_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(example, names)
    assert len(names["recorder"].paths) == 1


def test_every_public_name_exists_and_is_documented():
    for name in lastbit.__all__:
        assert getattr(lastbit, name) is not None
    assert {name for name in lastbit.__all__ if name not in MANUAL} <= {"__version__"}
