"""Between the user's tensors and the engine's, by way of NumPy views that copy nothing."""

import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lastbit._extension import core
from lastbit._worker.dtypes import OF_TORCH, TYPE_NAMES

Array: TypeAlias = NDArray[Any]

# A PyTorch tensor on any device, a NumPy array, or a number or list. PyTorch is optional, so its
# type cannot be named.
TensorLike: TypeAlias = Any

# NumPy has no type for a byte that holds two e2m1 codes.
_E2M1_PAIRS = np.dtype([("e2m1x2", np.uint8)])

_DTYPES = {
    own: _E2M1_PAIRS if own == "F4" else np.dtype(getattr(ml_dtypes, name, name))
    for own, name in TYPE_NAMES.items()
}
_OF_NUMPY = {dtype: own for own, dtype in _DTYPES.items()}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def is_on_device(value: TensorLike) -> bool:
    return is_torch(value) and value.device.type != "cpu"


def _torch_type(name: str, tensor: Any) -> str:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise TypeError(f"'{name}' must be a dense tensor with data, not sparse, nested or meta")
    if str(tensor.dtype) not in OF_TORCH:
        raise TypeError(f"'{name}' has dtype {tensor.dtype}, which lastbit does not take")
    return OF_TORCH[str(tensor.dtype)]


def _codes(tensor: Any) -> Any:
    """As integers, for which every device has every operation, and which NumPy can view."""
    integers = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    return tensor.detach().resolve_conj().resolve_neg().view(integers)


def _from_python(name: str, value: object) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"'{name}' cannot be read as an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"'{name}' must be a tensor, an array or numbers, not {value!r:.60}")
    if isinstance(value, list | tuple) and array.size == 0:
        return array.astype(np.int32)
    return array


def _packed(name: str, unpacked: Array) -> Array:
    if unpacked.ndim == 0 or unpacked.shape[-1] % 2:
        raise ValueError(f"'{name}' holds e2m1 values, so its last axis must have an even size")
    codes = unpacked.view(np.uint8) & 0xF
    return (codes[..., 0::2] | codes[..., 1::2] << 4).view(_E2M1_PAIRS)


def to_array(name: str, value: TensorLike, rows: list[int] | None = None) -> Array:
    """A view of `value` if it is in host memory. `rows` are picked on its own device.

    A PyTorch tensor stays resizable, so its view must not outlast the user's call. See `to_keep`.
    """
    if is_torch(value):
        dtype, codes = _DTYPES[_torch_type(name, value)], _codes(value)
        if rows is not None:
            codes = codes[sys.modules["torch"].tensor(rows, dtype=sys.modules["torch"].long)]
        codes = codes.as_strided(codes.shape, codes.stride())  # Checks that its storage is there.
        return np.from_dlpack(codes.cpu()).view(dtype)
    array = _from_python(name, value)
    if rows is not None:
        array = array[rows]
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype == ml_dtypes.float4_e2m1fn:
        array = _packed(name, array)
    if array.dtype not in _OF_NUMPY:
        raise TypeError(f"'{name}' has dtype {array.dtype}, which lastbit does not take")
    if any(stride % array.itemsize for stride in array.strides):  # A field of a record array.
        array = array.copy()
    return array


def to_keep(name: str, value: TensorLike) -> TensorLike:
    """An array, or a PyTorch tensor on the CPU, which follows its storage if that is resized."""
    if not is_torch(value) or is_on_device(value):
        return to_array(name, value)
    _torch_type(name, value)
    return value.detach()


def to_lasting_array(name: str, kept: TensorLike) -> Array:
    """A view for the user. As after `Tensor.numpy`, PyTorch then refuses to move the memory."""
    array = to_array(name, kept)
    return _codes(kept).numpy().view(array.dtype) if is_torch(kept) else array


def to_engine(array: Array) -> Any:
    strides = [stride // array.itemsize for stride in array.strides]
    return core.Tensor(_OF_NUMPY[array.dtype], array.shape, strides, array.ctypes.data, array)


def lent(name: str, tensor: Any) -> Any:
    """A PyTorch tensor where it lies, on any device. It must not outlast the user's call."""
    dtype = _torch_type(name, tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = _codes(tensor)
    shape, strides = tuple(tensor.shape), tensor.stride()
    last = tensor.storage_offset() + sum(
        (n - 1) * step for n, step in zip(shape, strides, strict=True)
    )
    if 0 not in shape and last * tensor.element_size() >= tensor.untyped_storage().nbytes():
        raise ValueError(f"'{name}' reaches beyond its storage, which has been resized or freed")
    return core.Tensor(dtype, shape, strides, tensor.data_ptr(), tensor)


def outline(name: str, value: TensorLike) -> Any:
    """The type, shape and strides of a tensor on any device. The engine must not read its data."""
    if is_torch(value):
        return core.Tensor(_torch_type(name, value), tuple(value.shape), value.stride(), 0, None)
    return to_engine(to_array(name, value))


class _Memory:
    """Lends an engine's tensor to NumPy, which keeps it alive."""

    def __init__(self, tensor: Any, interface: dict[str, object]) -> None:
        self.tensor = tensor
        self.__array_interface__ = interface


def from_engine(tensor: Any, *, writable: bool) -> Array:
    own, shape, strides, address = tensor.layout()
    dtype = _DTYPES[own]
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "typestr": f"<u{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
        "data": (address, not writable),
    }
    return np.asarray(_Memory(tensor, interface)).view(dtype)


def to_torch(array: Array, device: object) -> Any:
    """Shares the memory of `array`, which must be writable, if `device` is the CPU."""
    import torch

    dtype = getattr(torch, TYPE_NAMES[_OF_NUMPY[array.dtype]])
    return torch.from_numpy(array.view(f"i{array.itemsize}")).to(device).view(dtype)


def like(original: TensorLike, tensor: Any) -> TensorLike:
    """An engine's new tensor as the kind of thing that `original` is."""
    array = from_engine(tensor, writable=True)
    return to_torch(array, original.device) if is_torch(original) else array
