"""The verdict on one case."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from lastbit._arrays import Array, from_engine
from lastbit._case import Case
from lastbit._profile import Profile, ProfileLike, profile_of_text

Tier: TypeAlias = Literal["bound", "tight", "exact"]


@dataclass(frozen=True, kw_only=True)
class ErrorFigures:
    """Outputs against the fp64 reference. `rms` and `gain` are relative to each row's length."""

    rms: float
    gain: float
    """0.01 if the outputs are 1% too large as a whole."""
    median_ulps: float
    p99_ulps: float
    rows: int
    """That were measured: a sample, if the call is large."""

    def __str__(self) -> str:
        return (
            f"RMS {self.rms:.3%}, gain {self.gain:+.3%}, "
            f"{self.median_ulps:.2f} ulps (median), {self.p99_ulps:.3g} (99th percentile)"
        )


@dataclass(frozen=True, kw_only=True)
class RunFinding:
    """What is wrong with the kernel and when, or a convention that its profile lacks."""

    summary: str
    cases: tuple[str, ...]
    profile: Profile | None
    """One that allows it, if any can."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """True only if the case passed. It prints as the report, and shows its plots in Jupyter."""

    name: str
    verdict: Literal["pass", "fail", "skipped", "inconclusive"]
    tier: Tier
    profile: str
    judge: Literal["cpu", "cuda"] = field(default="cpu", repr=False)
    """The one that ran."""
    worst_ratio: float
    """The largest error over its allowance."""
    diagnosis: tuple[str, ...]
    """Fault names, likeliest first."""
    message: str
    findings: tuple[RunFinding, ...] = field(default=(), repr=False, compare=False)
    error: ErrorFigures | None = field(default=None, repr=False)
    """Of attention, unless no row has a finite output and a reference that is not zero."""
    predicted_error: ErrorFigures | None = field(default=None, repr=False)
    """Of a kernel that rounds only its queries, weights and output, as the contract says."""
    blind_share: float = field(repr=False)
    """Of the rows whose reference is not zero, the share in which zeros would pass."""
    differing: int = field(repr=False)
    compared: int = field(repr=False)
    dequantization: str | None = field(repr=False)
    row_ratios: Array = field(repr=False, compare=False)
    """The worst ratio of each row, as [tokens, heads]. A row above 1 fails."""
    report: str = field(repr=False)
    _html: object = field(repr=False, compare=False)  # It is drawn when it is made a string.

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        return self.report

    def _repr_html_(self) -> str:
        return str(self._html)


def result_of(fields: dict[str, Any]) -> Result:
    """Raises ValueError for a case that could not be judged."""
    if fields["verdict"] == "error":
        notes = fields["report"].partition("\n")[2]
        raise ValueError(f"{fields['message']}\n{notes}".rstrip())
    fields["_html"] = fields.pop("html")
    fields["report"] = fields["report"].rstrip()
    fields["dequantization"] = fields["dequantization"] or None
    fields["row_ratios"] = from_engine(fields["row_ratios"], writable=False)
    fields["findings"] = tuple(
        RunFinding(
            summary=summary,
            cases=cases,
            profile=profile_of_text("declared", toml) if toml else None,
        )
        for summary, cases, toml in fields["findings"]
    )
    for name in ("error", "predicted_error"):
        if name in fields:
            fields[name] = ErrorFigures(**fields[name])
    return Result(**fields)


class VerificationError(AssertionError):
    """What `assert_attention` raises for any verdict but a pass. Its text is the whole report."""

    __module__ = "lastbit"  # As a traceback names it.

    result: Result
    case: Case
    _profile: ProfileLike | None

    def __reduce__(self) -> tuple[Any, ...]:
        # A case can be gigabytes, so it does not follow an error into another process.
        return type(self), self.args, {"result": self.result}
