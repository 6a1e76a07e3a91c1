"""Times lastbit beside PyTorch's fp64 reference, on one case and the same threads.

lastbit is timed as a whole command, reading its file included. PyTorch starts from tensors that
are already in memory.
"""

import argparse
import importlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

PAGE = 64
SM_SCALE = 192**-0.5
Tensors = dict[str, torch.Tensor]


def make_case(requests: int, keys: int, heads: int, cache: str) -> Tensors:
    torch.manual_seed(0)
    pages = requests * -(-keys // PAGE)
    case = {
        "q": torch.randn(requests, heads, 576).bfloat16(),
        "kv_cache": torch.randn(pages, PAGE, 576, dtype=torch.bfloat16),
        "block_table": torch.randperm(pages, dtype=torch.int32).view(requests, -1),
        "seq_lens": torch.full((requests,), keys, dtype=torch.int32),
    }
    if cache == "fp8":
        case["kv_cache"] = (case["kv_cache"] * 32).to(torch.float8_e4m3fn)
        case["kv_scale"] = torch.tensor([1 / 32])
    if cache == "mxfp4":
        case["kv_cache"] = torch.randint(256, (pages, PAGE, 288), dtype=torch.uint8)
        case["kv_scale"] = torch.randint(124, 127, (pages, PAGE, 18), dtype=torch.uint8)
    return case


def request_keys(case: Tensors, request: int) -> torch.Tensor:
    pages = case["block_table"][request].long()
    stored = case["kv_cache"][pages]
    if stored.dtype == torch.uint8:
        e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
        codes = torch.stack([stored & 15, stored >> 4], -1).view(-1, 18, 32).long()
        scales = torch.exp2(case["kv_scale"][pages].double() - 127).view(-1, 18, 1)
        keys = torch.cat([e2m1, -e2m1])[codes] * scales
    else:
        keys = stored.double()
        if "kv_scale" in case:
            keys *= case["kv_scale"]
    return keys.view(-1, 576)[: int(case["seq_lens"][request])]


def reference(case: Tensors, with_budget: bool) -> None:
    """One request at a time. The budget is that of vLLM's sink tests."""
    for request, query in enumerate(case["q"].double()):
        keys = request_keys(case, request)
        scores = query @ keys.T * SM_SCALE
        weights = scores.softmax(-1)
        out = weights @ keys[:, :512]
        scores.logsumexp(-1)
        if with_budget:
            magnitudes = keys.abs()
            delta = (query.abs() @ magnitudes.T).amax(-1, keepdim=True) * 578 * 2**-24 * SM_SCALE
            roundings = (1 + 2**-8) ** 2
            relative = (1 + 2**-8) * torch.exp(2 * delta) - 1
            budget = relative * (weights @ magnitudes[:, :512]) * roundings
            budget += (roundings - 1) * out.abs()


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def mmasim_rate() -> float:
    """Multiply-accumulates a second on Hopper's bf16 wgmma, at the best of its shapes."""
    wgmma = importlib.import_module("mmasim.nv_ptx").WGMMA
    rates = []
    for n in (16, 64, 256):
        instruction = wgmma("Hopper", f"m64n{n}k16.f32.bf16.bf16")
        operands = torch.randn(64, 16).bfloat16(), torch.randn(16, n).bfloat16(), torch.randn(64, n)
        rates.append(64 * n * 16 / min(timed(partial(instruction, *operands)) for _ in range(20)))
    return max(rates)


def peak_heap_mb(command: list[str]) -> float:
    """Samples resident memory that no file backs."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    peak = max(peak, int(line.split()[1]))
    return peak / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lastbit", default="build/lastbit")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--keys", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--cache", choices=["bf16", "fp8", "mxfp4"], default="bf16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--mmasim", action="store_true", help="also time that package's matrix unit"
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    case = make_case(options.requests, options.keys, options.heads, options.cache)
    metadata = {"sm_scale": str(SM_SCALE), "profile": "flashinfer-fa3"}
    if options.cache == "mxfp4":
        metadata["kv_format"] = "mxfp4"

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "case.safetensors")
        save_file(case, path, metadata)

        def lastbit(*words: str) -> list[str]:
            return [options.lastbit, *words, "--threads", str(options.threads)]

        # `emulate` also writes a copy of the whole case; the exact tier is the same replay without.
        subprocess.run(lastbit("emulate", path, "-o", path), check=True, stdout=subprocess.DEVNULL)
        commands = {
            "verify --tier bound": (lastbit("verify", path, "--tier", "bound"), "with budget"),
            "verify --tier tight": (lastbit("verify", path, "--tier", "tight"), "with budget"),
            "verify --tier exact": (lastbit("verify", path, "--tier", "exact"), "plain"),
            "emulate": (lastbit("emulate", path, "-o", path + ".out"), "plain"),
        }
        work: dict[str, Callable[[], object]] = {
            "plain": partial(reference, case, False),
            "with budget": partial(reference, case, True),
            "copy": partial(shutil.copyfile, path, path + ".out"),
        }
        for name, (command, _) in commands.items():
            work[name] = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        # Turns alternate, so that a busy machine slows both sides alike.
        best = dict.fromkeys(work, float("inf"))
        for _ in range(options.repeats):
            for name, job in work.items():
                if name in ("copy", "emulate"):
                    Path(path + ".out").unlink(missing_ok=True)
                best[name] = min(best[name], timed(job))

        for peer in ("plain", "with budget"):
            print(f"{'PyTorch fp64, ' + peer:28} {best[peer]:6.3f} s")
        print(f"{'Copying the file':28} {best['copy']:6.3f} s")
        for name, (command, peer) in commands.items():
            print(
                f"{name:28} {best[name]:6.3f} s  {best[peer] / best[name]:5.1f} times "
                f"PyTorch {peer:12} {peak_heap_mb(command):4.0f} MB"
            )

    products = options.requests * options.keys * options.heads * (576 + 512)
    rate = products / best["verify --tier exact"]
    print(f"The replay does {rate / options.threads / 1e9:.1f} G multiply-accumulates/s a core.")
    if options.mmasim:
        peer_rate = mmasim_rate()
        each = peer_rate / options.threads / 1e9
        print(f"mmasim does {each:.3f}, which is 1/{rate / peer_rate:.0f} of that.")


if __name__ == "__main__":
    main()
