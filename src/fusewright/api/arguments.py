"""Checking the arguments of `Model.run`, and converting what may be converted."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any, TypeGuard

import numpy as np

from fusewright.devices import dlpack
from fusewright.devices.base import Argument, Device, DeviceArray
from fusewright.dtypes import BOOL, F64, Array, DType, is_float, is_integer, limits
from fusewright.errors import InputError, ModelError
from fusewright.runtime.arguments import Arguments
from fusewright.runtime.source import Source, TensorInfo


def checked(source: Source, device: Device, inputs: Any, out: Any, workspace: Any, stream: Any) -> Arguments:
    """The sizes of `out` and of the workspace are left to check, since only compiling tells what they must be."""
    check_names(inputs, source.inputs)
    arrays = {name: as_input(name, inputs[name], info.dtype, device, stream) for name, info in source.inputs.items()}
    check_shapes([array.shape for array in arrays.values()], source.inputs)
    if out is None and workspace is None:
        return Arguments(arrays, {}, None, stream)
    check_names({} if out is None else out, source.outputs, "out", partial=True)
    own = {name: _as_own(f"out[{name!r}]", array, device, stream) for name, array in (out or {}).items()}
    written = {f"out[{name!r}]": array for name, array in own.items()}
    if workspace is not None:
        workspace = written["the workspace"] = _as_own("the workspace", workspace, device, stream)
    _check_apart(written, {f"input {name!r}": array for name, array in arrays.items()})
    return Arguments(arrays, own, workspace, stream)


def is_whole(number: object) -> TypeGuard[int]:
    return isinstance(number, int | np.integer) and not isinstance(number, bool)


def check_names(given: Any, expected: Mapping[str, TensorInfo], what: str = "inputs", partial: bool = False) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"{what} is a {type(given).__name__}; pass a dict with the keys {list(expected)}")
    missing = [] if partial else [name for name in expected if name not in given]
    unknown = [name for name in given if name not in expected]
    if missing or unknown:
        faults = [f"{label} {names}" for label, names in (("lacks", missing), ("has the unknown", unknown)) if names]
        raise InputError(f"{what} {' and '.join(faults)}; the model's names are {list(expected)}")


def check_shapes(shapes: Sequence[tuple[int, ...]], expected: Mapping[str, TensorInfo]) -> None:
    for shape, (name, info) in zip(shapes, expected.items()):
        if info.shape is not None and (
            len(shape) != len(info.shape) or any(isinstance(n, int) and n != m for n, m in zip(info.shape, shape))
        ):
            raise InputError(f"input {name!r} has shape {list(shape)}; expected {list(info.shape)}")


def _clash(shapes: Sequence[tuple[int, ...]], expected: Mapping[str, TensorInfo]) -> str | None:
    """Describes two sizes that differ although they have one name."""
    symbols: dict[str, tuple[int, str]] = {}
    for shape, (name, info) in zip(shapes, expected.items()):
        for symbol, size in zip(info.shape or (), shape):
            if isinstance(symbol, str) and (first := symbols.setdefault(symbol, (size, name)))[0] != size:
                return f"size {symbol!r} is {first[0]} in input {first[1]!r} but {size} in input {name!r}"
    return None


@contextmanager
def minding_names(shapes: Sequence[tuple[int, ...]], inputs: Mapping[str, TensorInfo], bind: bool) -> Iterator[None]:
    """Around a call: sizes of one name must be equal if names `bind`, and otherwise wherever the graph needs."""
    if bind and (clash := _clash(shapes, inputs)):
        raise InputError(clash)
    try:
        yield
    except ModelError as error:
        if clash := _clash(shapes, inputs):
            raise InputError(f"{clash}, which the model does not allow: {error}") from None
        raise


def all_shapes(given: Mapping[str, Sequence[int]], expected: Mapping[str, TensorInfo]) -> list[tuple[int, ...]]:
    """Return the shape of every input. One that is not given must follow from those that are."""
    check_names(given, expected, "shapes", partial=True)
    for name, shape in given.items():
        if not (isinstance(shape, Iterable) and all(isinstance(n, int | np.integer) and n >= 0 for n in shape)):
            raise InputError(f"the shape of input {name!r} is {shape}; its sizes must be whole numbers, in a tuple")
    sizes = {n: m for name, shape in given.items() for n, m in zip(expected[name].shape or (), shape)}
    shapes = []
    for name, info in expected.items():
        if name not in given and (info.shape is None or any(isinstance(n, str) and n not in sizes for n in info.shape)):
            raise InputError(f"input {name!r} has the open shape {info.shape}; say which shape is meant")
        shape = given[name] if name in given else [sizes[n] if isinstance(n, str) else n for n in info.shape or ()]
        shapes.append(tuple(map(int, shape)))
    check_shapes(shapes, expected)
    return shapes


def _locate(array: Any, device: Device, stream: Any) -> Argument | None:
    """Return an array without a copy, wherever it lives; None for anything else."""
    if isinstance(array, np.ndarray):
        return array
    if type(array).__module__.startswith("pyopencl"):
        return device.adopt(array, stream)
    if not hasattr(array, "__dlpack_device__"):
        return None
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        kind, _ = array.__dlpack_device__()
    except (BufferError, TypeError, ValueError) as error:
        raise InputError(f"it cannot be shared through DLPack: {error}") from None
    if kind not in (dlpack.CPU, dlpack.CUDA_HOST):
        return device.adopt(array, stream)
    try:
        return dlpack.host_array(array)
    except BufferError as error:
        raise InputError(f"it cannot be shared through DLPack: {error}") from None


def as_input(name: str, given: Any, dtype: DType, device: Device, stream: Any) -> Argument:
    if type(given) is np.ndarray and given.dtype is dtype and (flags := given.flags).c_contiguous and flags.aligned:
        return given
    try:
        array = _locate(given, device, stream)
        if not isinstance(array, DeviceArray):
            return on_host_as(given if array is None else array, dtype)
        if array.dtype != dtype:
            raise InputError(f"it is {array.dtype}; expected {dtype}, and arrays on a GPU are not converted")
        return array
    except InputError as error:
        raise InputError(f"input {name!r}: {error}") from None


def on_host_as(given: Any, dtype: DType) -> Array:
    """Return an array or nested lists as a contiguous array of this type, if that loses nothing but precision."""
    return _converted(given if isinstance(given, np.ndarray) else _from_lists(given, dtype), dtype)


def _from_lists(given: Any, dtype: DType) -> Array:
    try:
        array = np.asarray(given)
    except (RuntimeError, TypeError, ValueError) as error:  # PyTorch raises a RuntimeError.
        raise InputError(f"it is not an array: {error}") from None
    if array.dtype == object and all(type(element) is int for element in array.flat):
        raise InputError(f"its values do not fit {dtype}")
    # In Python, [1, 2] is as good a list of floats as [1, 2.5] is.
    if is_float(dtype) and is_integer(array.dtype) and not isinstance(given, np.generic):
        return array.astype(F64)
    return array if array.size else array.astype(dtype)  # An empty list has no kind of its own.


def _converted(array: Array, dtype: DType) -> Array:
    if type(array) is np.ndarray and array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise InputError("it has masked elements; fill them first")
    found = array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else array.dtype
    if found != dtype:
        if not (is_float(found) and is_float(dtype)) and not (is_integer(found) and is_integer(dtype)):
            kind = "floats" if is_float(dtype) else "booleans" if dtype == BOOL else "integers"
            raise InputError(f"it is {found}; expected {dtype}, or {kind} of another width")
        least, greatest = limits(dtype)
        if is_integer(dtype) and array.size and not (least <= int(array.min()) and int(array.max()) <= greatest):
            raise InputError(f"its values, from {array.min()} to {array.max()}, do not fit {dtype}")
    try:
        with np.errstate(over="raise"):
            return np.require(array, dtype, ("C", "A", "E"))
    except FloatingPointError:
        raise InputError(f"its values do not fit {dtype}") from None


def _as_own(label: str, given: Any, device: Device, stream: Any) -> Argument:
    """Check memory of the caller's that the model writes to."""
    try:
        array = _locate(given, device, stream)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    if array is None or (isinstance(array, np.ndarray) and not array.flags.writeable):
        raise InputError(f"{label} must be a writable array")
    if _overlaps_itself(array):
        raise InputError(f"{label} is a view whose elements overlap; give each a place of its own")
    return array


def _overlaps_itself(array: Argument) -> bool:
    """From the shortest stride up, each must step over all that the axes before it cover."""
    if isinstance(array, np.ndarray):
        steps, covered = () if array.flags.c_contiguous else array.strides, array.itemsize
    else:
        steps, covered = array.strides.steps if array.strides else (), 1
    for step, extent in sorted((abs(step), extent) for step, extent in zip(steps, array.shape) if extent > 1):
        if step < covered:
            return True
        covered += step * (extent - 1)
    return False


def _check_apart(written: Mapping[str, Argument], read: Mapping[str, Argument]) -> None:
    pairs = [*combinations(written.items(), 2), *((a, b) for a in written.items() for b in read.items())]
    for (first, a), (second, b) in pairs:
        if _overlap(a, b):
            raise InputError(f"{first} overlaps {second}; give it memory of its own")


def _overlap(a: Argument, b: Argument) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return a.span[0] == b.span[0] and max(a.span[1], b.span[1]) < min(a.span[2], b.span[2])
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and bool(np.shares_memory(a, b))
