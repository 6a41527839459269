"""Fusewright: a fusing compiler and runtime for neural-network inference."""

from importlib.util import find_spec
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from numpy import bool, float16, float32, float64, int8, int16, int32, int64, newaxis, uint8, uint16, uint32, uint64

from fusewright import dtypes
from fusewright.api.load import load
from fusewright.api.model import Model
from fusewright.api.stream import Stream
from fusewright.errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from fusewright.forking import no_fork
from fusewright.runtime.source import TensorInfo

__all__ = [
    "DeviceError", "Error", "Generator", "InputError", "Model", "ModelError", "Stream", "TensorInfo",
    "UnsupportedError", "bfloat16", "bool", "e", "float16", "float32", "float64", "inf", "int8", "int16", "int32",
    "int64", "load", "nan", "newaxis", "pi", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

# These, `Generator` and all that sketches need are slow to make, so that waits until they are asked for.
__version__: str
bfloat16: dtypes.DType

if TYPE_CHECKING:
    from fusewright.api.generation.generator import Generator
    from fusewright.api.sketching import *  # noqa: F403
    from fusewright.api.sketching import __all__ as _for_sketches

    __all__ += _for_sketches
else:
    _NAMES = globals().pop("__all__")

    @no_fork()
    def __getattr__(name: str) -> object:
        if name == "__version__":
            from importlib import metadata

            return metadata.version(__name__)
        if name == "Generator":
            from fusewright.api.generation.generator import Generator

            return Generator
        if name == dtypes.BF16:
            return dtypes.as_dtype(name)
        if name == "__all__" or not (name.startswith("_") or find_spec(f"{__name__}.{name}")):
            from fusewright.api import sketching

            globals().update({x: getattr(sketching, x) for x in sketching.__all__}, __all__=_NAMES + sketching.__all__)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
