"""Element types. They are NumPy's, with bfloat16 from ml_dtypes."""

from functools import cache
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np

from fusewright.errors import ModelError, UnsupportedError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]
Entry = TypeVar("Entry")

BOOL: DType = np.dtype(np.bool_)
I8, I16, I32, I64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
# Importing ml_dtypes takes longer than starting most models. So this is only a name, which NumPy lets compare equal to
# the type. `as_dtype(BF16)` is the type itself.
BF16: Final = "bfloat16"
F8: Final = "float8_e4m3fn"  # Only the operands of GEMMs have this type, and only the compiler makes them.

FLOAT8_GREATEST = 448.0
FLOAT16_OVERFLOW = 65520.0  # From here on, a number rounds to infinity.

HALVES = F16, BF16
FLOATS = F32, F64, *HALVES
SUPPORTED = BOOL, I8, I16, I32, I64, U8, U16, U32, U64, *FLOATS


class ByType(dict[DType | str, Entry]):
    """A table that has BF16 among its keys: the type equals its name, but hashes differently."""

    def __missing__(self, dtype: DType) -> Entry:
        return self[next(key for key in self if key == dtype)]


def as_dtype(spec: Any, internal: bool = False) -> DType:
    """The element type that a name or a NumPy type stands for."""
    if isinstance(spec, str) and spec in (BF16, F8):
        import ml_dtypes  # noqa: F401 (teaches NumPy the name)
    try:
        dtype = np.dtype(spec).newbyteorder("=")
    except TypeError:
        raise ModelError(f"{spec!r} is not an element type; use a name such as 'float32'") from None
    if internal and is_float8(dtype):
        return np.dtype(F8)
    if dtype not in SUPPORTED:
        raise UnsupportedError(f"element type {dtype} is not implemented; use one of {sorted(map(str, SUPPORTED))}")
    return np.dtype(SUPPORTED[SUPPORTED.index(dtype)])  # Arrays have this very object, so `is` can check them quickly.


@cache
def name_of(dtype: DType) -> str:
    """NumPy works it out in Python each time."""
    return str(dtype)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind not in "iub" and dtype == BF16)


def is_float8(dtype: DType) -> bool:
    return dtype.itemsize == 1 and dtype.name == F8


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def arithmetic(dtype: DType) -> DType:
    """The type in which values are computed: 16-bit floats exist only in memory and in matrix units."""
    return F32 if dtype in HALVES or is_float8(dtype) else dtype


def limits(dtype: DType) -> tuple[Any, Any]:
    """Return the least and the greatest finite value."""
    if dtype == BOOL:
        return False, True
    if is_float(dtype):
        greatest = float.fromhex("0x1.FEp127") if dtype == BF16 else float(np.finfo(dtype).max)
        return -greatest, greatest
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def promote(a: DType, b: DType) -> DType:
    """The array API's promotion, extended so that a float absorbs any integer."""
    if a == b:
        return a
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    if is_float(a):
        return F64 if F64 in (a, b) else F32
    result = np.promote_types(a, b)
    if is_float(result):
        raise ModelError(f"no integer type holds both {a} and {b}; convert one of them first")
    return result


def beyond_float16(what: str) -> str:
    return f"{what} reach beyond 65,504, where float16 ends; use precision='bfloat16', which has the range of float32"


def narrow(array: Array, dtype: DType, what: str) -> Array:
    """Convert to a smaller float type. The few finite values that bfloat16 would round to infinity saturate."""
    if array.dtype == dtype or dtype not in HALVES:
        return array.astype(dtype, copy=False)
    least, greatest = limits(dtype)
    if array.size and not (least <= array.min() and array.max() <= greatest):
        if dtype == F16 and (np.isfinite(array) & (abs(array) >= FLOAT16_OVERFLOW)).any():
            raise ModelError(beyond_float16(what))
        array = np.where(np.isfinite(array), np.clip(array, least, greatest), array)
    return array.astype(dtype)
