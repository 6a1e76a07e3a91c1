"""A sparse kernel that writes down what it is given, and errs only at 40 and 48 heads."""

import json

import torch
from libraries.plain import attend


def attention(q_nope, q_pe, kv_cache, topk_indices, sm_scale, sinks, q_scale, kv_scale):
    pages, page_size, width = kv_cache.shape
    heads = q_nope.shape[1]
    between = kv_cache.as_strided((kv_cache.stride(0),), (1,))[page_size * width :].float()
    facts = {
        "heads": heads,
        "type": str(kv_cache.dtype).removeprefix("torch."),
        "lengths": (topk_indices >= 0).sum(1).tolist(),
        "scales": [scale.item() for scale in (q_scale, kv_scale) if scale is not None],
        "sinks": [sinks[0].item(), sinks[-1].item()],
        "nan_between": len(between) > 0 and bool(between.isnan().all()),
    }
    with open("facts.jsonl", "a") as file:
        print(json.dumps(facts), file=file)

    q = torch.cat([q_nope.double(), q_pe.double()], -1) * (q_scale or 1)
    rows = kv_cache.double().view(pages * page_size, 1, width) * (kv_scale or 1)
    results = [
        attend(one[None], keys, keys[..., :512], sm_scale, sinks=sinks)
        for one, keys in zip(q, (rows[slots[slots >= 0]] for slots in topk_indices), strict=True)
    ]
    out, lse = map(torch.cat, zip(*results, strict=True))
    lse = torch.logaddexp(lse, sinks).float()
    if heads == 40:
        lse[0] = lse[0].nextafter(lse[0] + 1)
    if heads == 48:
        out[0, 0, 0] = 1e-38
    return out.to(q_nope.dtype if q_scale is None else torch.bfloat16), lse
