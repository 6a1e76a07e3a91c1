"""Profiles that are made in a program."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from lastbit._extension import core


def _value(key: str, value: object) -> str:
    if isinstance(value, bool | str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, numbers.Real):
        return str(value) if isinstance(value, numbers.Integral) else repr(float(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(_value(key, entry) for entry in value)}]"
    raise TypeError(f"'{key}' must be a number, a bool, a string or a list, not {value!r:.60}")


def _table(path: str, entries: Mapping[str, object]) -> str:
    text, inner = f"\n[{path}]\n" if path else "", ""
    for key, value in entries.items():
        bare = key if key.isascii() and key.isidentifier() else json.dumps(key)
        if isinstance(value, Mapping):
            inner += _table(f"{path}.{bare}".lstrip("."), value)
        elif value is not None:
            text += f"{bare} = {_value(key, value)}\n"
    return text + inner


class Profile:
    """A built-in profile or a profile file, with some keys of its tables changed.

    Raises ValueError for an unknown key or a bad value.
    """

    def __init__(
        self,
        extends: str | os.PathLike[str] = "generic",
        *,
        name: str | None = None,
        contract: Mapping[str, object] | None = None,
        recipe: Mapping[str, object] | None = None,
        indexer: Mapping[str, object] | None = None,
        supports: Mapping[str, object] | None = None,
    ) -> None:
        base = os.fspath(extends)
        self._name = name or f"changed {os.path.basename(base)}"
        if base not in core.profile_names() and os.path.exists(base):
            base = os.path.abspath(base)  # So that it can be saved anywhere.
        tables = {"contract": contract, "recipe": recipe, "indexer": indexer, "supports": supports}
        self._toml = _table("", {"version": 1, "extends": base, **tables})
        engine_profile(self)

    @property
    def toml(self) -> str:
        """The text of its file."""
        return self._toml

    def save(self, path: str | os.PathLike[str]) -> None:
        core.write_text(os.fsencode(path), self._toml)

    def __repr__(self) -> str:
        return f"<Profile {self._name}>"


ProfileLike: TypeAlias = Profile | str | os.PathLike[str]


def profile_of_text(name: str, toml: str) -> Profile:
    profile = Profile.__new__(Profile)
    profile._name, profile._toml = name, toml
    return profile


def engine_profile(profile: ProfileLike | None) -> Any:
    if profile is None:
        return None
    if isinstance(profile, Profile):
        return core.Profile(profile.toml, profile._name)
    if not isinstance(profile, str | os.PathLike):
        raise TypeError(f"profile must be a name, a path or a lastbit.Profile, not {profile!r:.60}")
    return core.Profile(os.fsencode(profile))
