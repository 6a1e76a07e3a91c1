"""Stands in for vllm-ascend's own operator mla_preprocess."""

import functools

import torch
from torch_npu import normalize, rotate_halves, store

_INPUTS = (
    "hiddenState wdqkv descale0 gamma1 beta1 wuq descale1 gamma2 cos sin wuk kv_cache "
    "kv_cache_rope slotmapping quant_scale0 quant_offset0 bias0 quant_scale1 quant_offset1 bias1 "
    "ctkv_scale q_nope_scale"
)
_OUTPUTS = "q_out0 kv_cache_out0 q_out1 kv_cache_out1 inner_out"


def _linear(x, weight, descale, bias, scale, offset):
    assert weight.dtype == offset.dtype == torch.int8 and scale.dtype == torch.bfloat16
    assert descale.dtype == torch.float32 and bias.dtype == torch.int32
    assert weight.shape == (1, x.shape[1] // 32, len(bias), 32)
    codes = (x.float() * (1 / scale.float()) + offset).half().clamp(-128, 127).round()
    sums = torch.einsum("tbc,boc->to", codes.double().unflatten(1, (-1, 32)), weight[0].double())
    return ((sums + bias).float() * descale).bfloat16().double()


def _preprocess(*arguments):
    hidden, wdqkv, descale0, gamma1, beta1, wuq, descale1, gamma2, cos, sin, wuk = arguments[:11]
    slots, scale0, offset0, bias0, scale1, offset1, bias1 = arguments[13:20]
    cache_mode, quant_mode, _, q_nope, ckv, q_pe, kpe, _ = arguments[22:]
    assert quant_mode == "per_tensor_quant_asymm" and slots.dtype == torch.int32
    assert cache_mode in ("krope_ctkv", "nzcache") and cos.shape == (len(hidden), 64)
    down = _linear(hidden, wdqkv, descale0, bias0, scale0, offset0)
    latent, rope, query = down.split([512, 64, 1536], 1)
    store(ckv, slots, normalize(latent, gamma2, 1e-6), cache_mode == "nzcache")
    store(kpe, slots, rotate_halves(rope, cos, sin), cache_mode == "nzcache")
    up = _linear(normalize(query, gamma1, 1e-6) + beta1, wuq, descale1, bias1, scale1, offset1)
    nope, rope = up.unflatten(1, (-1, 192)).split([128, 64], 2)
    q_nope.copy_(torch.einsum("tha,hab->thb", nope, wuk.double()))
    q_pe.copy_(rotate_halves(rope, cos[:, None], sin[:, None]))


@functools.cache
def enable_custom_op():
    arguments = [f"Tensor {name}" for name in _INPUTS.split()]
    arguments += ["str? cache_mode", "str? quant_mode", "bool? enable_inner_out"]
    arguments += [f"Tensor! {name}" for name in _OUTPUTS.split()]
    torch.library.define("_C_ascend::mla_preprocess", f"({', '.join(arguments)}) -> ()")
    torch.library.impl("_C_ascend::mla_preprocess", "cpu", _preprocess)
    return True
