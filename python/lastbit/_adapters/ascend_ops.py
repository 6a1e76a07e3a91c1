"""Ascend's operators for the ops around attention, as vllm-ascend calls them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._worker.function import UsageError
from .library import Library
from .npu import ROPE_WIDTH, OnNpu, in_nz

_MOST_PARTS = 16
_FRACTAL_NZ = 29  # A format of npu_format_cast.
_PREPROCESS_WIDTHS = (7168, 1536)  # Of the hidden state and of the compressed query.


def _as_type(values: torch.Tensor, dtype: torch.dtype, what: str) -> torch.Tensor:
    if not values.to(dtype).to(values.dtype).equal(values):
        raise NotImplementedError(f"it takes {what} as {dtype}, which cannot hold these")
    return values.to(dtype)


def _table(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of cos or sin, with an entry for each result."""
    return _as_type(values, dtype, "cos and sin").repeat(1, ROPE_WIDTH // values.shape[1])


def _store(cache: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    cache.view(-1, rows.shape[-1])[slots[slots >= 0].long()] = rows.cpu().flatten(1)[slots >= 0]


def _evens_first(rows: torch.Tensor, each: int, count: int) -> torch.Tensor:
    """Of the first `count` runs of `each` rows, puts the even rope rows before the odd ones."""
    order = torch.arange(len(rows))
    rope = order[: each * count].view(count, each)[:, -ROPE_WIDTH:]
    rope.copy_(torch.cat([rope[:, 0::2], rope[:, 1::2]], 1))
    return rows[order]


class _Operators(OnNpu):
    def _write(
        self,
        kv: torch.Tensor,
        norm_and_tables: tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None],
        slot_mapping: torch.Tensor,
        caches: tuple[torch.Tensor, torch.Tensor],
        **options: object,
    ) -> tuple[list[torch.Tensor], Any]:
        """The NPU's copies of the caches, rope first, and what the operator returns."""
        gamma, cos, sin = norm_and_tables
        if gamma is None or cos is None or sin is None or caches[0].dtype != kv.dtype:
            raise NotImplementedError("it always normalises and rotates, into a 16-bit cache")
        paged = [
            self._put(cache.clone()).view(len(cache), -1, 1, width)
            for cache, width in zip(caches, (ROPE_WIDTH, len(gamma)), strict=True)
        ]
        return paged, self._torch_npu.npu_kv_rmsnorm_rope_cache(
            self._put(kv[:, None, None]),
            self._put(gamma),
            *(self._put(_table(values, kv.dtype)[:, None, None]) for values in (cos, sin)),
            self._put(slot_mapping.long()),
            *paged,
            **options,
        )

    def cache_write(
        self,
        kv: torch.Tensor,
        gamma: torch.Tensor | None,
        cos: torch.Tensor | None,
        sin: torch.Tensor | None,
        slot_mapping: torch.Tensor,
        epsilon: float,
        kv_layout: str,
        out_ckv_cache: torch.Tensor,
        out_kpe_cache: torch.Tensor,
    ) -> None:
        caches = (out_kpe_cache, out_ckv_cache)
        mode = "PA_NZ" if kv_layout == "nz" else "PA"
        paged, _ = self._write(
            kv, (gamma, cos, sin), slot_mapping, caches, epsilon=epsilon, cache_mode=mode
        )
        for cache, written in zip(caches, paged, strict=True):
            cache.copy_(written.view(cache.shape))

    def cache_rows(
        self,
        kv: torch.Tensor,
        gamma: torch.Tensor | None,
        cos: torch.Tensor | None,
        sin: torch.Tensor | None,
        slot_mapping: torch.Tensor,
        epsilon: float,
        out_ckv_cache: torch.Tensor,
        out_kpe_cache: torch.Tensor,
    ) -> None:
        """The rows that the operator returns for prefill are stored in place of its own."""
        caches = (out_kpe_cache, out_ckv_cache)
        options = {"epsilon": epsilon, "cache_mode": "PA", "is_output_kv": True}
        _, returned = self._write(kv, (gamma, cos, sin), slot_mapping, caches, **options)
        for cache, rows in zip(caches, returned[2:], strict=True):
            _store(cache, slot_mapping, rows)

    def rope(
        self,
        kv: torch.Tensor,
        gamma: torch.Tensor | None,
        cos: torch.Tensor | None,
        sin: torch.Tensor | None,
        slot_mapping: torch.Tensor,
        epsilon: float,
        out_ckv_cache: torch.Tensor,
        out_kpe_cache: torch.Tensor,
    ) -> None:
        """The queries' operator rotates the keys. The CPU normalises and stores."""
        if cos is None or sin is None or out_kpe_cache.dtype != kv.dtype:
            raise NotImplementedError("it rotates 16-bit rows")
        rotated = self._torch_npu.npu_interleave_rope(
            self._put(kv[:, None, None, -ROPE_WIDTH:]),
            *(self._put(_table(values, kv.dtype)[:, None, None]) for values in (cos, sin)),
        )
        latent = kv[:, :-ROPE_WIDTH].float()
        if gamma is not None:
            latent = latent * (latent.square().mean(1, keepdim=True) + epsilon).rsqrt() * gamma
        _store(out_kpe_cache, slot_mapping, rotated)
        _store(out_ckv_cache, slot_mapping, latent.to(kv.dtype))

    def merge(self, part_out: torch.Tensor, part_lse: torch.Tensor) -> torch.Tensor:
        """All parts at once, in fp32."""
        if len(part_out) > _MOST_PARTS or part_lse.shape != part_out.shape[:-1]:
            raise NotImplementedError(f"it takes up to {_MOST_PARTS} parts, with LSEs by token")
        out, _ = self._torch_npu.npu_attention_update(
            tuple(self._put(lse.flatten()) for lse in part_lse),
            tuple(self._put(part.flatten(0, -2).float()) for part in part_out),
            0,
        )
        merged: torch.Tensor = out.cpu().view(part_out.shape[1:]).to(part_out.dtype)
        return merged

    def projection(self, x: torch.Tensor, weight: torch.Tensor) -> object:
        if any(width % 16 != 0 for width in weight.shape[1:]):
            raise NotImplementedError("it takes widths in multiples of 16")
        return self._torch_npu.npu_transpose_batchmatmul(
            self._put(x.transpose(0, 1)), self._put(weight), perm_y=(1, 0, 2)
        ).cpu()

    def preprocess(
        self,
        hidden: torch.Tensor,
        down_weight: torch.Tensor,
        down_scale: torch.Tensor,
        down_bias: torch.Tensor | None,
        down_input_scale: torch.Tensor,
        down_input_offset: torch.Tensor | None,
        q_gamma: torch.Tensor,
        q_beta: torch.Tensor | None,
        up_weight: torch.Tensor,
        up_scale: torch.Tensor,
        up_bias: torch.Tensor | None,
        up_input_scale: torch.Tensor,
        up_input_offset: torch.Tensor | None,
        w_uk: torch.Tensor,
        gamma: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_layout: str,
        out_q_nope: torch.Tensor,
        out_q_pe: torch.Tensor,
        out_ckv_cache: torch.Tensor,
        out_kpe_cache: torch.Tensor,
    ) -> None:
        """The weights are permuted and laid out as vllm-ascend does when it loads them."""
        dtype = hidden.dtype
        if dtype != torch.bfloat16 or (hidden.shape[1], len(q_gamma)) != _PREPROCESS_WIDTHS:
            raise NotImplementedError("it takes DeepSeek V3's widths, in bf16")
        if down_weight.ndim != 2 or up_weight.ndim != 2:
            raise NotImplementedError("it takes weights in plain row order")

        def linear(
            each: int,
            count: int,
            weight: torch.Tensor,
            scale: torch.Tensor,
            bias: torch.Tensor | None,
            input_scale: torch.Tensor,
            offset: torch.Tensor | None,
        ) -> list[torch.Tensor]:
            bias = torch.zeros(len(weight)) if bias is None else bias
            offset = torch.zeros(1) if offset is None else offset
            nz = self._put(in_nz(_evens_first(weight, each, count), 32)[None])
            return [
                self._torch_npu.npu_format_cast(nz, _FRACTAL_NZ),
                self._put(_evens_first(scale.float(), each, count)),
                self._put(_evens_first(bias.int(), each, count)),
                self._put(_as_type(input_scale, dtype, "the inputs' scales")),
                self._put(_as_type(offset, torch.int8, "the inputs' offsets")),
            ]

        down = linear(
            *(len(gamma) + ROPE_WIDTH, 1),
            *(down_weight, down_scale, down_bias, down_input_scale, down_input_offset),
        )
        up = linear(
            *(w_uk.shape[1] + ROPE_WIDTH, len(w_uk)),
            *(up_weight, up_scale, up_bias, up_input_scale, up_input_offset),
        )
        outputs = (out_q_nope, out_ckv_cache, out_q_pe, out_kpe_cache)
        q_nope, ckv, q_pe, kpe = map(self._put, outputs)
        ckv, kpe = ckv.view(len(ckv), -1, 1, len(gamma)), kpe.view(len(kpe), -1, 1, ROPE_WIDTH)
        one = self._put(torch.ones(1, dtype=dtype))
        operator = torch.ops._C_ascend.mla_preprocess.default
        later = {"enable_inner_out": False, "inner_out": one[:0]}
        names = {argument.name for argument in operator._schema.arguments}
        operator(
            *(self._put(hidden), *down[:2], self._put(q_gamma)),
            self._put(torch.zeros_like(q_gamma) if q_beta is None else q_beta),
            *(*up[:2], self._put(gamma)),
            *(self._put(_table(values, dtype)) for values in (cos, sin)),
            *(self._put(w_uk), ckv, kpe, self._put(slot_mapping)),
            bias0=down[2],
            quant_scale0=down[3],
            quant_offset0=down[4],
            bias1=up[2],
            quant_scale1=up[3],
            quant_offset1=up[4],
            ctkv_scale=one,
            q_nope_scale=one,
            cache_mode="nzcache" if kv_layout == "nz" else "krope_ctkv",
            quant_mode="per_tensor_quant_asymm",
            q_out0=q_nope,
            kv_cache_out0=ckv,
            q_out1=q_pe,
            kv_cache_out1=kpe,
            **{name: value for name, value in later.items() if name in names},
        )
        for output, written in zip(outputs, (q_nope, ckv, q_pe, kpe), strict=True):
            output.copy_(written.view(output.shape))


# What torch_npu must have.
_NEEDED = {
    "ascend-cache-rows": "npu_kv_rmsnorm_rope_cache",
    "ascend-cache-write": "npu_kv_rmsnorm_rope_cache",
    "ascend-merge": "npu_attention_update",
    "ascend-preprocess": "npu_format_cast",
    "ascend-projection": "npu_transpose_batchmatmul",
    "ascend-rope": "npu_interleave_rope",
}
NAMES = frozenset(_NEEDED)


def function_of(name: str, library: Library) -> Callable[..., object]:
    library.require(_NEEDED[name])
    if name == "ascend-preprocess":
        utils = Library("vllm-ascend", "vllm_ascend.utils", "enable_custom_op").module
        if not utils.enable_custom_op():
            raise UsageError("vllm-ascend was built without its own operators")
    method = name.removeprefix("ascend-").replace("-", "_")
    function: Callable[..., object] = getattr(_Operators(library.module), method)
    return function
