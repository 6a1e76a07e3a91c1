"""Calling a Python kernel and collecting what it returns."""

from __future__ import annotations

import contextlib
import mmap
import re
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from .buffers import POISON, Buffer, dtype_named, map_arena
from .function import Function, UsageError, find

Message = dict[str, Any]

# What a call on a huge cache may allocate. A kernel that copies such a cache whole then fails at
# once, and the case is skipped, instead of exhausting the machine.
_HEADROOM = 2 << 30


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


@contextlib.contextmanager
def _limited_memory() -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if used and before[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (int(used[1]) * 1024 + _HEADROOM, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _checked_dtype(result: object, buffer: Buffer) -> str:
    """The name of a returned output's dtype, if the output is what it should be."""
    name, layout = buffer.layout["name"], buffer.layout
    if not isinstance(result, torch.Tensor):
        raise UsageError(f"the kernel returned a {type(result).__name__} as '{name}', not a tensor")
    if list(result.shape) != layout["shape"]:
        raise UsageError(
            f"the kernel returned '{name}' with shape {list(result.shape)}; "
            f"expected {layout['shape']}"
        )
    for key in ("dtype", "other_dtype"):
        if result.dtype == dtype_named(layout[key]):
            return str(layout[key])
    raise UsageError(
        f"the kernel returned '{name}' with dtype {result.dtype}; expected {buffer.tensor.dtype}"
    )


class Kernel:
    def __init__(self, spec: str, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise UsageError("--device cuda was given, but PyTorch finds no GPU")
        self._target = find(spec)
        self._device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._run = Function(self._target)
        plan = getattr(self._target, "plan", None)
        self._plan = Function(plan) if callable(plan) else None

        self._arena: mmap.mmap | None = None
        self._buffers: list[Buffer] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captured: object = None  # What the function returned while it was being captured.
        self._earlier: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # Name, output, its bits.
        if self._device == "cpu":
            # Makes torch.empty give NaN, not the zeros of a fresh page, which hide unwritten rows.
            # The public setter would import the whole compiler.
            torch._C._set_deterministic_algorithms(True, warn_only=True)

    def describe(self) -> Message:
        functions = [self._run, self._plan] if self._plan else [self._run]
        parameters = list(dict.fromkeys(name for one in functions for name in one.parameters))
        required = {name for one in functions for name in one.required()}
        profile = getattr(self._target, "profile", "")
        graph = getattr(self._target, "graph", False) is True
        capability = {
            "memory": self._device,
            "parameters": ",".join(parameters),
            "defaulted": ",".join(name for name in parameters if name not in required),
            "features": "strides,graph" if graph else "strides",
            "profile": str(profile) if isinstance(profile, (str, Path)) else "",
        }
        reply: Message = {"status": "ok", "capabilities": [capability]}
        if self._device == "cuda":
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            reply.update(device=gpu.name, processor_count=gpu.multi_processor_count)
        return reply

    def call(self, request: Message) -> Message:
        if request["starts_sequence"]:
            self._earlier.clear()
        self._place(request)
        values = dict.fromkeys(request["absent"]) | request["attributes"]
        values.update((buffer.layout["name"], buffer.tensor) for buffer in self._buffers)
        huge = self._device == "cpu" and any(layout["sparse"] for layout in request["buffers"])
        with torch.no_grad(), _limited_memory() if huge else contextlib.nullcontext():
            returned = self._invoke(request, values)
            breaches = self._overwritten()
            outputs = self._collect(returned)
        for buffer in self._buffers:
            buffer.download()
        return {"status": "ok", "outputs": outputs, "breaches": breaches}

    def _place(self, request: Message) -> None:
        if request["reuse"]:
            for buffer, layout in zip(self._buffers, request["buffers"], strict=True):
                buffer.layout = layout
        else:
            self._buffers, self._graph, self._captured = [], None, None
            if self._arena is None or len(self._arena) != request["arena_size"]:
                self._arena = map_arena(request["arena_size"])
            self._buffers = [Buffer(one, self._arena, self._device) for one in request["buffers"]]
        self._upload()

    def _upload(self) -> None:
        for buffer in self._buffers:
            buffer.upload()
        self._synchronize()

    def _synchronize(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def _outputs(self) -> list[Buffer]:
        return [buffer for buffer in self._buffers if buffer.layout["is_output"]]

    def _invoke(self, request: Message, values: Mapping[str, Any]) -> object:
        if self._plan and request["replan"]:
            self._plan(values)
        if self._device == "cpu":
            return self._run(values)
        if request["graph"]:
            self._replay(values)
            returned = self._captured
        else:
            # The allocator hands these blocks to the kernel's own torch.empty.
            spares = [torch.empty_like(buffer.tensor) for buffer in self._outputs()]
            while spares:
                spares.pop().view(torch.uint8).fill_(POISON)
            self._synchronize()
            returned = self._run(values)
        self._synchronize()
        return returned

    def _replay(self, values: Mapping[str, Any]) -> None:
        if self._graph is None:
            self._run(values)  # As in a server, one plain call first compiles what is needed.
            self._synchronize()
            self._upload()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._captured = self._run(values)
        self._synchronize()
        self._graph.replay()

    def _overwritten(self) -> list[str]:
        names = {name for name, output, bits in self._earlier if not _bits(output).equal(bits)}
        if names:
            self._earlier.clear()
        return [f"The call overwrote the '{name}' that an earlier call returned." for name in names]

    def _collect(self, returned: object) -> dict[str, str]:
        """Puts the results into their buffers, and returns the dtype of each."""
        buffers = self._outputs()
        names = [buffer.layout["name"] for buffer in buffers]
        results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(results) > len(buffers):
            raise UsageError(
                f"the kernel returned {len(results)} values; expected ({', '.join(names)})"
            )
        results += [None] * (len(buffers) - len(results))
        outputs = {}
        for name, buffer, result in zip(names, buffers, results, strict=True):
            if result is None:
                if name in self._run.parameters:
                    outputs[name] = buffer.layout["dtype"]
                continue
            outputs[name] = _checked_dtype(result, buffer)
            ours = any(one.holds(result) for one in self._buffers)
            buffer.view(outputs[name]).copy_(result.clone() if ours else result)
            if not ours and self._graph is None:  # A graph always writes to the same tensors.
                self._earlier.append((name, result, _bits(result)))
        if names[0] not in outputs:
            raise UsageError(f"the kernel neither returned '{names[0]}' nor has such a parameter")
        return outputs
