"""Hidden states go through a DeepSeek V3.2 decode step, one case file for each stage.

Each stage is judged on the inputs that it was really given, so a fault is blamed on its own stage
although everything after it is wrong too.
"""

import math

import pytest

import lastbit

torch = pytest.importorskip("torch")

import torch_ops  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

HIDDEN, RANK, HEADS, INDEX_HEADS, TOP_K, PAGE = 7168, 1536, 128, 64, 2048, 64
LENGTHS = [2200, 70]  # One request has more keys than top-k keeps.
SM_SCALE = 0.1352


def noise(*shape, fan_in=1):
    return (torch.randn(shape) / math.sqrt(fan_in)).bfloat16()


def linear(x, outputs):
    return (x.float() @ (torch.rand(x.shape[-1], outputs) - 0.5) * (12 / x.shape[-1]) ** 0.5).to(x)


@pytest.fixture(scope="module")
def model():
    """What the model's dense layers make of the hidden states, and where the tokens go."""
    torch.manual_seed(0)
    hidden = noise(sum(LENGTHS), HIDDEN)
    compressed = linear(hidden[torch.tensor(LENGTHS).cumsum(0) - 1], RANK)
    positions = torch.cat([torch.arange(length) for length in LENGTHS])
    angles = positions[:, None] * 10000 ** (-torch.arange(32) / 32)
    table = torch.randperm(70, dtype=torch.int32).view(2, 35)
    requests = torch.arange(2).repeat_interleave(torch.tensor(LENGTHS))
    index_q, index_scale = torch_ops.quantize_groups(linear(compressed, INDEX_HEADS * 128), 128)
    return {
        "kv": linear(hidden, 576),
        "index_k": linear(hidden, 128),
        "index_q": index_q.view(2, INDEX_HEADS, 128),
        "weights": linear(compressed, INDEX_HEADS) * index_scale / math.sqrt(128 * INDEX_HEADS),
        "q": linear(compressed, HEADS * 192).view(2, HEADS, 192),
        "gamma": 1 + noise(512) / 4,
        "w_uk": noise(HEADS, 128, 512, fan_in=512),
        "w_uv": noise(HEADS, 512, 128, fan_in=512),
        "place": {
            "cos": angles.cos().bfloat16(),
            "sin": angles.sin().bfloat16(),
            "slot_mapping": table[requests, positions // PAGE] * PAGE + positions % PAGE,
        },
        "block_table": table,
    }


def sparse_attention(q, kv_cache, topk_indices, sm_scale, kv_format):
    rows = kv_cache.flatten(0, 1)
    outs = []
    for query, slots in zip(q.float(), topk_indices.long(), strict=True):
        codes, scales, k_pe = (x.clone() for x in rows[slots[slots >= 0]].split([512, 16, 128], 1))
        scales = scales.view(torch.float32).repeat_interleave(128, 1)
        latent = (codes.view(torch_ops.FP8).float() * scales).bfloat16().float()
        keys = torch.cat([latent, k_pe.view(torch.bfloat16).float()], 1)
        outs.append((query @ keys.T * sm_scale).softmax(-1) @ latent)
    return torch.stack(outs).bfloat16()


def write_cache(kv, gamma, cos, sin, slot_mapping, kv_format, kv_cache):
    style = "interleaved-to-halves"
    return torch_ops.cache_write(
        kv, gamma, cos, sin, slot_mapping, 1e-6, style, kv_format, None, kv_cache
    )


# What each stage's kernel gets wrong, as a change to the inputs that it acts on.
FAULTS = {
    "cache": lambda given: {"sin": -given["sin"]},
    "index-cache": lambda given: {"rope_style": "interleaved"},
    "indexer": lambda given: {"weights": given["weights"] * 1.02},
    "top-k": lambda given: {"seq_lens": given["seq_lens"] - 1},
    "slots": lambda given: {"request_ids": given["request_ids"] * 0},
    "absorption": lambda given: {"weight": given["weight"].roll(1, 0)},
    "attention": lambda given: {"sm_scale": 192**-0.5},
    "projection": lambda given: {"x": given["x"].to(torch_ops.FP8).bfloat16()},
}


def decode_step(model, faulty, folder):
    """Returns the stages that lastbit does not pass."""
    blamed = []

    def stage(name, op, kernel, output, **inputs):
        result = kernel(**{**inputs, **(FAULTS[name](inputs) if name == faulty else {})})
        tensors = {key: x.contiguous() for key, x in inputs.items() if torch.is_tensor(x)}
        metadata = {key: str(x) for key, x in inputs.items() if key not in tensors}
        path = folder / f"{name}.safetensors"
        save_file({**tensors, output: result.contiguous()}, path, {"op": op, **metadata})
        if not lastbit.verify(path):
            blamed.append(name)
        path.unlink()
        return result

    table, lengths = model["block_table"], torch.tensor(LENGTHS, dtype=torch.int32)
    # fmt: off
    cache = stage(
        "cache", "cache_write", write_cache, "out_kv_cache", kv=model["kv"], gamma=model["gamma"],
        kv_format="fp8_ds_mla", kv_cache=torch.zeros(70, PAGE, 656).byte(), **model["place"])
    index_cache = stage(
        "index-cache", "cache_write", torch_ops.indexer_cache_write, "out_kv_cache",
        kv=model["index_k"], rope_style="halves", rope_position="first", kv_format="fp8_indexer",
        kv_cache=torch.zeros(70, PAGE, 132).byte(), **model["place"])
    logits = stage(
        "indexer", "indexer_logits", torch_ops.paged_indexer, "logits", q=model["index_q"],
        weights=model["weights"], kv_cache=index_cache, block_table=table, seq_lens=lengths,
        qo_indptr=torch.arange(3), max_context_len=35 * PAGE)
    positions = stage(
        "top-k", "indexer_topk", torch_ops.topk_by_length, "topk_indices", logits=logits,
        seq_lens=lengths, top_k=TOP_K)
    slots = stage(
        "slots", "slot_conversion", torch_ops.slots, "slots", topk_indices=positions,
        block_table=table, request_ids=torch.arange(2), page_size=PAGE)
    absorbed = stage(
        "absorption", "projection", torch_ops.projection, "out", x=model["q"][..., :128],
        weight=model["w_uk"])
    latent = stage(
        "attention", "mla_attention", sparse_attention, "out", kv_cache=cache, topk_indices=slots,
        q=torch.cat([absorbed, model["q"][..., 128:]], -1), sm_scale=SM_SCALE,
        kv_format="fp8_ds_mla")
    stage("projection", "projection", torch_ops.projection, "out", x=latent, weight=model["w_uv"])
    # fmt: on
    return blamed


@pytest.mark.parametrize("faulty", [None, *FAULTS])
def test_a_fault_is_blamed_on_its_stage(model, faulty, tmp_path):
    assert decode_step(model, faulty, tmp_path) == ([faulty] if faulty else [])
