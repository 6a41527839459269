"""A packed weight as JSON that says how to make it from the model's own bytes, so that a saved file need not hold both.

Values are numbered in the order they appear, and the last is the weight's.
"""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusewright.devices.memory import aligned_copy
from fusewright.dtypes import Array, as_dtype
from fusewright.functions import Fn
from fusewright.graph import Value, topological
from fusewright.graph import primitives as p
from fusewright.index import Expr, Strides, size_hint, volume
from fusewright.index.expr import from_json, to_json
from fusewright.schedules.common.arguments import Digit, Packing, Weight

# Following these takes about as long as reading their result. A weight that needs anything else is stored.
_QUICK: tuple[type, ...] = p.Constant, p.Iota, p.Copy, p.View, p.Reshape, p.Windows, p.Concat, p.Gather
_QUICK += p.Elementwise, p.Reduce, p.Transform
_KINDS: dict[str, type] = {kind.__name__: kind for kind in (*_QUICK, Packing, Digit, Strides)}


def recipe_for(weight: Weight, source: Mapping[str, Array]) -> bytes | None:
    """Return None where the weight is slow to make, or no larger than its recipe."""
    numbers = {value: number for number, value in enumerate(topological([weight.value]))}
    if not all(type(x) in _KINDS.values() for x in (*(value.op for value in numbers), weight.packing) if x):
        return None
    spans = {name: byte_bounds(part) for name, part in source.items()}

    def encode(x: Any) -> Any:
        match x:
            case Value():
                return {"value": numbers[x]}
            case Expr():
                return {"index": to_json(x)}
            case Fn():
                return {"fn": x}
            case np.dtype():
                return {"dtype": x.name}
            case np.generic():
                return x.item()
            case np.ndarray():
                first, last = byte_bounds(x)
                for name, (start, end) in spans.items():
                    if start <= first < last <= end:
                        return {"array": encode((x.shape, x.dtype, x.ctypes.data - start, x.strides)), "part": name}
                return {"array": encode((x.shape, x.dtype)), "bytes": x.tobytes().hex()}
            case _ if type(x) in _KINDS.values():
                held = x if isinstance(x, tuple) else [getattr(x, field.name) for field in fields(x)]
                return {"kind": type(x).__name__, "fields": [encode(item) for item in held]}
        return [encode(item) for item in x] if isinstance(x, tuple) else x

    values = [encode((value.op, value.operands, value.shape, value.dtype)) for value in numbers]
    form = weight.dtype, weight.packing, weight.image_width, weight.quantized, weight.part
    recipe = json.dumps([values, encode(form)]).encode()
    return recipe if len(recipe) < size_hint(volume(weight.value.shape)) * weight.dtype.itemsize else None


def follow(recipe: Array, source: Mapping[str, Array]) -> Array:
    values: list[Value] = []

    def decode(x: Any) -> Any:
        match x:
            case {"value": number}:
                return values[number]
            case {"index": expression}:
                return from_json(expression)
            case {"fn": name}:
                return Fn(name)
            case {"dtype": name}:
                return as_dtype(name)
            case {"array": layout, "part": name}:
                shape, dtype, offset, strides = decode(layout)
                return np.ndarray(shape, dtype, source[name], offset, strides)
            case {"array": layout, "bytes": digits}:
                shape, dtype = decode(layout)
                return np.ndarray(shape, dtype, bytes.fromhex(digits))
            case {"kind": name, "fields": held}:
                return _KINDS[name](*decode(held))
        return tuple(map(decode, x)) if isinstance(x, list) else x

    steps, form = json.loads(bytes(recipe))
    for step in steps:
        values.append(Value(*decode(step)))
    return aligned_copy(Weight(values[-1], *decode(form)).array())
