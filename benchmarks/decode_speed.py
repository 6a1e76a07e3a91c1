"""Times MLA decode kernels side by side, through the C interface. Needs PyTorch and a GPU.

    python benchmarks/decode_speed.py build/kernels/cuda/liblastbit_cuda.so --peers libother.so

Peers run the bf16 path only, and every ratio is the fastest peer's bf16 time over the row's time.
"""

import argparse
import ctypes
import itertools
import statistics
from pathlib import Path

import torch
from kernel_binding import BoundCall

PATHS = ("bf16", "fp8kv", "fp8", "mxfp4")
REPEATS = 30
# Also keeps the GPU busy for longer than a launch takes, so that host time is not counted.
FLUSH_BYTES = 512 << 20


def quantize_mxfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Packed e2m1 codes and E8M0 scales, by the OCP rule."""
    blocks = values.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).float().log2().floor() - 2
    midpoints = values.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    magnitudes = blocks.abs() * exponents.neg().exp2().to(values.dtype)
    codes = torch.bucketize(magnitudes, midpoints, out_int32=True).byte() + 8 * (blocks < 0).byte()
    return (codes[..., ::2] + 16 * codes[..., 1::2]).flatten(-2), (exponents[..., 0] + 127).byte()


def make_inputs(
    path: str, batch: int, keys: int, heads: int, page_size: int
) -> tuple[dict[str, torch.Tensor], dict[str, str | float]]:
    """Random values on shuffled pages, none of them shared."""
    pages = batch * -(-keys // page_size)
    tensors = {
        "q": torch.randn(batch, heads, 576, dtype=torch.bfloat16),
        "block_table": torch.randperm(pages, dtype=torch.int32).view(batch, -1),
        "seq_lens": torch.full((batch,), keys, dtype=torch.int32),
        "out": torch.empty(batch, heads, 512, dtype=torch.bfloat16),
        "lse": torch.empty(batch, heads),
    }
    attributes: dict[str, str | float] = {"sm_scale": 576**-0.5}
    tensors["kv_cache"] = torch.randn(pages, page_size, 576, dtype=torch.bfloat16)
    if path == "mxfp4":
        tensors["kv_cache"], tensors["kv_scale"] = quantize_mxfp4(tensors["kv_cache"])
        return tensors, attributes | {"kv_format": "mxfp4"}
    for name, scale in (("kv_cache", "kv_scale"), ("q", "q_scale")):
        if path == "fp8" or (path, name) == ("fp8kv", "kv_cache"):
            tensors[name] = tensors[name].mul_(64).to(torch.float8_e4m3fn)
            tensors[scale] = torch.tensor([1 / 64])
    return tensors, attributes


def median_microseconds(call: BoundCall, flush: torch.Tensor) -> float:
    """Times runs that each start with nothing of theirs in L2."""
    call.run()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for start, stop in pairs:
        flush.zero_()
        start.record()
        call.run()
        stop.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(float(start.elapsed_time(stop)) for start, stop in pairs)


def main() -> None:
    """Prints a row of times for each kernel and path."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", type=Path)
    parser.add_argument("--peers", nargs="+", type=Path, default=[])
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=PATHS)
    parser.add_argument("--batches", nargs="+", type=int, default=[4, 32, 64, 256])
    parser.add_argument("--keys", nargs="+", type=int, default=[1024, 8192])
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--batch-invariant", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.set_default_device("cuda")
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8)
    shapes = list(itertools.product(options.batches, options.keys))

    times: dict[tuple[Path, str], list[float]] = {}
    for shape, path in itertools.product(shapes, dict.fromkeys(["bf16", *options.paths])):
        tensors, attributes = make_inputs(
            path, shape[0], shape[1], options.heads, options.page_size
        )
        attributes["batch_invariant"] = options.batch_invariant
        for library in (options.peers if path == "bf16" else []) + options.libraries:
            call = BoundCall(ctypes.CDLL(library.resolve()), tensors, attributes)
            times.setdefault((library, path), []).append(median_microseconds(call, flush))

    baselines = [times[library, "bf16"] for library in options.peers or options.libraries]
    best = [min(column) for column in zip(*baselines, strict=True)]
    print(f"{torch.cuda.get_device_name()}: microseconds (ratio) by batch x keys")
    print(" " * 26 + "".join(f"{f'{batch}x{keys}':>14}" for batch, keys in shapes) + "  geomean")
    for (library, path), row in times.items():
        ratios = [peer / own for peer, own in zip(best, row, strict=True)]
        cells = "".join(f"{t:7.1f} ({r:4.2f})" for t, r in zip(row, ratios, strict=True))
        print(f"{library.stem:20}{path:6}{cells}{statistics.geometric_mean(ratios):9.2f}")


if __name__ == "__main__":
    main()
