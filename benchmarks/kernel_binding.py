"""Calls a library that implements lastbit/kernel.h on PyTorch tensors."""

import ctypes
import math
from collections.abc import Mapping

import torch

_MAX_RANK = 8
_UNSUPPORTED = 1
_DTYPES = {
    torch.float32: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.float8_e4m3fn: 4,
    torch.float8_e4m3fnuz: 5,
    torch.uint8: 8,
    torch.int32: 10,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("host_data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * _MAX_RANK),
        ("strides", ctypes.c_int64 * _MAX_RANK),
    )


class _Attribute(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("text", ctypes.c_char_p), ("number", ctypes.c_double))


class _Call(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_int32),
        ("capability", ctypes.c_int32),
        ("op", ctypes.c_char_p),
        ("tensors", ctypes.POINTER(_Tensor)),
        ("tensor_count", ctypes.c_size_t),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_size_t),
        ("workspace", ctypes.c_void_p),
        ("workspace_size", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("message", ctypes.c_char_p),
        ("message_size", ctypes.c_size_t),
    )


def _describe(name: str, tensor: torch.Tensor) -> _Tensor:
    described = _Tensor(name.encode(), tensor.data_ptr(), None, _DTYPES[tensor.dtype], tensor.dim())
    described.shape[: tensor.dim()] = tensor.shape
    described.strides[: tensor.dim()] = tensor.stride()
    return described


class BoundCall:
    """One planned call of `mla_attention`. Integer tensors must be packed."""

    def __init__(
        self,
        library: ctypes.CDLL,
        tensors: Mapping[str, torch.Tensor],
        attributes: Mapping[str, str | float],
    ) -> None:
        self._library = library
        self._tensors = dict(tensors)
        self._message = ctypes.create_string_buffer(512)
        described = [_describe(name, tensor) for name, tensor in tensors.items()]
        scalars = [
            _Attribute(name.encode(), value.encode(), math.nan)
            if isinstance(value, str)
            else _Attribute(name.encode(), str(value).lower().encode(), value)
            for name, value in attributes.items()
        ]
        self._call = _Call(
            version=1,
            op=b"mla_attention",
            tensors=(_Tensor * len(described))(*described),
            tensor_count=len(described),
            attributes=(_Attribute * len(scalars))(*scalars),
            attribute_count=len(scalars),
            message=ctypes.cast(self._message, ctypes.c_char_p),
            message_size=len(self._message),
        )
        size = ctypes.c_size_t()
        self._prepare("lastbit_kernel_workspace_size", ctypes.byref(size))
        self._workspace = tensors["q"].new_full((size.value,), 0xFF, dtype=torch.uint8)
        self._call.workspace = self._workspace.data_ptr()
        self._call.workspace_size = size.value
        self.plan()

    def plan(self) -> None:
        """Plans again, after integer inputs have changed in place."""
        self._prepare("lastbit_kernel_plan")

    def run(self) -> None:
        """Queues the kernel on PyTorch's current stream."""
        self._invoke("lastbit_kernel_run")

    def _prepare(self, function: str, *arguments: object) -> None:
        if not hasattr(self._library, function):
            return
        copies = {
            index: tensor.cpu()
            for index, tensor in enumerate(self._tensors.values())
            if tensor.dtype == torch.int32
        }
        for index, copy in copies.items():
            self._call.tensors[index].host_data = copy.data_ptr()
        self._invoke(function, *arguments)
        for index in copies:
            self._call.tensors[index].host_data = None

    def _invoke(self, function: str, *arguments: object) -> None:
        if self._tensors["q"].is_cuda:
            self._call.stream = torch.cuda.current_stream().cuda_stream
        status = getattr(self._library, function)(ctypes.byref(self._call), *arguments)
        if status == _UNSUPPORTED:
            raise NotImplementedError(self._message.value.decode())
        if status != 0:
            raise RuntimeError(self._message.value.decode())
