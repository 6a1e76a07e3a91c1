"""CPU kernels with one fault each. Their tiles and splits are not the emulator's."""

import math

import torch

TILE = 32
SPLITS = 3


def run_split(fault, q, k, visible, scale):
    peak = torch.full((len(q), 1), -math.inf)
    total = torch.zeros(len(q), 1)
    out = torch.zeros(len(q), 512)
    for start in range(0, len(k), TILE):
        keys = k[start : start + TILE]
        width = 512 if fault == "rope-dropped" else 576
        scores = q[:, :width].float() @ keys[:, :width].T
        if fault == "scores-rounded":
            scores = scores.to(q.dtype).float()
        scores = (scores * scale).masked_fill(~visible[:, start : start + TILE], -math.inf)
        new_peak = torch.maximum(peak, scores.amax(1, keepdim=True))
        base = new_peak.nan_to_num(neginf=0.0)
        weights, rescale = (scores - base).exp(), (peak - base).exp()
        total = total * rescale + weights.sum(1, keepdim=True)
        narrow = torch.float8_e4m3fn if fault == "fp8-p-underflow" else q.dtype
        out = out if fault == "rescale-skipped" else out * rescale
        out = out + weights.to(narrow).float() @ keys[:, :512]
        peak = new_peak
    masked_by_zero = fault == "masked-split-nan" and len(k) > 0
    return out / (total if masked_by_zero else total.clamp(min=1e-30)), (peak + total.log())[:, 0]


def limits_of(fault, length, tokens, causal):
    later = torch.arange(tokens).flip(0) * (causal and fault != "mtp-no-causal")
    if fault == "mtp-causal-shifted":
        later = (later - 1).clamp(min=0)
    return length - later


def length_of(fault, length, page_size):
    if fault == "last-page-len-wrong":
        return -(-length // page_size) * page_size
    if fault == "key-off-by-one" and length % 64 == 1 and length > 1:
        return length - 1
    if fault == "block-table-truncated":
        return min(length, 512)
    return length


def attend(fault, q, k, limits, scale, sinks):
    tokens, heads, _ = q.shape
    visible = torch.arange(len(k)) < limits.repeat_interleave(heads)[:, None]
    size = len(k) // SPLITS if fault == "split-remainder-dropped" else -(-len(k) // SPLITS)
    outs, lses = [], []
    for split in range(SPLITS):
        keys = slice(split * size, (split + 1) * size + (fault == "split-boundary-doubled"))
        out, lse = run_split(fault, q.flatten(0, 1), k[keys], visible[:, keys], scale)
        outs.append(out)
        lses.append(lse)
    if sinks is not None and fault != "sink-dropped":
        logits = sinks.repeat(tokens) * (scale if fault == "sink-wrong-scale" else 1)
        for _ in range(SPLITS if fault == "sink-per-split" else 1):
            outs.append(torch.zeros_like(outs[0]))
            lses.append(logits)
    outs, lses = torch.stack(outs), torch.stack(lses)
    peak = lses.amax(0).nan_to_num(neginf=0.0, posinf=math.inf)
    weights = torch.where(lses == peak, 1.0, (lses - peak).exp())
    total = weights.sum(0)
    out = (outs * weights[..., None]).sum(0)
    out = out / (total if fault == "empty-row-nan" else total.clamp(min=1e-30))[:, None]
    lse = peak + total.log()
    if fault == "lse-wrong-base":
        lse = lse / math.log(2)
    if fault == "empty-row-finite-lse":
        lse = lse.nan_to_num(neginf=0.0, posinf=math.inf)
    if fault == "uncatalogued":
        out[:, 100:164] *= 1.25
    return out.to(q.dtype).view(tokens, heads, 512), lse.view(tokens, heads)


def with_fault(fault):
    def kernel(q, kv_cache, block_table, seq_lens, qo_indptr, sm_scale, causal, sinks=None):
        scale = {
            "softmax-scale-default": 192**-0.5,
            "exp2-without-log2e": sm_scale * math.log(2),
            "softmax-scale-inexact": sm_scale * (1 + 1 / 128),
        }.get(fault, sm_scale)
        page_size = kv_cache.shape[1]
        results = []
        for request, given in enumerate(seq_lens.tolist()):
            length = length_of(fault, given, page_size)
            pages = block_table[request, : -(-length // page_size)].long()
            k = kv_cache[pages].flatten(0, 1)[:length].float()
            rows = q[qo_indptr[request] : qo_indptr[request + 1]]
            limits = limits_of(fault, max(given, length), len(rows), causal)
            results.append(attend(fault, rows, k, limits, scale, sinks))
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs), torch.cat(lses)

    return kernel


def __getattr__(name):
    """`sink_dropped` is the kernel with the fault `sink-dropped`."""
    if name.startswith("_"):
        raise AttributeError(name)
    return with_fault(name.replace("_", "-"))
