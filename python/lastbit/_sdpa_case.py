"""One call of PyTorch's scaled_dot_product_attention as a case of the op `attention`."""

import math
from typing import Any

from lastbit._case import Call, call_of


class Unsupported(Exception):
    """The call has no reference that lastbit can compute."""


def _by_token(tensor: Any, batch: tuple[int, ...], heads: int) -> Any:
    """[..., some heads, tokens, width] as [all tokens, heads, width]: a view, if strides allow."""
    tensor = tensor.detach()
    tensor = tensor[None] if tensor.ndim == 2 else tensor
    if heads > tensor.shape[-3] or not tensor.is_cuda:  # A case would go on sharing host memory.
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    return tensor.expand(*batch, *tensor.shape[-3:]).transpose(-3, -2).flatten(0, -3)


def _mask_fields(mask: Any, batch: tuple[int, ...], queries: int, keys: int) -> dict[str, Any]:
    import torch

    if hasattr(mask, "variant"):  # Of torch.nn.attention.bias; it holds no numbers.
        top_left = mask.variant.name == "UPPER_LEFT"
        return {"causal": True, "causal_align": "top-left" if top_left else "bottom-right"}
    heads = mask.shape[-3] if mask.ndim > 2 else 1
    rows = _by_token(mask.expand(*mask.shape[:-3], heads, queries, keys), batch, heads)
    if mask.dtype != torch.bool:
        return {"bias": rows.float()}
    if heads == 1:
        return {"mask": rows[:, 0]}
    return {"bias": torch.where(rows, 0.0, -math.inf).float()}


def sdpa_case(
    name: str,
    out: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,  # The shapes say the same.
) -> tuple[str, Call]:
    """Returns a short description too. The arguments after `out` are PyTorch's."""
    import torch

    if dropout_p > 0:
        raise Unsupported("dropout is random")
    if query.is_nested or query.is_meta or query.dtype == torch.float64:
        raise Unsupported("the tensors are nested, meta or float64")
    if out.numel() == 0 or key.numel() == 0:
        raise Unsupported("a tensor is empty")
    if torch.is_autocast_enabled(query.device.type):  # It casts the arguments on their way in.
        query, key, value = (tensor.to(out.dtype) for tensor in (query, key, value))
        if (
            attn_mask is not None
            and not hasattr(attn_mask, "variant")
            and attn_mask.is_floating_point()
        ):
            attn_mask = attn_mask.to(out.dtype)

    batch, (queries, keys) = tuple(out.shape[:-3]), (query.shape[-2], key.shape[-2])
    heads, key_heads, value_heads = (t.shape[-3] if t.ndim > 2 else 1 for t in (out, key, value))
    kv_heads = math.lcm(key_heads, value_heads)
    starts = range(math.prod(batch) + 1)
    fields = {} if attn_mask is None else _mask_fields(attn_mask, batch, queries, keys)
    if is_causal:
        fields |= {"causal": True, "causal_align": "top-left"}
    rules = "".join(f", {rule}" for rule in ("causal", "mask", "bias") if rule in fields)
    dtype = str(query.dtype).removeprefix("torch.")
    fields |= dict(
        op="attention",
        name=name,
        q=_by_token(query, batch, heads),
        k=_by_token(key, batch, kv_heads),
        v=_by_token(value, batch, kv_heads),
        out=_by_token(out, batch, heads),
        qo_indptr=[start * queries for start in starts],
        kv_indptr=[start * keys for start in starts],
        sm_scale=1 / math.sqrt(query.shape[-1]) if scale is None else scale,
        device=query.device,
        source=f"PyTorch {torch.__version__}",
    )
    return f"{dtype} {list(query.shape)}, {keys} keys{rules}", call_of(None, fields)
