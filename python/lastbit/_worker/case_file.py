"""Handing tensors back to the command, as a case file."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from typing import IO

import torch

from .buffers import bits_of, name_of


class UnnamedFile:
    """It holds the latest case, and goes with the process."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def write(self, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
        """Returns the path by which the command reads it."""
        header: dict[str, object] = {"__metadata__": dict(metadata)}
        data = bytearray(sum(tensor.nbytes for tensor in tensors.values()))
        start = 0
        for name, tensor in sorted(tensors.items(), key=lambda entry: -entry[1].element_size()):
            end = start + tensor.nbytes
            torch.frombuffer(data, dtype=torch.uint8)[start:end] = bits_of(tensor)
            header[name] = {
                "dtype": name_of(tensor.dtype),
                "shape": list(tensor.shape),
                "data_offsets": [start, end],
            }
            start = end
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)

        # The command may still have the one before mapped, so that is not written again.
        if self._file is not None:
            self._file.close()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.writelines([len(text).to_bytes(8, "little"), text, data])
        self._file.flush()
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
