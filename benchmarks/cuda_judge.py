"""Times lastbit.verify from CUDA tensors beside PyTorch's fp64 reference on the same GPU.

PyTorch computes the reference and the budget of vLLM's sink tests, and compares. It is tried with
several sizes of batch, and its best time counts. A causal prefill skips the keys that no query of
its batch sees; the plainer reference, with one whole matrix of scores, is timed too. lastbit is
timed as the whole call, at the tier `tight`.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import lastbit

Fields = dict[str, Any]

# Of an H100 SXM, from its data sheet: fp64 on the tensor cores, and memory.
FP64_FLOPS = 67e12
BYTES_A_SECOND = 3.35e12


@dataclass(frozen=True)
class Work:
    op: str
    requests: int
    keys: int
    heads: int
    kv_heads: int = 1
    width: int = 576
    value_width: int = 512
    prefill: bool = False

    @property
    def queries(self) -> int:
        return self.keys if self.prefill else 1

    def least_seconds(self) -> float:
        """For the reference's two products, or for reading the cache once."""
        pairs = (
            self.requests * self.heads * self.keys * ((self.keys + 1) / 2 if self.prefill else 1)
        )
        stored = self.width + (0 if self.op == "mla_attention" else self.value_width)
        cache_bytes = 2 * self.requests * self.keys * self.kv_heads * stored
        return max(
            2 * pairs * (self.width + self.value_width) / FP64_FLOPS, cache_bytes / BYTES_A_SECOND
        )


WORK = {
    "small": Work("mla_attention", 4, 1024, 16),
    "decode": Work("mla_attention", 32, 8192, 16),
    "batch": Work("mla_attention", 256, 8192, 16),
    "heads": Work("mla_attention", 64, 8192, 128),
    "prefill": Work("attention", 1, 4096, 32, 32, 192, 128, prefill=True),
    "gqa-decode": Work("paged_attention", 32, 8192, 32, 8, 128, 128),
    "gqa-prefill": Work("paged_attention", 1, 4096, 32, 8, 128, 128, prefill=True),
}
LONG_PREFILL = Work("attention", 1, 32768, 32, 8, 128, 128, prefill=True)


def inputs_of(work: Work) -> Fields:
    torch.manual_seed(0)
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    starts = torch.arange(work.requests + 1, dtype=torch.int32, device="cuda")
    fields: Fields = {"q": normal(work.requests * work.queries, work.heads, work.width)}
    fields |= {"sm_scale": min(work.width, 192) ** -0.5, "causal": work.prefill}
    if work.prefill:
        fields["qo_indptr"] = starts * work.queries
    if work.op == "attention":
        rows = (work.requests * work.keys, work.kv_heads)
        fields |= {"k": normal(*rows, work.width), "v": normal(*rows, work.value_width)}
        return fields | {"kv_indptr": starts * work.keys}
    page = 64 if work.op == "mla_attention" else 16
    pages = work.requests * work.keys // page
    fields["block_table"] = torch.randperm(pages, device="cuda").int().view(work.requests, -1)
    fields["seq_lens"] = torch.full_like(starts[1:], work.keys)
    if work.op == "mla_attention":
        return fields | {"kv_cache": normal(pages, page, work.width)}
    return fields | {
        name: normal(pages, page, work.kv_heads, work.width) for name in ("k_cache", "v_cache")
    }


def cache_of(work: Work, fields: Fields, name: str, chosen: slice) -> Any:
    """As [requests, KV heads, keys, width]."""
    if work.op == "attention":
        stored = fields[name].view(work.requests, work.keys, work.kv_heads, -1)[chosen]
    else:
        stored = fields[f"{name}_cache"][fields["block_table"][chosen]]
    return stored.view(len(stored), work.keys, work.kv_heads, -1).transpose(1, 2)


def by_kv_head(work: Work, rows: Any) -> Any:
    """A view of [tokens, heads, width] as [requests, KV heads, queries, group, width]."""
    return rows.view(work.requests, work.queries, work.kv_heads, -1, rows.shape[-1]).transpose(1, 2)


def batches(
    work: Work, fields: Fields, size: int, dtype: Any, with_sizes: bool
) -> Iterator[tuple[Any, ...]]:
    """Each has its place in the output, then q, the scores, |k|, v and |v|."""
    widen = partial(torch.Tensor.to, dtype=dtype, memory_format=torch.contiguous_format)
    for first in range(0, work.requests, size):
        chosen = slice(first, first + size)
        latent = work.op == "mla_attention"
        keys = widen(cache_of(work, fields, "kv" if latent else "k", chosen))
        values = (
            keys[..., : work.value_width] if latent else widen(cache_of(work, fields, "v", chosen))
        )
        key_sizes = keys.abs() if with_sizes else keys
        value_sizes = key_sizes[..., : work.value_width] if latent else values.abs()
        for begin in range(0, work.queries, size):
            place = (chosen, slice(None), slice(begin, begin + size))
            end = min(begin + size, work.keys) if work.prefill else work.keys
            queries = widen(by_kv_head(work, fields["q"])[place])
            scores = (queries.flatten(2, 3) * fields["sm_scale"]) @ keys[:, :, :end].mT
            if work.prefill:
                later = torch.ones(end - begin, end - begin, dtype=torch.bool, device="cuda").triu(
                    1
                )
                scores.view(*queries.shape[:-1], end)[..., begin:].masked_fill_(
                    later[:, None], -torch.inf
                )
            yield (
                place,
                queries.flatten(2, 3),
                scores,
                key_sizes[:, :, :end],
                values[:, :, :end],
                value_sizes[:, :, :end],
            )


def kernel_output(work: Work, fields: Fields) -> Any:
    """As a kernel computes it: in fp32, with the weights and the output rounded to bf16."""
    out = fields["q"].new_empty(*fields["q"].shape[:2], work.value_width)
    for place, _, scores, _, values, _ in batches(
        work, fields, 256 if work.prefill else 32, torch.float32, False
    ):
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        rows = weights.bfloat16().float() @ values / weights.sum(-1, keepdim=True)
        by_kv_head(work, out)[place] = rows.view(by_kv_head(work, out)[place].shape)
    return out


def pytorch_passes(work: Work, fields: Fields, size: int) -> bool:
    passes = []
    for place, queries, scores, key_sizes, values, value_sizes in batches(
        work, fields, size, torch.float64, True
    ):
        weights = scores.softmax(-1)
        reference = weights @ values
        delta = (queries.abs() @ key_sizes.mT).amax(-1, keepdim=True)
        delta *= (work.width + 2) * 2**-24 * fields["sm_scale"]
        roundings = (1 + 2**-8) ** 2
        budget = ((1 + 2**-8) * torch.exp(2 * delta) - 1) * roundings * (weights @ value_sizes)
        budget += (roundings - 1) * reference.abs()
        out = by_kv_head(work, fields["out"])[place].flatten(2, 3)
        passes.append(((out - reference).abs() <= budget).all())
    return bool(torch.stack(passes).all())


def lastbit_passes(fields: Fields) -> bool:
    result = lastbit.verify(**fields)
    return bool(result) and result.judge == "cuda"


def median_seconds(passes: Callable[[], bool], turns: int) -> float:
    times = []
    for _ in range(turns + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        if not passes():
            raise AssertionError("a right output did not pass")
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def peak_bytes(run: Callable[[], object]) -> int:
    """By how much the GPU's free memory falls, as a second thread samples it."""
    before = least = torch.cuda.mem_get_info()[0]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        while not running.done():
            least = min(least, torch.cuda.mem_get_info()[0])
        running.result()
    return int(before - least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORK, "memory"], default=["memory", *WORK])
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if "memory" in arguments.only:  # First, so that loading the judge counts too.
        fields = inputs_of(LONG_PREFILL)
        fields["out"] = kernel_output(LONG_PREFILL, fields)
        peak = peak_bytes(partial(median_seconds, partial(lastbit_passes, fields), 1))
        seconds = median_seconds(partial(lastbit_passes, fields), 1)
        print(f"A causal prefill of 32768 tokens takes {seconds:.2f} s and {peak / 1e6:.0f} MB")
    print("work         lastbit ms  of the limit  PyTorch ms   ratio  whole matrix   ratio")
    for name in (name for name in arguments.only if name in WORK):
        work = WORK[name]
        fields = inputs_of(work)
        fields["out"] = kernel_output(work, fields)
        peer = partial(pytorch_passes, work, fields)
        sizes = (256, 512, 1024) if work.prefill else (8, 32, 256)
        peers = [min(median_seconds(partial(peer, size), arguments.turns) for size in sizes)]
        if work.prefill:
            peers.append(median_seconds(partial(peer, work.keys), arguments.turns))
        ours = median_seconds(partial(lastbit_passes, fields), arguments.turns)
        ratios = "".join(f"{1e3 * seconds:13.2f} {seconds / ours:7.2f}" for seconds in peers)
        print(f"{name:12} {1e3 * ours:10.2f} {work.least_seconds() / ours:12.0%}{ratios}")


if __name__ == "__main__":
    main()
