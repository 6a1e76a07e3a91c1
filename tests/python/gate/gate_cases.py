"""Small cases whose outputs come from NumPy, so that lastbit's emulator has no part in them."""

import ml_dtypes
import numpy as np
from command import save

BF16 = ml_dtypes.bfloat16
SCALE = 192**-0.5


def inputs(lengths=(40,), heads=4, deviation=1.0, seed=0):
    random = np.random.default_rng(seed)
    longest = max(lengths)
    return {
        "q": random.normal(0, deviation, (len(lengths), heads, 576)).astype(BF16),
        "kv_cache": random.normal(0, deviation, (len(lengths), longest, 576)).astype(BF16),
        "block_table": np.arange(len(lengths))[:, None],
        "seq_lens": np.array(lengths),
    }


def nearest(x):
    return x.astype(BF16).astype(np.float32)


def truncated(x):
    return (x.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def exact(x):
    return x


def attend(tensors, tile=64, step=1, splits=1, weights=nearest, partials=exact, output=nearest):
    """Split-KV attention with an online softmax. A `step` of -1 takes the tiles backward."""
    rows = []
    for q, cache, length in zip(*(tensors[k] for k in ("q", "kv_cache", "seq_lens")), strict=True):
        q, parts, lses = q.astype(np.float32), [], []
        for keys in np.array_split(cache[:length].astype(np.float32), splits):
            top, total, out = np.full((len(q), 1), -np.inf, np.float32), 0, 0
            for first in range(0, len(keys), tile)[::step]:
                scores = q @ keys[first : first + tile].T * np.float32(SCALE)
                old, top = top, np.maximum(top, scores.max(1, keepdims=True))
                p, rescale = np.exp(scores - top), np.exp(old - top)
                total = total * rescale + p.sum(1, keepdims=True)
                out = out * rescale + weights(p) @ keys[first : first + tile, :512]
            parts.append(partials(out / total))
            lses.append(top + np.log(total))
        shares = np.exp(lses - np.max(lses, axis=0))
        rows.append(output((shares * parts).sum(0) / shares.sum(0)))
    return np.array(rows).astype(BF16)


def write(path, tensors=None, out=None, **metadata):
    tensors = inputs() if tensors is None else tensors
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = tensors | {"out": attend(tensors) if out is None else out}
    return save(path.with_suffix(".safetensors"), tensors, {"sm_scale": repr(SCALE)} | metadata)


def write_wrong(path):
    """Its last key is dropped."""
    return write(path, out=attend(inputs() | {"seq_lens": np.array([39])}))
