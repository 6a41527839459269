"""DLPack capsules, read and written with ctypes."""

import ctypes
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from fusewright.dtypes import BF16, SUPPORTED, Array, DType, as_dtype
from fusewright.errors import InputError

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}  # The keys are NumPy's kinds, in which bfloat16 is "V".
_TYPES = {(_CODES[x.kind], 8 * x.itemsize): x for x in SUPPORTED if isinstance(x, np.dtype)}
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: Any) -> DLTensor:
    """Valid while the capsule lives. It is never marked as consumed, so dropping it releases the array."""
    return DLTensor.from_address(_contents(capsule, b"dltensor"))


@cache
def stream_query(kind: type) -> Callable[[int], int] | None:
    """Find how to ask an array's library for its current CUDA stream on a device, if it offers DLPack's C table."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    table = (ctypes.c_size_t * 7).from_address(_contents(capsule, b"dlpack_exchange_api"))
    if table[0] & 0xFFFFFFFF != 1:  # The table starts with its major version.
        return None
    current = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t))(table[6])

    def query(device: int) -> int:
        current(CUDA, device, stream := ctypes.c_size_t())
        return stream.value

    return query


def element_type(tensor: DLTensor) -> DType:
    key = tensor.type_code, tensor.bits
    dtype = as_dtype(BF16) if key == (_CODES["V"], 16) else _TYPES.get(key)
    if dtype is None or tensor.lanes != 1:
        raise InputError(f"its element type (DLPack code {tensor.type_code}, {tensor.bits} bits) is not implemented")
    return dtype


def array_at(address: int, shape: tuple[int, ...], dtype: DType, owner: Any, strides: Any = None) -> Array:
    """Return an array of unsigned integers of the size of `dtype`, over memory that `owner` holds."""
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "typestr": f"u{dtype.itemsize}",
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def host_array(array: Any) -> Array:
    """Unlike `numpy.from_dlpack`, this knows bfloat16."""
    capsule = array.__dlpack__()
    tensor = tensor_in(capsule)
    dtype, shape = element_type(tensor), tuple(tensor.shape[: tensor.rank])
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.rank]) if tensor.strides else None
    return array_at(tensor.data + tensor.byte_offset, shape, dtype, capsule, strides).view(dtype)


def capsule_for(address: int, shape: tuple[int, ...], dtype: DType, device: tuple[int, int], owner: Any) -> Any:
    """NumPy builds the capsule, without touching the memory, and so supplies a deleter that any thread may call."""
    capsule = array_at(address, shape, dtype, owner).__dlpack__()
    tensor = tensor_in(capsule)
    (tensor.device_type, tensor.device_id), tensor.type_code = device, _CODES[dtype.kind]
    return capsule
