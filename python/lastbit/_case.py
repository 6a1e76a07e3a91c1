"""One kernel call with its results."""

from __future__ import annotations

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from lastbit import _keywords, _pages
from lastbit._arrays import (
    Array,
    TensorLike,
    from_engine,
    is_torch,
    to_array,
    to_engine,
    to_lasting_array,
    to_torch,
)
from lastbit._extension import core

FilePath: TypeAlias = str | os.PathLike[str]


class Case:
    """Tensors and metadata, under the names of a case file.

    `op` defaults to "paged_attention" if `k_cache` and `v_cache` are given, to "attention" if `k`
    and `v` are, and else to "mla_attention". A field that is None is left out, and an unknown one
    is a TypeError. Tensors in host memory are not copied, so the case sees later writes to them.
    """

    _name: str
    _tensors: dict[str, TensorLike]  # As `to_keep` returns them.
    _metadata: dict[str, str]

    def __init__(self, *, op: str | None = None, name: str = "case", **fields: TensorLike) -> None:
        vars(self).update(vars(changed(None, {"op": op, "name": name, **fields})))

    @property
    def name(self) -> str:
        return self._name

    @property
    def op(self) -> str:
        return self._metadata.get("op", _keywords.DEFAULT_OP)

    @property
    def tensors(self) -> Mapping[str, Array]:
        """NumPy arrays, with ml_dtypes' types for bf16 and fp8. Those of a file are read-only."""
        return MappingProxyType({name: self[name] for name in self._tensors})

    @property
    def metadata(self) -> Mapping[str, str]:
        return MappingProxyType(self._metadata)

    def __getitem__(self, tensor: str) -> Array:
        return to_lasting_array(tensor, self._tensors[tensor])

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._tensors

    __iter__ = None  # Or Python would try the indices 0, 1, 2.

    def __repr__(self) -> str:
        tensors = (f"{name}={a.dtype}{list(a.shape)}" for name, a in arrays_of(self).items())
        metadata = (f"{key}={value!r}" for key, value in self._metadata.items())
        return f"<Case {self._name}: {', '.join([*tensors, *metadata])}>"

    def replace(self, **fields: TensorLike) -> Case:
        """A case with these fields changed or added, and without those that are None."""
        return changed(self, fields)

    def to_torch(self, device: object = "cpu") -> dict[str, Any]:
        """Copies of the tensors, for PyTorch."""
        return {name: to_torch(array.copy(), device) for name, array in arrays_of(self).items()}

    def save(self, path: FilePath) -> None:
        """Writes a case file, whole or not at all."""
        core.save(engine_case(self), os.fsencode(path))


CaseLike: TypeAlias = Case | FilePath


def assemble(name: str, tensors: Mapping[str, TensorLike], metadata: Mapping[str, str]) -> Case:
    case = Case.__new__(Case)
    case._name, case._tensors, case._metadata = name, dict(tensors), dict(metadata)
    return case


def arrays_of(case: Case) -> dict[str, Array]:
    """Views that must not outlast the user's call."""
    return {name: to_array(name, value) for name, value in case._tensors.items()}


def engine_case(case: Case) -> Any:
    tensors = {name: to_engine(array) for name, array in arrays_of(case).items()}
    return core.Case(case.name, dict(case.metadata), tensors)


def python_case(engine: Any, source: Case | None = None) -> Case:
    """`source` is the case that the engine's was derived from, and may share memory with."""
    name, metadata, parts = engine.parts()
    tensors = {key: from_engine(part, writable=False) for key, part in parts.items()}
    for key, kept in source._tensors.items() if source is not None else ():
        if key in tensors and is_torch(kept) and tensors[key].ctypes.data == kept.data_ptr():
            same = tensors[key].shape == tuple(kept.shape)
            tensors[key] = kept if same else tensors[key].copy()
    return assemble(name, tensors, metadata)


def load_case(path: FilePath) -> Case:
    """Maps a case file into memory. Raises ValueError if it cannot be read."""
    if os.path.isdir(path):
        raise ValueError(f"{os.fspath(path)} is a folder, but one case file is needed")
    try:
        return python_case(core.load(os.fsencode(path)))
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


class Call(NamedTuple):
    """A case whose tensors are still as the user gave them, on any device."""

    name: str
    tensors: dict[str, TensorLike]
    metadata: dict[str, str]

    def on_host(self, profile: Any) -> Case:
        """`profile` is the engine's, if one was chosen."""
        return assemble(self.name, *_pages.on_host(self.tensors, self.metadata, profile))


def changed(base: Case | None, fields: Mapping[str, object], profile: Any = None) -> Case:
    return call_of(base, fields).on_host(profile)


def call_of(base: Case | None, fields: Mapping[str, object]) -> Call:
    """`fields` may also hold `op` and `name`."""
    fields = _keywords.with_outputs_apart(fields)
    tensors: dict[str, TensorLike] = dict(base._tensors) if base else {}
    metadata = dict(base.metadata) if base else {}
    given = [key for key, value in fields.items() if value is not None]
    op = fields.pop("op", None) or (base.op if base else _keywords.op_of(given))
    metadata["op"] = _keywords.word("op", op)
    name = _keywords.word("name", fields.pop("name", None) or (base.name if base else "case"))
    _keywords.apply(fields, tensors, metadata)
    return Call(name, tensors, metadata)


def as_case(case: CaseLike | None, fields: Mapping[str, object], profile: Any) -> Case:
    call = as_call(case, fields)
    return call if isinstance(call, Case) else call.on_host(profile)


def as_call(case: CaseLike | None, fields: Mapping[str, object]) -> Case | Call:
    """What the functions' first argument and their keywords say together."""
    if case is None and not fields:
        raise TypeError("give a Case, the path of a case file, or a case's fields as keywords")
    if isinstance(case, str | os.PathLike):
        case = load_case(case)
    elif case is not None and not isinstance(case, Case):
        raise TypeError(
            f"the first argument must be a Case or a path, not a {type(case).__name__}: "
            "give tensors by name, as in out=..., q=..."
        )
    return case if case is not None and not fields else call_of(case, fields)
