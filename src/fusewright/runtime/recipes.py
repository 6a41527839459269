"""A packed weight as the steps that make it from the model's own bytes, so that a saved file need not hold both.

A recipe is a pickle. Like a kernel, it is read only from a trusted file, and only by the release that wrote it.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusewright.dtypes import Array, as_dtype
from fusewright.graph import topological
from fusewright.graph.primitives import Contract, Transform
from fusewright.index import Expr
from fusewright.index.expr import from_json, to_json

if TYPE_CHECKING:
    from fusewright.schedules.tensors import Weight

MOST_STEPS = 64  # pickling is recursive


def recipe_for(weight: Weight, source: Mapping[str, Array]) -> bytes | None:
    """None where following it would take much longer than reading its result."""
    steps = topological([weight.value])
    if len(steps) > MOST_STEPS or any(isinstance(step.op, Contract | Transform) for step in steps):
        return None
    _Writer(file := io.BytesIO(), source).dump(weight)
    return file.getvalue()


def follow(recipe: Array, source: Mapping[str, Array]) -> Array:
    weight: Weight = _Reader(io.BytesIO(recipe.data), source).load()
    return weight.array()


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, source: Mapping[str, Array]) -> None:
        super().__init__(file)
        self._spans = {name: byte_bounds(part) for name, part in source.items()}

    def persistent_id(self, x: Any) -> Any:
        """Where an array lies in the source, if it does."""
        if isinstance(x, np.ndarray) and x.size:
            first, last = byte_bounds(x)
            for name, (start, end) in self._spans.items():
                if start <= first and last <= end:
                    return name, x.shape, x.dtype.name, x.ctypes.data - start, x.strides
        return None

    def reducer_override(self, x: Any) -> Any:
        return (from_json, (to_json(x),)) if isinstance(x, Expr) else NotImplemented  # its atoms are interned


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, source: Mapping[str, Array]) -> None:
        super().__init__(file)
        self._source = source

    def persistent_load(self, place: Any) -> Array:
        name, shape, dtype, offset, strides = place
        return np.ndarray(shape, as_dtype(dtype), self._source[name], offset, strides)
