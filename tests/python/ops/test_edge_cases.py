"""Cases at the edges of the ops' budgets and shapes, computed in PyTorch."""

import pytest

import lastbit

torch = pytest.importorskip("torch")
save_file = pytest.importorskip("safetensors.torch").save_file

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture
def judge(tmp_path):
    torch.manual_seed(0)

    def verify(op, tensors, profile=None, tier="tight", **metadata):
        path = tmp_path / "case.safetensors"
        packed = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(packed, path, {"op": op, **metadata})
        return lastbit.verify(path, profile=profile, tier=tier)

    return verify


def merged(lse):
    """A case without its output, and that output in fp32."""
    out = torch.randn(*lse.shape, 64).to(BF16)
    return {"part_out": out, "part_lse": lse}, (lse.softmax(0)[..., None] * out).sum(0)


def test_merge_points_to_a_layout_that_no_shape_shows(judge):
    case, out = merged(torch.randn(2, 4, 4))
    case["out"] = out.to(BF16)
    assert judge("merge_states", case)
    case["part_lse"] = case["part_lse"].transpose(1, 2)
    result = judge("merge_states", case)
    assert result.verdict == "fail"
    assert "lse_layout" in result.report
    assert judge("merge_states", case, lse_layout="heads-tokens")
    assert judge("merge_states", case, lse_layout="tokens-heads").verdict == "fail"


def test_merge_refuses_lses_with_tokens_first(judge):
    case, out = merged(torch.randn(2, 3, 4))
    with pytest.raises(ValueError, match="part_lse"):
        judge("merge_states", {**case, "part_lse": case["part_lse"].transpose(0, 1), "out": out})


def test_huge_lses_do_not_excuse_any_output(judge):
    lse = torch.randn(2, 3, 4)
    lse[:, 1] = -1e30
    case, out = merged(lse)
    case |= {"out": out.to(BF16), "lse": lse.logsumexp(0)}
    assert judge("merge_states", case).verdict == "inconclusive"
    for name, value in [("out", torch.inf), ("out", 100), ("lse", 123)]:
        wrong = case[name].clone()
        wrong[1] = value
        assert judge("merge_states", {**case, name: wrong}).verdict == "fail"


def test_merge_fails_truncation(judge):
    case, out = merged(torch.randn(2, 3, 4))
    chopped = (out.view(torch.int32) & -65536).view(torch.float32)
    assert judge("merge_states", {**case, "out": chopped.to(BF16)}).verdict == "fail"


def test_a_single_merge_of_many_parts_is_charged_once(judge):
    case, out = merged(torch.randn(128, 2, 4) + 30)
    assert judge("merge_states", {**case, "out": out.to(BF16)}, "vllm-triton")
    high = (out * 1.01).to(BF16)
    assert judge("merge_states", {**case, "out": high}, "vllm-triton").verdict == "fail"


def plain_write():
    kv = torch.randn(4, 576).to(BF16)
    return {
        "kv": kv,
        "slot_mapping": torch.arange(4),
        "kv_cache": torch.zeros_like(kv)[None],
        "out_kv_cache": kv[None],
    }


def test_cache_write_refuses_a_norm_wider_than_the_row(judge):
    with pytest.raises(ValueError, match="cannot hold 600"):
        judge("cache_write", {**plain_write(), "gamma": torch.ones(600)}, rope_dim="64")


def test_cache_write_refuses_two_caches(judge):
    case = plain_write()
    with pytest.raises(ValueError, match="not both"):
        judge("cache_write", {**case, "ckv_cache": case["kv_cache"]})


@pytest.mark.parametrize(
    ("size", "scale_of", "verdict"),
    [
        (1, lambda top: top / 448, "pass"),
        (1e-6, lambda top: top.clamp(min=1e-4) / 448, "pass"),
        (1e-10, lambda top: top.float().clamp(min=1e-8) / 448, "pass"),
        (1, lambda top: top / 440, "fail"),
        (0.002, lambda top: (top.float() / 448).clamp(min=1e-4), "pass"),
        (0.002, lambda top: 2 ** (top.float() / 448).clamp(min=1e-4).log2().ceil(), "pass"),
        (0.002, lambda top: top.float() / 127, "fail"),
    ],
)
def test_a_group_scale_is_the_quotient_or_a_known_floor(judge, size, scale_of, verdict):
    kv = (torch.randn(4, 576) * size).to(BF16)
    groups = kv[:, :512].reshape(4, 4, 128)
    scales = scale_of(groups.abs().amax(-1, keepdim=True))
    parts = [(groups / scales).clamp(-448, 448).to(FP8), scales.float(), kv[:, 512:]]
    cache = torch.cat([part.contiguous().view(torch.uint8).reshape(1, 4, -1) for part in parts], -1)
    case = {**plain_write(), "kv": kv, "kv_cache": torch.zeros_like(cache), "out_kv_cache": cache}
    assert judge("cache_write", case, kv_format="fp8_ds_mla").verdict == verdict


@pytest.mark.parametrize(
    ("value", "code", "verdict"), [(0, 0xFE, "pass"), (0, 0x7F, "fail"), (1e-3, 0, "fail")]
)
def test_a_scale_of_zero_fits_only_zeros_and_takes_any_finite_code(judge, value, code, verdict):
    kv = torch.zeros(4, 576, dtype=BF16)
    kv[:, :512] = value
    cache = torch.zeros(1, 4, 656, dtype=torch.uint8)
    case = {**plain_write(), "kv": kv, "kv_cache": cache.clone(), "out_kv_cache": cache}
    cache[..., :512] = code
    assert judge("cache_write", case, kv_format="fp8_ds_mla").verdict == verdict


SPAN = {"cu_seqlen_ks": torch.tensor([0]), "cu_seqlen_ke": torch.tensor([128])}


def indexer(q, weights):
    """The inputs for 128 keys, and their logits."""
    q, k = q.to(FP8), torch.randn(128, 128).to(FP8)
    logits = ((q.double() @ k.double().T).relu() * weights[..., None]).sum(1).float()
    return {"q": q, "k": k, "k_scale": torch.ones(128), "weights": weights, **SPAN}, logits


def test_topk_is_inconclusive_if_the_worst_keys_would_pass(judge):
    q, weights = torch.randn(1, 32, 128), torch.randn(1, 32)
    case, logits = indexer(q, weights)
    assert judge("indexer_topk", {**case, "topk_indices": logits.topk(16).indices})
    case, logits = indexer(torch.cat([q, q], 1), torch.cat([weights, -0.9999 * weights], 1))
    worst = (-logits).topk(16).indices
    assert judge("indexer_topk", {**case, "topk_indices": worst}).verdict == "inconclusive"


def test_topk_refuses_empty_lists_and_two_sources(judge):
    case, logits = indexer(torch.randn(1, 32, 128), torch.randn(1, 32))
    best = logits.topk(16).indices
    with pytest.raises(ValueError, match="no columns"):
        judge("indexer_topk", {**SPAN, "logits": logits, "topk_indices": best[:, :0]})
    with pytest.raises(ValueError, match="not both"):
        judge("indexer_topk", {**case, "logits": logits, "topk_indices": best})


def test_indexer_says_when_only_tight_fails(judge):
    case, logits = indexer(torch.randn(1, 64, 128), torch.rand(1, 64))
    for factor, within_bound in [(1.005, True), (2, False)]:
        result = judge("indexer_logits", {**case, "logits": logits * factor})
        assert result.verdict == "fail"
        assert ("another order" in " ".join(result.report.split())) == within_bound
