"""Compares a mutant with its original on random calls. lastbit has no part in it.

The limits are several times what `generic` allows on such inputs, so `beyond` is sure, and
`close` needs reading.
"""

import ctypes as c
import mmap
import os
from pathlib import Path

import numpy as np
from calls import BF16, CALLS, E4M3, MARGIN, Call

COUNTS = {"mla": 400, "gqa": 1000}
OUT_LIMIT = 2**-4  # Of the row's largest output.
LSE_LIMIT = 0.03
OUTCOMES = ("same", "close", "beyond")

_TYPES = {np.float32: 1, np.float16: 2, BF16: 3, E4M3: 4, np.uint8: 8, np.int32: 10}


class _Tensor(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("data", c.c_void_p),
        ("host_data", c.c_void_p),
        ("dtype", c.c_int32),
        ("rank", c.c_int32),
        ("shape", c.c_int64 * 8),
        ("strides", c.c_int64 * 8),
    )


class _Attribute(c.Structure):
    _fields_ = (("name", c.c_char_p), ("text", c.c_char_p), ("number", c.c_double))


class _Call(c.Structure):
    _fields_ = (
        ("version", c.c_int32),
        ("capability", c.c_int32),
        ("op", c.c_char_p),
        ("tensors", c.POINTER(_Tensor)),
        ("tensor_count", c.c_size_t),
        ("attributes", c.POINTER(_Attribute)),
        ("attribute_count", c.c_size_t),
        ("workspace", c.c_void_p),
        ("workspace_size", c.c_size_t),
        ("stream", c.c_void_p),
        ("message", c.c_char_p),
        ("message_size", c.c_size_t),
    )


def _packed(call: Call) -> _Call:
    tensors = [
        _Tensor(
            name.encode(),
            tensor.ctypes.data,
            None,
            _TYPES[tensor.dtype.type],
            tensor.ndim,
            tensor.shape,
            tuple(stride // tensor.itemsize for stride in tensor.strides),
        )
        for name, tensor in call.tensors.items()
    ]
    attributes = [
        _Attribute(name.encode(), str(value).encode(), np.nan if isinstance(value, str) else value)
        for name, value in call.attributes.items()
    ]
    return _Call(
        tensors=(_Tensor * len(tensors))(*tensors),
        tensor_count=len(tensors),
        attributes=(_Attribute * len(attributes))(*attributes),
        attribute_count=len(attributes),
    )


def _has_whole_margins(output: np.ndarray) -> bool:
    assert output.base is not None
    return bool(output.base[:MARGIN].min() == output.base[-MARGIN:].min() == 0xFF)


def _difference(call: Call, out: np.ndarray, lse: np.ndarray) -> int:
    """An index into OUTCOMES. `out` and `lse` are the original's."""
    own_out, own_lse = call.tensors["out"], call.tensors["lse"]
    if own_out.tobytes() == out.tobytes() and own_lse.tobytes() == lse.tobytes():
        return 0
    wide = out.astype(np.float32)
    limit = OUT_LIMIT * np.abs(wide).max(-1, keepdims=True)
    # A sink may scale a row down to where only an absolute error counts. An empty row must be 0.
    limit += 1e-6 * np.isfinite(lse)[..., None] * ("sinks" in call.tensors)
    with np.errstate(all="ignore"):
        near = (np.abs(own_out.astype(np.float32) - wide) <= limit).all()
        marks_empty = (lse == -np.inf) & (own_lse == np.inf)
        near &= ((own_lse == lse) | marks_empty | (np.abs(own_lse - lse) <= LSE_LIMIT)).all()
    return 1 if near else 2


class Fuzzer:
    def __init__(self, kernel: str, original: Path) -> None:
        self._calls = [(call, _packed(call)) for call in map(CALLS[kernel], range(COUNTS[kernel]))]
        self._workspace = np.empty(64 << 20, np.uint8)
        self._answers = []
        library = c.CDLL(str(original))
        for call, packed in self._calls:
            assert self._run(library, call, packed)
            out, lse = call.tensors["out"].copy(), call.tensors["lse"].copy()
            assert np.isfinite(out.astype(np.float32)).all() and not np.isnan(lse).any()
            self._answers.append((out, lse))

    def _run(self, library: c.CDLL, call: Call, packed: _Call) -> bool:
        """Returns whether the kernel kept within its outputs and its workspace."""
        size = c.c_size_t()
        library.lastbit_kernel_workspace_size(c.byref(packed), c.byref(size))
        if size.value >= 2**63:
            return False
        if size.value + 2 * MARGIN > len(
            self._workspace
        ):  # Too much is no fault, if there is room.
            self._workspace = np.frombuffer(mmap.mmap(-1, size.value + 2 * MARGIN), np.uint8)
        room = self._workspace[: min(size.value + 2 * MARGIN, 64 << 20)]
        outputs = [call.tensors["out"], call.tensors["lse"], room]
        for output in outputs:
            output.view(np.uint8)[...] = 0xFF
        packed.workspace = room.ctypes.data + MARGIN
        library.lastbit_kernel_run(c.byref(packed))
        return room[:MARGIN].min() == room[MARGIN + size.value :].min(initial=0xFF) == 0xFF and all(
            map(_has_whole_margins, outputs[:2])
        )

    def _compare(self, mutant: Path) -> int:
        library = c.CDLL(str(mutant))
        worst = 0
        for (call, packed), answer in zip(self._calls, self._answers, strict=True):
            worst = max(
                worst, _difference(call, *answer) if self._run(library, call, packed) else 2
            )
            if worst == 2:
                break
        return worst

    def outcome(self, mutant: Path) -> str:
        """One of OUTCOMES. A crash or a hang is `beyond`."""
        child = os.fork()
        if child == 0:
            status = 2
            try:
                os.close(2)  # The C library's last words.
                status = self._compare(mutant)
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return OUTCOMES[status if status in (0, 1) else 2]
