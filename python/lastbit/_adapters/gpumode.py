"""Calling a submission to GPU MODE's MLA task, and judging it against the cache that it reads."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from .._worker.path import KernelPath, Restated
from . import gpumode_probe as probe
from .amd import fp8_of, gpu_architecture
from .batches import offsets_of, rows_of, slots_of
from .gpumode_formats import Caches, Scaled, dequantize_mxfp4, exact_queries
from .library import advice_on_submission

_SM_SCALE = 1 / 24
_LENGTHS = (1024, 8192)
_CONFIG = {
    "num_heads": 16,
    "num_kv_heads": 1,
    "qk_head_dim": 576,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "v_head_dim": 512,
    "q_seq_len": 1,
    "sm_scale": _SM_SCALE,
}


@dataclasses.dataclass(frozen=True)
class _MxForm:
    """How MXFP4 tensors come. It depends on the versions of AITER and PyTorch."""

    typed: bool  # In PyTorch's own types, not as bytes.
    padded: bool  # The scales have a multiple of 256 rows and of 8 columns.

    def present(self, packed: torch.Tensor, scales: torch.Tensor) -> Scaled:
        if self.typed:
            return packed.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
        return packed, scales

    def pad(self, scales: torch.Tensor) -> torch.Tensor:
        rows, columns = scales.shape
        spare = (0, -columns % 8, 0, -rows % 256) if self.padded else (0, 0)
        return torch.nn.functional.pad(scales, spare, value=127)


_MX_FORMS = [
    _MxForm(typed, padded)
    for typed in ((True, False) if hasattr(torch, "float4_e2m1fn_x2") else (False,))
    for padded in (True, False)
]


class _Submission:
    def __init__(self, entry: Callable[..., Any], device: str) -> None:
        self._entry, self._device = entry, device
        self._fp8 = fp8_of(gpu_architecture(device))
        self._probed: dict[tuple[int, ...], tuple[probe.Reading, _MxForm]] = {}
        self._last_q: torch.Tensor | None = None
        self._last_inputs: list[torch.Tensor] = []

    def run(
        self,
        q: torch.Tensor,
        kv_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        sm_scale: float,
        q_scale: torch.Tensor | None,
        kv_scale: torch.Tensor | None,
        kv_format: str | None = None,
    ) -> Restated:
        if not math.isclose(sm_scale, _SM_SCALE, rel_tol=2**-23):
            raise NotImplementedError("the task's softmax scale is 1/24")
        if seq_lens.min() == 0:
            raise NotImplementedError("the task has no request without keys")
        if q is not self._last_q:  # An in-place sequence comes in the same tensors.
            self._last_q, self._last_inputs = q, []
        reading, form = self._probe(seq_lens)

        slots = slots_of(block_table, seq_lens, kv_cache.shape[1])
        used, rows = slots.unique(return_inverse=True)
        caches = self._caches(kv_cache, kv_scale, kv_format, used, reading)
        q = (q.float() * (1 if q_scale is None else q_scale)).bfloat16()
        judged = {"q": q}
        if reading.queries != "bf16":
            codes, scale = exact_queries(q, self._fp8, in_mxfp4=reading.queries == "mxfp4")
            judged, q = {"q": codes, "q_scale": scale}, (codes.float() * scale).bfloat16()

        inputs = _inputs(q.clone(), caches, rows, seq_lens, form)
        for kept, fresh in zip(self._last_inputs, inputs, strict=False):
            kept.resize_as_(fresh).copy_(fresh)
        self._last_inputs = self._last_inputs or inputs
        out = self._call(self._last_inputs, seq_lens, form)

        read = "fp8" if len(reading.formats) > 1 else (*reading.formats, "bf16")[0]
        judged |= _paged(caches, read, used, kv_cache)
        packing = "mxfp4" if read == "mxfp4" else ""
        return Restated(out=out, tensors=judged, kv_format=packing, note=_note(reading))

    def _caches(
        self,
        cache: torch.Tensor,
        scale: torch.Tensor | None,
        kv_format: str | None,
        used: torch.Tensor,
        reading: probe.Reading,
    ) -> Caches:
        """A cache that comes quantised, as that of a saved failure does, is passed on as it is."""
        stored = rows_of(cache.flatten(0, 1), used)
        given: dict[str, Any] = {}
        if kv_format == "mxfp4" and scale is not None:
            given["mxfp4"] = stored, scale.flatten(0, 1)[used]
            keys = dequantize_mxfp4(*given["mxfp4"])
        else:
            scale = torch.ones(1, device=self._device) if scale is None else scale
            keys = stored.float() * scale
            if stored.dtype == self._fp8:
                given["fp8"] = stored, scale
        # With fp8 queries no contract rounds the cache, so its products must need no rounding.
        if len(reading.formats) > 1 or (reading.formats == ("fp8",) and reading.queries != "bf16"):
            return Caches.agreeing(keys, self._fp8, in_mxfp4="mxfp4" in reading.formats)
        return dataclasses.replace(Caches.of(keys, self._fp8), **given)

    def _call(self, inputs: list[torch.Tensor], seq_lens: torch.Tensor, form: _MxForm) -> object:
        q, bf16, fp8, fp8_scale, packed, exponents, qo_indptr, kv_indptr = inputs
        kv_data = {"bf16": bf16, "fp8": (fp8, fp8_scale), "mxfp4": form.present(packed, exponents)}
        config = _CONFIG | {"batch_size": len(seq_lens), "kv_seq_len": _stated_length(seq_lens)}
        return self._entry((q, kv_data, qo_indptr, kv_indptr, config))

    def _probe(self, seq_lens: torch.Tensor) -> tuple[probe.Reading, _MxForm]:
        """Once for each shape, with the lengths of the call, in case the submission keeps them."""
        shape = (len(seq_lens), int(seq_lens.max()), int(seq_lens.sum()))
        if shape not in self._probed:
            self._probed[shape] = self._best_form(seq_lens)
        return self._probed[shape]

    def _best_form(self, seq_lens: torch.Tensor) -> tuple[probe.Reading, _MxForm]:
        """The first that the submission reads rightly; else the first that it takes at all."""
        taken, errors = [], []
        for form in _MX_FORMS:
            try:
                reading = self._read(seq_lens, form)
            except Exception as error:
                errors.append(error)
                continue
            if reading.faithful or {*reading.formats} & {"bf16", "fp8"}:
                return reading, form
            taken.append((reading, form))
        if not taken:
            raise errors[0]
        return max(taken, key=lambda entry: len(entry[0].formats))

    def _read(self, seq_lens: torch.Tensor, form: _MxForm) -> probe.Reading:
        q = probe.probe_queries(len(seq_lens), self._fp8, self._device)
        caches = probe.probe_caches(self._fp8, self._device)
        rows = probe.probe_rows(int(seq_lens.sum()), self._device)
        out = self._call(_inputs(q, caches, rows, seq_lens, form), seq_lens, form)
        if not isinstance(out, torch.Tensor) or out.shape != (*q.shape[:2], _CONFIG["v_head_dim"]):
            return probe.Reading()  # The call itself will say what is wrong.
        return probe.reading_of(out[seq_lens.argmax().item()])


def _stated_length(seq_lens: torch.Tensor) -> int:
    """Of a ragged batch, the mean if that is one of the task's lengths, and else the longest."""
    mean, rest = divmod(int(seq_lens.sum()), len(seq_lens))
    return mean if rest == 0 and mean in _LENGTHS else int(seq_lens.max())


def _inputs(
    q: torch.Tensor, caches: Caches, rows: torch.Tensor, seq_lens: torch.Tensor, form: _MxForm
) -> list[torch.Tensor]:
    """The task's tensors, in which each request's keys follow the last one's."""
    return [
        q,
        caches.bf16[rows].unsqueeze(1),
        rows_of(caches.fp8[0], rows).unsqueeze(1),
        caches.fp8[1].clone(),
        caches.mxfp4[0][rows].unsqueeze(1),
        form.pad(caches.mxfp4[1][rows]),
        offsets_of(torch.ones_like(seq_lens)),
        offsets_of(seq_lens),
    ]


def _paged(
    caches: Caches, name: str, used: torch.Tensor, like: torch.Tensor
) -> dict[str, torch.Tensor]:
    """One format as a case holds it, with the keys in the slots that they came from."""

    def placed(rows: torch.Tensor) -> torch.Tensor:
        raw = rows.view(torch.uint8)
        pages = raw.new_zeros(*like.shape[:2], raw.shape[1])
        pages.flatten(0, 1)[used] = raw
        return pages.view(rows.dtype)

    if name == "bf16":
        return {"kv_cache": placed(caches.bf16)}
    if name == "fp8":
        return {"kv_cache": placed(caches.fp8[0]), "kv_scale": caches.fp8[1]}
    return {"kv_cache": placed(caches.mxfp4[0]), "kv_scale": placed(caches.mxfp4[1])}


def _note(reading: probe.Reading) -> str:
    if not reading.formats:
        return "No cache showed in the submission's output, so it is judged against the bf16 one."
    rounds = "" if reading.queries == "bf16" else f" and rounds q to {reading.queries}"
    if len(reading.formats) == 1:
        return f"The submission reads the {reading.formats[0]} cache{rounds}."
    names = " and ".join(reading.formats)
    return f"The submission reads the {names} caches{rounds}, so they were given equal keys."


# Ampere, which has no fp8 instruction, and Blackwell.
_WIDE_SUMS = {(8, 0), (8, 6), (10, 0), (10, 3), (12, 0), (12, 1)}


def _has_narrow_sums(device: str) -> bool:
    """Whether the GPU may add fp8 products with 13 bits, as Ada and Hopper do."""
    if device == "cpu" or torch.version.hip:
        return False
    return torch.cuda.get_device_capability() not in _WIDE_SUMS


def paths(entry: Callable[..., Any], device: str) -> list[KernelPath]:
    profile = getattr(entry, "profile", "generic" if _has_narrow_sums(device) else "gpumode")
    return [
        KernelPath(
            run=_Submission(entry, device).run,
            advice=advice_on_submission(device),
            profile=str(profile),
            dtypes="bf16,e4m3fn,e4m3fnuz",
            kv_formats="bf16,e4m3fn,e4m3fnuz,mxfp4",
            heads="16",
            features="submission",
        )
    ]
