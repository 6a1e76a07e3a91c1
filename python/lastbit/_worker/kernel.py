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

from .buffers import POISON, Buffer, bits_of, dtype_named, hand_back, map_arena
from .function import Function, UsageError
from .load import load_paths
from .path import KernelPath, Restated, Split

Message = dict[str, Any]

# What a call on a huge cache may allocate. A kernel that copies such a cache whole then fails at
# once, and the case is skipped, instead of exhausting the machine.
_HEADROOM = 2 << 30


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


class _Callee:
    """A path's functions."""

    def __init__(self, path: KernelPath) -> None:
        self.path = path
        self.run = Function(path.run)
        plan = getattr(path.run, "plan", None)
        self.plan = Function(plan) if callable(plan) else None

    def capability(self, device: str) -> Message:
        functions = [self.run, self.plan] if self.plan else [self.run]
        parameters = list(dict.fromkeys(name for one in functions for name in one.parameters))
        required = {name for one in functions for name in one.required()}
        limits = ("dtypes", "kv_formats", "heads", "kv_heads", "head_dims", "page_sizes")
        stated = (*limits, "features", "profile", "source")
        return {
            "memory": device,
            "parameters": ",".join(parameters),
            "defaulted": ",".join(name for name in parameters if name not in required),
        } | {key: getattr(self.path, key) for key in stated}


class Kernel:
    def __init__(self, spec: str, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise UsageError("--device cuda was given, but PyTorch finds no GPU")
        self._device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._callees = [_Callee(path) for path in load_paths(spec, self._device)]
        self._callee = self._callees[0]  # That of the current call.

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
        capabilities = [callee.capability(self._device) for callee in self._callees]
        reply: Message = {"status": "ok", "capabilities": capabilities}
        if self._device == "cuda":
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            reply.update(device=gpu.name, processor_count=gpu.multi_processor_count)
        return reply

    def advice(self, error: BaseException) -> str:
        return self._callee.path.advice(str(error))

    def call(self, request: Message) -> Message:
        if request["starts_sequence"]:
            self._earlier.clear()
        self._callee = self._callees[request["capability"]]
        self._place(request)
        values = dict.fromkeys(request["absent"]) | request["attributes"]
        values.update((buffer.layout["name"], buffer.tensor) for buffer in self._buffers)
        huge = self._device == "cpu" and any(layout["sparse"] for layout in request["buffers"])
        reply: Message = {"status": "ok"}
        with torch.no_grad(), _limited_memory() if huge else contextlib.nullcontext():
            returned = self._invoke(request, values)
            reply["breaches"] = [["result-overwritten", text] for text in self._overwritten()]
            if isinstance(returned, Restated) and request["spare"] > 0:
                assert self._arena is not None
                reply["restated"] = hand_back(returned.tensors, self._arena, request["spare"])
                reply["restated_kv_format"] = returned.kv_format
                reply["notes"] = [returned.note]
                returned = returned.out
            if isinstance(returned, Split):
                reply["num_kv_splits"] = returned.count
                returned = returned.out
            reply["outputs"] = self._collect(returned)
        for buffer in self._buffers:
            buffer.download()
        return reply

    def _place(self, request: Message) -> None:
        if request["reuse"]:
            for buffer, layout in zip(self._buffers, request["buffers"], strict=True):
                buffer.layout = layout
        else:
            was_huge = any(buffer.layout["sparse"] for buffer in self._buffers)
            self._buffers, self._graph, self._captured = [], None, None
            if was_huge and self._device == "cuda":
                torch.cuda.empty_cache()  # Other processes may share the GPU.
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
        if self._callee.plan and request["replan"]:
            self._callee.plan(values)
        if self._device == "cpu":
            return self._callee.run(values)
        if request["graph"]:
            self._replay(values)
            returned = self._captured
        else:
            # The allocator hands these blocks to the kernel's own torch.empty.
            spares = [torch.empty_like(buffer.tensor) for buffer in self._outputs()]
            while spares:
                spares.pop().view(torch.uint8).fill_(POISON)
            self._synchronize()
            returned = self._callee.run(values)
        self._synchronize()
        return returned

    def _replay(self, values: Mapping[str, Any]) -> None:
        if self._graph is None:
            # As in a server, one plain call first compiles what is needed.
            self._callee.run(values)
            self._synchronize()
            self._upload()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._captured = self._callee.run(values)
        self._synchronize()
        self._graph.replay()

    def _overwritten(self) -> list[str]:
        names = {name for name, output, bits in self._earlier if not bits_of(output).equal(bits)}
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
                if name in self._callee.run.parameters:
                    outputs[name] = buffer.layout["dtype"]
                continue
            outputs[name] = _checked_dtype(result, buffer)
            ours = any(one.holds(result) for one in self._buffers)
            buffer.view(outputs[name]).copy_(result.clone() if ours else result)
            if not ours and self._graph is None:  # A graph always writes to the same tensors.
                self._earlier.append((name, result, bits_of(result)))
        if names[0] not in outputs:
            raise UsageError(f"the kernel neither returned '{names[0]}' nor has such a parameter")
        return outputs
