"""Times the indexer's oracle beside PyTorch in fp64, on one case and the same threads.

lastbit is timed as a whole `verify` command: reading the file, the reference, the budget and the
comparison. PyTorch computes only the reference, from fp64 tensors that are already in memory.
"""

import argparse
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable

import torch
from safetensors.torch import save_file


def quantized(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    values = torch.randn(shape)
    scales = values.abs().amax(-1) / 448
    return (values / scales[..., None]).to(torch.float8_e4m3fn), scales


def processor_time() -> float:
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lastbit", default="build/lastbit")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--keys", type=int, default=32768)
    parser.add_argument("--heads", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = processor_time if options.cpu_time else time.perf_counter
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    q, q_scale = quantized(options.tokens, options.heads, 128)
    k, k_scale = quantized(options.keys, 128)
    case = {
        "q": q,
        "weights": torch.randn(options.tokens, options.heads) * q_scale,
        "k": k,
        "k_scale": k_scale,
        "cu_seqlen_ks": torch.zeros(options.tokens, dtype=torch.int32),
        "cu_seqlen_ke": torch.full((options.tokens,), options.keys, dtype=torch.int32),
    }
    queries, weights, keys, scales = (case[x].double() for x in ("q", "weights", "k", "k_scale"))

    def at_once() -> object:
        scores = torch.einsum("thd,nd->thn", queries, keys).relu()
        return (scores * weights[..., None]).sum(1) * scales

    def by_token() -> object:
        return [w @ (x @ keys.T).relu_() * scales for x, w in zip(queries, weights, strict=True)]

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "case.safetensors")
        save_file(case, path, {"op": "indexer_logits", "profile": "deepgemm-indexer"})

        def lastbit(*words: str) -> object:
            command = [options.lastbit, *words, "--threads", str(options.threads)]
            return subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

        lastbit("emulate", path, "-o", path)
        work: dict[str, Callable[[], object]] = {
            "PyTorch, einsum": at_once,
            "PyTorch, token by token in place": by_token,
            "lastbit verify --tier bound": lambda: lastbit("verify", path, "--tier", "bound"),
            "lastbit verify --tier tight": lambda: lastbit("verify", path, "--tier", "tight"),
        }
        # Turns alternate, so that a busy machine slows both sides alike.
        best = dict.fromkeys(work, float("inf"))
        for _ in range(options.repeats):
            for name, job in work.items():
                start = clock()
                job()
                best[name] = min(best[name], clock() - start)

    peer = min(seconds for name, seconds in best.items() if name.startswith("PyTorch"))
    for name, seconds in best.items():
        print(f"{name:34} {seconds:6.3f} s  {peer / seconds:5.1f} times the faster PyTorch")


if __name__ == "__main__":
    main()
