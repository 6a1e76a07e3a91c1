"""The fp64 reference, and the error that a contract allows around it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from lastbit._arrays import Array, TensorLike, from_engine
from lastbit._case import CaseLike, as_case, engine_case
from lastbit._extension import core
from lastbit._keywords import thread_count, word
from lastbit._profile import ProfileLike, engine_profile

Dequantization: TypeAlias = Literal["exact", "rounded", "rounded-scale"]


class Reference(NamedTuple):
    """NumPy arrays in fp64. `lse` is [tokens, heads], or None for an op that has none."""

    out: Array
    lse: Array | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Budget:
    """How far each element of an output may be from its reference. All arrays are fp64."""

    reference: Array = field(repr=False)
    allowance: Array = field(repr=False)
    terms: Mapping[str, Array] = field(repr=False)
    """The parts of the allowance, by name. Only attention has them."""
    lse: Budget | None = field(repr=False)
    """The same for the LSE."""
    dequantization: Dequantization | None

    def __str__(self) -> str:
        judged = self.allowance[self.allowance == self.allowance]
        rows = [(name, term.mean()) for name, term in self.terms.items() if term.size]
        rows.sort(key=lambda row: -row[1])
        rows.insert(0, ("mean allowance", judged.mean() if judged.size else 0))
        return "\n".join(f"{name:<20}{mean:.3g}" for name, mean in rows)


def _expect(
    case: CaseLike | None,
    fields: Mapping[str, object],
    profile: ProfileLike | None,
    tier: str | None,
    form: str | None,
    threads: int | None,
) -> Any:
    chosen = engine_profile(profile)
    source = engine_case(as_case(case, fields, chosen))
    form = None if form is None else word("dequantization", form)
    return core.expect(source, chosen, tier, form, thread_count(threads))


def _array(tensor: Any) -> Array:
    return from_engine(tensor, writable=True)


def reference(
    case: CaseLike | None = None,
    *,
    profile: ProfileLike | None = None,
    dequantization: Dequantization | None = None,
    threads: int | None = None,
    **fields: TensorLike,
) -> Reference:
    """The exact result of the stored operands. The call needs no outputs.

    `dequantization` defaults to the form that fits the call's outputs, if it has any, and else to
    the first that the contract allows.
    """
    out, lse, _ = _expect(case, fields, profile, None, dequantization, threads)
    return Reference(_array(out["reference"]), _array(lse["reference"]) if lse else None)


def _budget(fields: dict[str, Any], lse: Budget | None, form: Dequantization | None) -> Budget:
    return Budget(
        reference=_array(fields["reference"]),
        allowance=_array(fields["allowance"]),
        terms={name: _array(term) for name, term in fields["terms"].items()},
        lse=lse,
        dequantization=form,
    )


def budget(
    case: CaseLike | None = None,
    *,
    profile: ProfileLike | None = None,
    tier: Literal["bound", "tight"] = "tight",
    dequantization: Dequantization | None = None,
    threads: int | None = None,
    **fields: TensorLike,
) -> Budget:
    """The reference and each element's allowance, term by term. The call needs no outputs.

    `verify` also tests whole rows, so being within every allowance is not yet a pass.
    """
    out, lse, form = _expect(case, fields, profile, word("tier", tier), dequantization, threads)
    return _budget(out, _budget(lse, None, form) if lse else None, form)
