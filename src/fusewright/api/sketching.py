"""The public names for writing sketches. A program that only loads files never imports this."""

from fusewright.api.jit import jit
from fusewright.api.sketch import Sketch, call
from fusewright.api.weights import pack_weights, weight_format
from fusewright.frontends.sketch import numpy_api  # noqa: F401 (fills the tables of NumPy's functions)
from fusewright.frontends.sketch.calls import one_kernel
from fusewright.frontends.sketch.ops import *  # noqa: F403 (the operators)
from fusewright.frontends.sketch.ops import __all__ as _operators
from fusewright.frontends.sketch.tensor import Tensor
from fusewright.graph.requests import TileSettings

__all__: list[str] = ["Sketch", "Tensor", "TileSettings", "call", "jit", "one_kernel", "pack_weights", "weight_format"]
__all__ += _operators
