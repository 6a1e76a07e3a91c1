"""Small attention calls, and a reference for them that owes nothing to lastbit."""

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16


def decode(lengths=(40, 17, 3), heads=4, page_size=16, pages=12, seed=0):
    """Shuffled pages, a table padded with -1, and one query a request."""
    random = np.random.default_rng(seed)
    order = iter(random.permutation(pages))
    table = np.full((len(lengths), -(-max(lengths) // page_size)), -1, np.int32)
    for request, length in enumerate(lengths):
        for column in range(-(-length // page_size)):
            table[request, column] = next(order)
    return {
        "q": random.standard_normal((len(lengths), heads, 576), np.float32).astype(BF16),
        "kv_cache": random.standard_normal((pages, page_size, 576), np.float32).astype(BF16),
        "block_table": table,
        "seq_lens": np.array(lengths, np.int32),
        "sm_scale": 0.06,
    }


def softmax_attention(q, k, v, scale):
    scores = q.astype(np.float64) @ k.astype(np.float64).T * scale
    lse = np.logaddexp.reduce(scores, axis=-1)
    return np.exp(scores - lse[..., None]) @ v.astype(np.float64), lse


def exact(q, kv_cache, block_table, seq_lens, sm_scale):
    rows = []
    for query, pages, length in zip(q, block_table, seq_lens, strict=True):
        keys = kv_cache[pages].reshape(-1, 576)[:length]
        rows.append(softmax_attention(query, keys, keys[:, :512], sm_scale))
    return np.stack([out for out, _ in rows]), np.stack([lse for _, lse in rows])


def rounded(**call):
    out, lse = exact(**call)
    return out.astype(BF16), lse.astype(np.float32)


def as_torch(value):
    import torch

    if not isinstance(value, np.ndarray):
        return value
    codes = torch.from_numpy(value.view(f"i{value.itemsize}").copy())
    return codes.view(getattr(torch, value.dtype.name))
