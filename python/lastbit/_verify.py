"""Judges a call's outputs."""

import os
from typing import Any

from lastbit import _gpu
from lastbit._arrays import TensorLike
from lastbit._case import Call, Case, CaseLike, as_call, call_of, engine_case
from lastbit._extension import core
from lastbit._gpu import Judge
from lastbit._keywords import ATTENTION_OPS, thread_count, word
from lastbit._profile import ProfileLike, engine_profile
from lastbit._result import Result, Tier, VerificationError, result_of


def judged(
    call: Case | Call, profile: Any, tier: Tier, threads: int | None, judge: Judge | None
) -> tuple[Result, Case | None]:
    """Also returns the case in host memory, unless it passed where it lay."""
    settings = profile, word("tier", tier), thread_count(threads)
    tensors = call.tensors if isinstance(call, Call) else {}
    stream = _gpu.stream_for(_gpu.checked(judge), tensors, call.metadata, tier)
    if stream is not None and _gpu.can_stay(tensors, call.metadata):
        source, there = _gpu.case_in_place(call.name, tensors, call.metadata, stream)
        if fields := core.pass_in_place(source, there, *settings, stream):
            return result_of(fields), None
    # Saying why a case does not pass takes a copy on the host.
    case = call.on_host(profile) if isinstance(call, Call) else call
    return result_of(core.verify(engine_case(case), *settings, stream)), case


def verify(
    case: CaseLike | TensorLike | None = None,
    *,
    profile: ProfileLike | None = None,
    tier: Tier = "tight",
    threads: int | None = None,
    judge: Judge | None = None,
    **fields: TensorLike,
) -> Result:
    """Judges the outputs of any op, and diagnoses a failure.

    The call is a Case, a case file, or `fields`; with both, the fields replace the case's. As in
    `assert_attention`, the first argument may instead be `out`. Raises ValueError if the call
    cannot be judged.

    Unless `judge` says otherwise, attention is judged where its cache is: on a GPU or the CPU.
    """
    if (hasattr(case, "shape") or isinstance(case, tuple)) and "out" not in fields:
        case, fields = None, {"out": case, **fields}
    chosen = engine_profile(profile)
    source = as_call(case, fields)
    try:
        return judged(source, chosen, tier, threads, judge)[0]
    except ValueError as error:
        if not isinstance(case, str | os.PathLike):
            raise
        raise ValueError(f"{os.fspath(case)}: {error}") from None


def assert_attention(
    out: TensorLike,
    *,
    q: TensorLike = None,
    kv_cache: TensorLike = None,
    block_table: TensorLike = None,
    seq_lens: TensorLike = None,
    sm_scale: float | TensorLike = None,
    causal: bool | None = None,
    lse: TensorLike = None,
    profile: ProfileLike | None = None,
    tier: Tier = "tight",
    threads: int | None = None,
    judge: Judge | None = None,
    **fields: TensorLike,
) -> Result:
    """Raises AssertionError with the whole report unless an attention kernel's output passes.

    `out` is the output, or (out, lse), in the type that the kernel wrote. The other keywords are
    any tensors and metadata of the ops `mla_attention`, `paged_attention` and `attention`. An
    inconclusive case does not pass. Bad input is a ValueError or a TypeError.
    """
    __tracebackhide__ = True
    if out is None:
        raise TypeError("out is None: pass the kernel's output, or the buffer that it filled")
    named = {"q": q, "kv_cache": kv_cache, "block_table": block_table, "seq_lens": seq_lens}
    named |= {"sm_scale": sm_scale, "causal": causal, "out": out, "lse": lse}
    if fields.get("op") not in (None, *ATTENTION_OPS):
        raise ValueError(f"the op {fields['op']!r} is not attention: use lastbit.verify")
    chosen = engine_profile(profile)
    call = call_of(None, {"name": "attention", **named, **fields})
    result, case = judged(call, chosen, tier, threads, judge)
    if result or case is None:
        return result
    error = VerificationError(result.report)
    error.result, error.case, error._profile = result, case, profile
    raise error
