"""Random valid calls of the two kernels, for the fuzzer. They owe nothing to lastbit's suite."""

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
MARGIN = 8192  # Bytes of NaN on either side of every tensor.


@dataclass
class Call:
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    attributes: dict[str, float | str] = field(default_factory=dict)


def guarded(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.full(size + 2 * MARGIN, 0xFF, np.uint8)[MARGIN:-MARGIN].view(dtype).reshape(shape)


class Drawer:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.call = Call()

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def normal(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def add(self, name: str, values: Any, dtype: Any = np.int32, strided: bool = False) -> None:
        """A strided tensor has spare rows, or its last two outer axes the other way round."""
        shape = np.shape(values)
        if strided and self.chance(0.5):
            tensor = guarded((shape[0], shape[1] + 2, *shape[2:]), dtype)[:, : shape[1]]
        elif strided:
            tensor = guarded((*shape[:-3], shape[-2], shape[-3], shape[-1]), dtype).swapaxes(-2, -3)
        else:
            tensor = guarded(shape, dtype)
        tensor[...] = values
        self.call.tensors[name] = tensor

    def batch(self, most_queries: int) -> tuple[list[int], list[int]]:
        """Each request's count of keys and of queries."""
        count, longest = self.pick(
            (1, 4), (3, 40), (5, 70), (3, 200), (2, 400), (1, 1500), (14, 70)
        )
        lengths = self.random.integers(0, longest + 1, count)
        if self.chance(0.4):
            lengths = np.maximum(lengths // 32 * 32 + self.random.integers(-1, 3, count), 0)
        queries = self.random.integers(1, self.pick(1, 1, 4, most_queries) + 1, count)
        return lengths.tolist(), np.minimum(queries, 2 if count > 5 else queries).tolist()

    def pages(self, lengths: list[int], size: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Each request's pages, and which slots of the cache hold a key."""
        counts = [-(-length // size) for length in lengths]
        order = self.random.permutation(max(sum(counts), 1) + self.pick(0, 2))
        pages = np.split(order, np.cumsum(counts))[:-1]
        used = np.zeros(len(order) * size, bool)
        for own, length in zip(pages, lengths, strict=True):
            used[slots_of(own, size)[:length]] = True
        return pages, used.reshape(-1, size)

    def operands(self, q: np.ndarray, keys: np.ndarray, key_scale: float, dtype: Any) -> None:
        """Sets the queries, the softmax scale and the sinks. Every key gets one common element."""
        scale = self.random.uniform(0.03, 0.2)
        offset = self.pick(0, 0, 0, 0, 15, -15, 130, -130)
        q *= self.pick(0.3, 1.5, 3, 6, 6, 40) / (scale * key_scale * np.sqrt(q.shape[-1]))
        keys[..., -1] = 4
        signs = self.random.integers(-1, 2, q.shape[:2]) if self.chance(0.4) else 1
        q[..., -1] = signs * offset / (4 * scale * key_scale)
        self.add("q", q, dtype, self.chance(0.3))
        self.call.attributes |= {"sm_scale": scale, "causal": self.chance(0.7)}
        if self.chance(0.4):
            sinks = offset + self.pick(2, 8, 100) * self.normal(q.shape[1])
            sinks[self.random.random(len(sinks)) < 0.2] = self.pick(np.inf, -np.inf)
            self.add("sinks", sinks, np.float32)

    def outputs(self, width: int) -> Call:
        q = self.call.tensors["q"]
        self.call.tensors["out"] = guarded((*q.shape[:2], width), q.dtype)
        self.call.tensors["lse"] = guarded(q.shape[:2], np.float32)
        return self.call


def slots_of(pages: np.ndarray, size: int) -> np.ndarray:
    return (pages[:, None] * size + np.arange(size)).ravel()


def _add_lists(draw: Drawer, slots: list[np.ndarray]) -> None:
    width = max(map(len, slots)) + draw.pick(0, 0, 1, 100) or 1
    lists = np.full((len(slots), width), -1)
    where = draw.pick("front", "back", "anywhere")
    for row, own in zip(lists, slots, strict=True):
        row[: len(own)] = own
        if where != "front":
            row[:] = row[::-1] if where == "back" else draw.random.permutation(row)
    draw.add("topk_indices", lists)
    if draw.chance(0.5):
        draw.add("topk_length", draw.random.integers(0, width + 1, len(slots)))


def mla_call(seed: int) -> Call:
    draw = Drawer(seed)
    lengths, queries = draw.batch(7)
    size = draw.pick(1, 3, 16, 64)
    pages, used = draw.pages(lengths, size)
    draw.add("qo_indptr", np.cumsum([0, *queries]))
    if draw.chance(0.3):
        slots = [slots_of(own, size)[:length] for own, length in zip(pages, lengths, strict=True)]
        _add_lists(draw, [own for own, n in zip(slots, queries, strict=True) for _ in range(n)])
    else:
        table = np.zeros((len(pages), max(map(len, pages)) + draw.pick(0, 2) or 1))
        for row, own in zip(table, pages, strict=True):
            row[: len(own)] = own
        draw.add("block_table", table)
        draw.add("seq_lens", lengths)

    kind = draw.pick("bf16", "bf16", "e4m3", "packed")
    scale = draw.random.uniform(0.1, 3) if kind == "e4m3" and draw.chance(0.8) else 1
    if scale != 1:
        draw.add("kv_scale", [scale], np.float32)
    keys = draw.normal(*used.shape, 576)
    heads = draw.pick(1, 2, 3, 5, 16, 17) if max(lengths) < 500 else draw.pick(1, 3)
    draw.operands(draw.normal(sum(queries), heads, 576), keys, scale, BF16)
    if "topk_indices" in draw.call.tensors:
        draw.call.attributes["causal"] = False
    if draw.chance(0.6):
        keys[~used] = np.nan
    if kind == "packed":
        scales = draw.random.uniform(0.3, 2, (*used.shape, 4)).astype(np.float32)
        parts = keys[..., :512].astype(E4M3), scales, keys[..., 512:].astype(BF16)
        keys = np.concatenate([part.view(np.uint8) for part in parts], -1)
    draw.add("kv_cache", keys, {"bf16": BF16, "e4m3": E4M3}.get(kind, np.uint8), draw.chance(0.3))
    return draw.outputs(512)


def _add_rules(draw: Drawer, tokens: int, heads: int, longest: int) -> None:
    choices: dict[str, tuple[float | str, ...]] = {
        "window_left": (0, 1, 2, 31, 32, 70),
        "window_right": (0, 1, 2, 40),
        "attention_chunk": (1, 2, 24, 64),
        "softcap": (0.5, 1, 5, 30),
        "causal_align": ("top-left",),
    }
    for name, values in choices.items():
        if draw.chance(0.2):
            draw.call.attributes[name] = draw.pick(*values)
    width = longest + draw.pick(0, 3) or 1
    if draw.chance(0.2):
        draw.add("alibi_slopes", draw.random.uniform(0, draw.pick(0.02, 0.5), heads), np.float32)
    if draw.chance(0.2):
        run = draw.pick(1, 50)
        shown = draw.random.random((draw.pick(1, tokens), width)) < 0.6
        mask = np.broadcast_to(shown.repeat(run, 1)[:, :width], (tokens, width))
        draw.add("mask", mask, np.uint8)
    if draw.chance(0.2):
        bias = 2 * draw.normal(tokens, *draw.pick((), (heads,)), width)
        bias[bias < draw.pick(-1, -99)] = -np.inf
        draw.add("bias", bias, np.float32)


def _seen_by_any_query(call: Call, first: int, count: int, length: int) -> np.ndarray:
    rules: dict[str, Any] = call.attributes
    at = np.arange(count)[:, None] + (0 if "causal_align" in rules else length - count)
    key = np.arange(length)
    seen = (key >= at - rules.get("window_left", 1e9)) & (
        key <= at + rules.get("window_right", 1e9)
    )
    if rules["causal"]:
        seen &= key <= at
    if "attention_chunk" in rules:
        seen &= key // rules["attention_chunk"] == at // rules["attention_chunk"]
    if "mask" in call.tensors:
        seen &= call.tensors["mask"][first : first + count, :length] != 0
    return seen.any(0)


def gqa_call(seed: int) -> Call:
    draw = Drawer(seed)
    lengths, queries = draw.batch(50)
    size = draw.pick(1, 3, 16, 64)
    pages, used = draw.pages(lengths, size)
    firsts = np.cumsum([0, *queries])
    draw.add("qo_indptr", firsts)
    draw.add("kv_indptr", np.cumsum([0, *map(len, pages)]))
    draw.add("kv_indices", np.concatenate(pages))
    draw.add("kv_last_page_len", [length and (length - 1) % size + 1 for length in lengths])

    kv_heads, width = draw.pick(1, 2, 2, 3), draw.pick(32, 32, 48)
    heads, value_width = kv_heads * draw.pick(1, 2, 3, 5), draw.pick(width, width, 32, 64)
    cache_type = dtype = draw.pick(BF16, np.float16)
    if draw.chance(0.4):
        cache_type = E4M3
        shape = draw.pick((1,), (kv_heads,), (*used.shape, kv_heads))
        for name in ("k_scale", "v_scale"):
            draw.add(name, draw.random.uniform(0.4, 1.6, shape), np.float32)
    keys = draw.normal(*used.shape, kv_heads, width)
    values = draw.normal(*used.shape, kv_heads, value_width)
    draw.operands(draw.normal(sum(queries), heads, width), keys, 1, dtype)
    _add_rules(draw, sum(queries), heads, max(lengths))
    if draw.chance(0.6):
        for own, first, count, length in zip(pages, firsts, queries, lengths, strict=False):
            seen = _seen_by_any_query(draw.call, first, count, length)
            used.ravel()[slots_of(own, size)[:length]] = seen
        keys[~used] = values[~used] = np.nan
    draw.add("k_cache", keys, cache_type, draw.chance(0.3))
    draw.add("v_cache", values, cache_type, draw.chance(0.3))
    return draw.outputs(value_width)


CALLS = {"mla": mla_call, "gqa": gqa_call}
