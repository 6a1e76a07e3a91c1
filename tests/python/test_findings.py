"""What a finding says of recorded calls: real bugs, and mistakes made in plain NumPy."""

import ml_dtypes
import numpy as np
import pytest
from command import ROOT, run, save, verify

FIELD = ROOT / "tests" / "data" / "field"
BUGS = ROOT / "docs" / "cases"
BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (FIELD / "bug-aiter-mtp-masked-segment", "wholly masked split reports as 0"),
        (FIELD / "bug-gptoss-start-q", "its cached context, have no weight (such as keys 0 to 37"),
        (FIELD / "edge-aiter-a8w8-page-tail", "unused tail of a request's last page"),
        (FIELD / "edge-flaggems-empty-row-nan", "NaN in rows with no keys"),
        (FIELD / "edge-gptoss-inf-sink", "NaN for an infinite sink"),
        (FIELD / "edge-vllm-merge-zero-times-nan", "empty part's output by 0"),
        (BUGS / "cudnn-finite-mask", "masked by a finite number"),
        (BUGS / "flashinfer-alibi-softcap", "sm_scale is then applied a second time"),
        (BUGS / "sglang-sink-overflow", "overflows where the sink is over 88 above"),
        (BUGS / "vllm-one-head", "scores that are rounded to 16 bits"),
        (BUGS / "vllm-unified-window", "their values are missing from the output"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_real_bug_gets_one_true_finding(path, words):
    (finding,) = verify(path.with_suffix(".safetensors")).report["findings"]
    assert words in finding["summary"]
    assert finding.get("fault", "scores-rounded") == "scores-rounded"


def softmax(scores, extra=0.0):
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    return weights / (weights.sum(-1, keepdims=True) + extra * np.exp(-top))


def without(scores, keys):
    scores = scores.copy()
    scores[:, keys] = -np.inf
    return softmax(scores)


def merged_by_mean(scores):
    splits = np.array_split(scores, range(80, scores.shape[1], 80), axis=1)
    return np.concatenate([softmax(split) for split in splits], axis=1) / len(splits)


def merged_by_bf16_lses(scores):
    splits = np.array_split(scores + 20, range(96, scores.shape[1], 96), axis=1)
    lses = np.stack([np.log(np.exp(split).sum(-1)) for split in splits], axis=1)
    shares = softmax(lses.astype(BF16).astype(float))
    return np.concatenate([softmax(s) * shares[:, i, None] for i, s in enumerate(splits)], axis=1)


def not_rescaled(scores):
    running = np.maximum.accumulate(scores, axis=1)
    tile_ends = np.minimum(np.arange(scores.shape[1]) // 48 * 48 + 47, scores.shape[1] - 1)
    return softmax(scores) * np.exp(running[:, -1:] - running[:, tile_ends])


# From one KV head's scores and values, and the other head's values.
MISTAKES = {
    "Keys 192 and above have no weight": lambda s, v, _: without(s, slice(192, None)) @ v,
    "Some keys have no weight (such as keys 37 to 90 of": lambda s, v, _: (
        without(s, slice(37, 91)) @ v
    ),
    "The softmax scale is 1.030 times the one given": lambda s, v, _: softmax(s * 1.03) @ v,
    "The output is 0.980": lambda s, v, _: 0.98 * softmax(s) @ v,
    "The denominator has extra mass": lambda s, v, _: softmax(s, extra=333.3) @ v,
    "merged by a plain mean, not weighted by their LSEs (with 80 keys": lambda s, v, _: (
        merged_by_mean(s) @ v
    ),
    "accumulator is not rescaled when the running maximum rises": lambda s, v, _: (
        not_rescaled(s) @ v
    ),
    "read the values of the wrong KV head": lambda s, _, other: softmax(s) @ other,
    "reads the value from the key after": lambda s, v, _: (
        softmax(s) @ v[np.minimum(np.arange(len(v)) + 1, len(v) - 1)]
    ),
    "Channels 64 to 127 of the 128 in a row are 0": lambda s, v, _: (
        softmax(s) @ v * (np.arange(128) < 64)
    ),
    "The scores are rounded to 16 bits": lambda s, v, _: (
        softmax((s + 20).astype(BF16).astype(float)) @ v
    ),
    "LSEs are kept in 16 bits": lambda s, v, _: merged_by_bf16_lses(s) @ v,
}


def record(path, attend, offset=0.0, lengths=(304, 208), source="numpy", dtype=BF16, lead=0):
    """One query of 8 heads on 2 KV heads for each request.

    `offset` raises every score, and `lead` that of the first key, whose value is then 0.
    """
    random = np.random.default_rng(lengths)
    q = random.normal(size=(len(lengths), 8, 128))
    k, v = random.normal(size=(2, len(lengths), 320, 2, 128))
    scale = 0.125
    q[..., 0], k[..., 0] = offset, 1 / scale
    if lead:
        q[..., 1], k[..., 1], k[:, 0, :, 1], v[:, 0] = lead, 0, 1 / scale, 0
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    out = np.empty(q.shape)
    for request, length in enumerate(lengths):
        keys, values = (x[request, :length].astype(float) for x in (k, v))
        for head in range(2):
            rows = slice(4 * head, 4 * head + 4)
            scores = q[request, rows].astype(float) @ keys[:, head].T * scale - offset
            out[request, rows] = attend(scores, values[:, head], values[:, 1 - head])
    tensors = {
        "q": q,
        "k_cache": k.reshape(-1, 16, 2, 128),
        "v_cache": v.reshape(-1, 16, 2, 128),
        "block_table": np.arange(20 * len(lengths)).reshape(-1, 20),
        "seq_lens": np.array(lengths),
        "out": out.astype(BF16),
    }
    metadata = {"op": "paged_attention", "sm_scale": str(scale), "source": source}
    return save(path.with_suffix(".safetensors"), tensors, metadata)


def right(scores, values, _):
    return softmax(scores) @ values


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_measured_in_the_output_alone(tmp_path, words):
    path = record(tmp_path / "case", MISTAKES[words], offset=20 * ("16 bits" in words))
    (finding,) = verify(path).report["findings"]
    assert words in finding["summary"]


@pytest.mark.parametrize(("dtype", "lead"), [(BF16, 0), (ml_dtypes.float8_e4m3fn, 8)])
def test_flushed_weights_are_measured(tmp_path, dtype, lead):
    def flushed(scores, values, _):
        unscaled = np.exp(scores - scores.max(-1, keepdims=True))
        return (softmax(scores) * (unscaled >= 2**-6)) @ values

    done = verify(record(tmp_path / "case", flushed, dtype=dtype, lead=lead))
    (finding,) = done.report["findings"]
    assert "Weights below 2^-6 of the largest are lost" in finding["summary"]


@pytest.mark.parametrize(
    ("words", "slots_of"),
    [
        (
            "read only once for 16 keys",
            lambda table, request, key: table[request, key // 16 * 4] * 4 + key % 16,
        ),
        (
            "wrong stride between requests (25 for request 1, where a row has 40 entries)",
            lambda table, request, key: table.flat[25 * request + key // 4] * 4 + key % 4,
        ),
    ],
)
def test_a_misread_block_table_is_measured(tmp_path, words, slots_of):
    random = np.random.default_rng(0)
    q = random.normal(size=(2, 8, 128)).astype(BF16)
    k, v = random.normal(size=(2, 84 * 4, 128)).astype(BF16)
    table, lengths = random.permutation(80).reshape(2, 40), np.array([150, 100])
    out = []
    for request, length in enumerate(lengths):
        slots = slots_of(table, request, np.arange(length))
        scores = q[request].astype(float) @ k[slots].astype(float).T / 8
        out.append(softmax(scores) @ v[slots].astype(float))
    tensors = {"q": q, "block_table": table, "seq_lens": lengths, "out": np.array(out, BF16)}
    tensors |= {"k_cache": k.reshape(-1, 4, 1, 128), "v_cache": v.reshape(-1, 4, 1, 128)}
    metadata = {"op": "paged_attention", "sm_scale": "0.125"}
    (finding,) = verify(save(tmp_path / "case.safetensors", tensors, metadata)).report["findings"]
    assert words in finding["summary"]


def test_an_error_with_no_pattern_is_given_no_cause(tmp_path):
    random = np.random.default_rng(1)
    path = record(tmp_path / "case", lambda s, v, _: softmax(s + random.normal(size=s.shape)) @ v)
    done = verify(path)
    (finding,) = done.report["findings"]
    assert finding["summary"].startswith("Rows are wrong by")
    assert "fault" not in finding
    assert done.case["diagnosis"] == []


def test_files_of_one_kernel_share_a_finding_that_comes_first(tmp_path):
    cut, _, scaled, *_ = MISTAKES.values()
    record(tmp_path / "a", cut)
    record(tmp_path / "b", cut, lengths=(256, 100, 320))
    record(tmp_path / "c", right, lengths=(192, 50))
    record(tmp_path / "d", scaled, source="another kernel")
    page, summary = tmp_path / "report.html", tmp_path / "report.md"
    done = verify(tmp_path, "--html", page, "--markdown", summary)
    first, second = done.report["findings"]
    assert (first["cases"], second["cases"]) == (["a", "b"], ["d"])
    assert first["path"].endswith("a.safetensors")
    assert done.stdout.startswith(f"FINDING {first['summary']}\n")
    for text in (page.read_text(), summary.read_text()):
        assert text.index("Keys 192 and above") < text.index("Covered by")


def test_a_pass_has_no_finding(tmp_path):
    done = run("verify", record(tmp_path / "case", right))
    assert (done.returncode, "FINDING" in done.stdout) == (0, False)
