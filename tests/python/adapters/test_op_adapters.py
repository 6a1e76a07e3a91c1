"""What the adapters of vLLM's and SGLang's other ops rearrange, against stand-ins that check it."""

import sys
import types

import pytest

torch = pytest.importorskip("torch")

from in_process import assert_passes, call, integers, noise  # noqa: E402


@pytest.fixture
def stand_in(monkeypatch):
    def add(name, **contents):
        for module in (name.partition(".")[0], name):
            monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
            vars(sys.modules[module]).update(contents, __version__="0")

    torch.manual_seed(0)
    add("vllm.v1.worker.workspace", init_workspace_manager=lambda _: None)
    return add


def test_vllms_merge_gets_lses_with_the_heads_first(stand_in):
    def merge(out, prefix, prefix_lse, suffix, suffix_lse, lse):
        assert prefix_lse.shape == (2, 5) and prefix_lse.is_contiguous()
        lse.copy_(torch.logaddexp(prefix_lse, suffix_lse))
        share = (prefix_lse - lse).exp().T[..., None]
        out.copy_(prefix * share + suffix * (1 - share))

    stand_in("vllm.v1.attention.ops.merge_attn_states", merge_attn_states=merge)
    states = {name: noise(5, 2, 16) for name in ("prefix_out", "suffix_out", "out")}
    states |= {name: torch.randn(5, 2) for name in ("prefix_lse", "suffix_lse", "lse")}
    _, profile = call("vllm-merge", states, lse_layout="tokens-heads")
    assert_passes(profile, op="merge_states", **states)


def select(logits, lengths, k, starts=None):
    lists = torch.full((len(logits), k), -1, dtype=torch.int32)
    for row, length in enumerate(lengths.flatten().tolist()):
        span = logits[row, 0 if starts is None else starts[row] :][:length]
        lists[row, : min(k, length)] = span.topk(min(k, length)).indices
    return lists


@pytest.mark.parametrize("name", ["vllm-topk", "sglang-topk"])
@pytest.mark.parametrize(
    "spans",
    [
        {"seq_lens": integers(700, 1)},
        {"cu_seqlen_ks": integers(0, 5, 9, 9), "cu_seqlen_ke": integers(600, 700, 9, 20)},
    ],
    ids=["lengths", "spans"],
)
def test_top_k_gets_each_rows_own_keys(stand_in, name, spans):
    def prefill(logits, starts, ends, lists, rows, stride, _, k):
        assert (rows, stride) == logits.shape
        lists.copy_(select(logits, ends - starts, k, starts))

    def decode(logits, lengths, queries, lists, k, longest):
        assert lengths.shape == (2, queries) and longest == 700
        lists.copy_(select(logits, lengths, k))

    stand_in(
        "vllm.model_executor.layers.indexer_topk",
        ops=types.SimpleNamespace(top_k_per_row_prefill=prefill),
        get_indexer_topk=lambda _: decode,
    )
    stand_in("sglang.kernels.ops.attention.fast_topk", fast_topk=select)
    fields = {"logits": torch.randn(4, 768), **spans}
    lists = torch.zeros(4, 512, dtype=torch.int32)
    returned, profile = call(name, fields, topk_indices=lists)
    lists = lists if returned is None else returned
    assert_passes(profile, op="indexer_topk", **fields, topk_indices=lists)


def test_vllms_slots_get_a_request_for_each_token(stand_in):
    def convert(requests, table, positions, BLOCK_SIZE, BLOCK_STRIDE_ROWS, NUM_TOPK_TOKENS):
        assert requests.dtype == torch.int32 and positions.shape[1] == NUM_TOPK_TOKENS
        pages = table[requests[:, None].long(), positions.long() // BLOCK_SIZE]
        return pages * BLOCK_STRIDE_ROWS + positions % BLOCK_SIZE

    stand_in(
        "vllm.v1.attention.backends.mla.sparse_utils",
        triton_convert_req_index_to_global_index=convert,
    )
    fields = {"topk_indices": torch.randint(8, (3, 128)).int(), "qo_indptr": integers(0, 1, 3)}
    fields |= {"block_table": integers([3, 1], [0, 2]), "page_size": 4}
    slots, profile = call("vllm-slots", fields, page_stride=0)
    assert_passes(profile, op="slot_conversion", **fields, slots=slots)


@pytest.mark.parametrize("name", ["vllm-cache-store", "sglang-cache-store"])
def test_a_store_skips_padding_tokens(stand_in, name):
    def concat(latent, rope, cache, slots, cache_type, _):
        assert cache_type == "auto" and slots.dtype == torch.int64
        cache.flatten(0, 1)[slots[slots >= 0]] = torch.cat([latent, rope], 1)[slots >= 0]

    def scatter(rows, slots, latent, rope, reserved_skip_index):
        kept = slots != reserved_skip_index
        rows[slots[kept], 0] = torch.cat([latent, rope], 1)[kept]

    stand_in("vllm._custom_ops", concat_and_cache_mla=concat)
    kernels = "sglang.kernels.ops"
    stand_in(f"{kernels}.kvcache.mla_buffer", set_mla_kv_buffer_triton=scatter)
    stand_in(f"{kernels}.kvcache.triton_store_cache", triton_fused_store_indexer=None)
    stand_in(f"{kernels}.quantization.dsa_quant_k_cache", quantize_k_cache_separate=None)
    write = {"kv": noise(3, 576), "slot_mapping": integers(0, -1, 6), "kv_cache": noise(2, 4, 576)}
    write["out_kv_cache"] = write["kv_cache"].clone()
    _, profile = call(name, write, kv_format="")
    assert_passes(profile, op="cache_write", **write)
