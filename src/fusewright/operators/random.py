"""Random numbers as a hash of a seed and each element's place, so they fuse like any elementwise function."""

import math

from fusewright.dtypes import F32, U32
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, iota
from fusewright.graph.views import copy, expand_dims
from fusewright.index import Index, Shape, axes_of, flatten
from fusewright.operators.indexing import arg_reduce


def _scramble(x: Value) -> Value:
    """MurmurHash3's finalizer: a bijection in which every bit of the input flips about half of the output's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = apply(Fn.XOR, x, apply(Fn.SHR, x, shift)) * factor
    return apply(Fn.XOR, x, apply(Fn.SHR, x, 16))


def uniform(shape: Shape, seed: Value) -> Value:
    """Return float32 in (0, 1), from an int64 scalar. Each half of the seed enters a round of its own, so the numbers
    of two seeds are not the same sequence shifted."""
    low, high = cast(seed, U32), cast(apply(Fn.SHR, seed, 32), U32)
    counter = cast(iota(shape, flatten(axes_of(shape), shape)), U32)
    bits = _scramble(apply(Fn.XOR, _scramble(counter + low), _scramble(high + low)))
    return (cast(apply(Fn.SHR, bits, 9), F32) + 0.5) * 2.0**-23


def normal(shape: Shape, seed: Value) -> Value:
    """Standard normal float32, by the Box-Muller transform."""
    radius = apply(Fn.SQRT, -2 * apply(Fn.LOG, uniform(shape, seed)))
    return radius * apply(Fn.COS, uniform(shape, ~seed) * (2 * math.pi))


def categorical(logits: Value, count: Index, seed: Value) -> Value:
    """Draw `count` classes for each row. The greatest of the logits plus Gumbel noise is a sample of their softmax."""
    batch, classes = logits.shape
    noise = -apply(Fn.LOG, -apply(Fn.LOG, uniform((batch, count, classes), seed)))
    return arg_reduce(Fn.MAX, copy(expand_dims(logits, 1) + noise), 2)
