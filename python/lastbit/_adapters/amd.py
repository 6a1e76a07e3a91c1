"""What differs between AMD's GPUs."""

from __future__ import annotations

import torch


def gpu_architecture(device: str) -> str:
    """Either gfx942, or gfx950, whose formats are also those of NVIDIA's GPUs and the CPU."""
    if device == "cpu":
        return "gfx950"
    name = getattr(torch.cuda.get_device_properties(torch.cuda.current_device()), "gcnArchName", "")
    return "gfx942" if name.startswith("gfx942") else "gfx950"


def fp8_of(architecture: str) -> torch.dtype:
    return torch.float8_e4m3fnuz if architecture == "gfx942" else torch.float8_e4m3fn
