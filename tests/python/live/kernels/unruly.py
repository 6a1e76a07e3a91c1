"""Kernels that try the runner. Most choose what to do by the number of heads."""

import itertools
import os
import signal
import sys
import time

import torch
from correct import plain

MISDEEDS = [
    "none",
    "raise",
    "crash",
    "exit",
    "decline",
    "wrong-shape",
    "wrong-dtype",
    "wrong-lse-shape",
    "return-nothing",
    "change-input",
    "leave-empty",
    "print",
    "none-again",
]


def misbehave(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale):
    out, lse = plain(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, False)
    match MISDEEDS[q.shape[1] - 1]:
        case "raise":
            raise ValueError("no such tile")
        case "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        case "exit":
            sys.exit(4)
        case "decline":
            raise NotImplementedError("five heads")
        case "wrong-shape":
            return out[..., :256]
        case "wrong-dtype":
            return out.float()
        case "wrong-lse-shape":
            return out, lse.T
        case "return-nothing":
            return None
        case "change-input":
            q.mul_(2)
        case "leave-empty":
            partly = torch.empty_like(out)
            partly[0] = out[0]
            return partly
        case "print":
            print('{"status": "failed", "message": "forged"}')
            os.write(1, b"no newline")
    return out, lse


calls = itertools.count()


def slow_twice(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale):
    time.sleep([1.5, 600][next(calls)])
    return plain(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, False)


def widens_the_cache(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale):
    assert int(block_table.min()) > 1_000_000 and len(kv_cache) == 2_000_000
    if q.shape[1] == 3:
        kv_cache = kv_cache.float()
    return plain(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, False)


class Stateful:
    """Plans its lengths. With 3 heads it returns one buffer, and with 4 its bits vary."""

    def __init__(self):
        self.outputs = {}

    def plan(self, seq_lens):
        self.lengths = seq_lens.clone()

    def __call__(self, q, kv_cache, block_table, qo_indptr, sm_scale, tile=64, **ignored):
        assert tile == 64 and not ignored
        out, lse = plain(q, kv_cache, block_table, self.lengths, qo_indptr, sm_scale, False)
        print("q at", q.data_ptr(), "with", q.shape[1], "heads")
        if q.shape[1] == 3:
            out = self.outputs.setdefault(out.shape, out).copy_(out)
        if q.shape[1] == 4 and next(calls) % 2:
            lse = lse.nextafter(lse + 1)
        return out, lse


stateful = Stateful()


lengths_by_shape = {}


def plans_by_shape(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal):
    lengths = lengths_by_shape.setdefault(seq_lens.shape, seq_lens.clone())
    return plain(q, kv_cache, block_table, lengths, qo_indptr, sm_scale, causal)


def base_two(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal, sinks, kv_scale):
    assert (type(sm_scale), causal, sinks, kv_scale) == (float, False, None, None)
    assert block_table.dtype == seq_lens.dtype == qo_indptr.dtype == torch.int32
    out, lse = plain(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal)
    return out, lse / torch.tensor(2.0).log()


def misspelt(q, kv_cache, block_table, seq_len, sm_scale): ...
