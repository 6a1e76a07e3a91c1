"""What the worker calls: a user's function, or an adapter's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class KernelPath:
    """A function that asks for its inputs by name, and what it can be given.

    The lists are those of a LastbitCapability. An empty one leaves the choice to the signature.
    """

    run: Callable[..., object]
    profile: str = ""
    dtypes: str = ""
    kv_formats: str = ""
    heads: str = ""
    kv_heads: str = ""
    head_dims: str = ""
    page_sizes: str = ""
    features: str = "strides"
    source: str = f"PyTorch {torch.__version__}"  # The library and its version.
    # From an exception's text, what to say if every call fails. With none, the kernel is blamed.
    advice: Callable[[str], str] = lambda _: ""


@dataclass(frozen=True, kw_only=True)
class Restated:
    """A result that is to be judged against other operands than those of the call.

    Only the adapter of submissions may return one, and the command checks them.
    """

    out: object
    tensors: Mapping[str, torch.Tensor]  # These replace the queries, the cache and their scales.
    kv_format: str
    note: str


@dataclass(frozen=True, kw_only=True)
class Split:
    """A result for which the library chose to split the keys. The count goes into the case."""

    out: object
    count: int
