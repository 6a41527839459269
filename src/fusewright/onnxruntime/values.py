"""`OrtValue`: an array on the host or on a CUDA device."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.api.jit import Jitted, jit
from fusewright.devices import dlpack, open_device
from fusewright.devices.base import DeviceArray
from fusewright.dtypes import Array, DType, as_dtype
from fusewright.frontends.onnx.tensors import ELEMENT_TYPES, element_type
from fusewright.onnxruntime.errors import InvalidArgument

_C_NAMES = {"float32": "float", "float64": "double"}


def type_name(dtype: DType | str) -> str:
    return f"tensor({_C_NAMES.get(str(dtype), dtype)})"


def dtype_of(kind: Any) -> DType:
    """Take a NumPy type, or ONNX's number for one."""
    return element_type(kind) if isinstance(kind, int) else as_dtype(kind)


class TypeHelper:
    """What optimum imports from `onnxruntime.transformers.io_binding_helper`."""

    @staticmethod
    def ort_type_to_numpy_type(name: str) -> type:
        for dtype in ELEMENT_TYPES.values():
            if type_name(dtype) == name:
                return as_dtype(dtype).type
        raise ValueError(f"{name} is not the type of a tensor of numbers")

    @staticmethod
    def ort_type_to_torch_type(name: str) -> Any:
        import torch

        return getattr(torch, np.dtype(TypeHelper.ort_type_to_numpy_type(name)).name)


@dataclass(frozen=True)
class _CudaMemory:
    """Memory that the caller holds, and knows only by its address."""

    address: int
    shape: tuple[int, ...]
    dtype: DType
    number: int

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.number

    def __dlpack__(self, **_: Any) -> Any:
        return dlpack.capsule_for(self.address, self.shape, self.dtype, self.__dlpack_device__(), self)


def _is_host(device_type: str) -> bool:
    if device_type not in ("cpu", "cuda"):
        raise InvalidArgument(f"an array is on 'cpu' or on 'cuda', not on {device_type!r}")
    return device_type == "cpu"


@functools.cache
def _copier(device: str) -> Jitted:
    return jit(lambda x: x, device=device)


class OrtValue:
    def __init__(self, array: Any) -> None:
        self.array = array  # This is NumPy's, or any array on a CUDA device that DLPack can share.

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        if _is_host(device_type):
            return cls(numpy_obj)
        return cls(open_device(f"cuda:{device_id}").send(np.asarray(numpy_obj, order="C"), None))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Any, element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_of(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(dlpack.host_array(data) if data.__dlpack_device__()[0] == dlpack.CPU else data)

    @classmethod
    def at(cls, address: int, shape: Any, element_type: Any, device_type: str, device_id: int) -> OrtValue:
        sizes, dtype = tuple(map(int, shape)), dtype_of(element_type)
        if 0 in sizes:  # An empty array may have no address.
            return cls.ortvalue_from_shape_and_type(sizes, dtype, device_type, device_id)
        if not address:
            raise InvalidArgument(f"an array of shape {list(sizes)} cannot lie at address 0")
        if _is_host(device_type):
            return cls(dlpack.array_at(address, sizes, dtype, None).view(dtype))
        return cls(_CudaMemory(address, sizes, dtype, device_id))

    @property
    def device(self) -> str:
        return "cpu" if isinstance(self.array, np.ndarray) else f"cuda:{self.array.__dlpack_device__()[1]}"

    def _located(self) -> Array | DeviceArray:
        return self.array if self.device == "cpu" else open_device(self.device).adopt(self.array, None)

    def numpy(self) -> Array:
        array = self._located()
        return array.home.download(array, None) if isinstance(array, DeviceArray) else array

    def update_inplace(self, data: Array | OrtValue) -> None:
        source = data if isinstance(data, OrtValue) else OrtValue(data)
        if (source.shape(), source.data_type()) != (self.shape(), self.data_type()):
            raise InvalidArgument(f"{source.data_type()}{source.shape()} does not fit {self.data_type()}{self.shape()}")
        if self.device == "cpu":
            self.array[...] = source.numpy()
        else:
            _copier(self.device).model(source.array).run({"x0": source.array}, out={"y0": self.array})

    def data_ptr(self) -> int:
        array = self._located()
        return array.span[1] if isinstance(array, DeviceArray) else int(array.ctypes.data)

    def device_name(self) -> str:
        return self.device.partition(":")[0]

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def data_type(self) -> str:
        return type_name(self._located().dtype)

    def element_type(self) -> int:
        return next(code for code, dtype in ELEMENT_TYPES.items() if type_name(dtype) == self.data_type())

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()
