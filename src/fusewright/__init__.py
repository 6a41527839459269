"""Fusewright: a fusing compiler and runtime for neural-network inference."""

from fusewright.api.jit import jit
from fusewright.api.load import load
from fusewright.api.model import Model
from fusewright.api.sketch import Sketch, call, pack_weights, weight_format
from fusewright.errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from fusewright.frontends.sketch.ops import *  # noqa: F403 (the operators)
from fusewright.frontends.sketch.ops import __all__ as _operators
from fusewright.frontends.sketch.tensor import Tensor, one_kernel
from fusewright.graph.requests import TileSettings
from fusewright.runtime.source import TensorInfo

__all__ = [
    "DeviceError", "Error", "InputError", "Model", "ModelError", "Sketch", "Tensor", "TensorInfo", "TileSettings",
    "UnsupportedError", "call", "jit", "load", "one_kernel", "pack_weights", "weight_format",
]  # fmt: skip
__all__ += _operators
