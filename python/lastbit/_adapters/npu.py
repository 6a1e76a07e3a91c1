"""What the Ascend adapters share.

The worker's tensors are on the CPU. Each call copies them to the NPU, and its results back.
"""

from __future__ import annotations

from typing import Any

import torch

from .._worker.function import UsageError

ROPE_WIDTH = 64


class OnNpu:
    def __init__(self, torch_npu: Any) -> None:
        self._torch_npu = torch_npu
        npu = getattr(torch, "npu", None)
        if npu is not None and not npu.is_available():
            raise UsageError(
                "torch_npu finds no NPU: check the driver, and source CANN's set_env.sh"
            )
        self._device = None if npu is None else "npu"

    def _put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device).contiguous()


def in_nz(matrices: torch.Tensor, columns: int) -> torch.Tensor:
    """From [...,rows,width] to [...,width / columns,rows,columns]."""
    return matrices.unflatten(-1, (-1, columns)).transpose(-3, -2)
