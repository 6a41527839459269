"""When a schedule may leave out terms that are zero, or bits.

Like layers share a kernel only if they agree on it.
"""

from weakref import WeakKeyDictionary

import numpy as np

from fusewright.dtypes import I16, I32, Array
from fusewright.functions import Fn
from fusewright.fusion.region import Region
from fusewright.graph import Stage, Value, known, topological
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import evaluate
from fusewright.graph.rectified import is_rectified
from fusewright.graph.value import is_fn
from fusewright.graph.views import beneath_views

_finite: WeakKeyDictionary[Value, bool] = WeakKeyDictionary()


def constants_keep_zeros(region: Region) -> bool:
    """Tell whether a 0 from padding stays 0 under each constant factor of the anchors. An infinite one makes NaN."""
    read = topological(region.anchors, lambda x: x in region.places or x in region.inlined)
    if not any(isinstance(x.op, p.View) and x.op.valid for x in read):
        return True
    factors = [x.operands[1] for x in read if isinstance(x.op, p.Contract) or is_fn(x, Fn.MUL)]
    return all(_is_finite(x) for x in factors if beneath_views(x).stage is Stage.CONSTANT)


def has_idle_terms(region: Region) -> bool:
    """Tell whether it is a GEMM of what a ReLU has left, by constants that make zeros of zeros."""
    if not isinstance(region.kind, p.Contract):
        return False
    lhs, rhs = region.anchors[0].operands
    return rhs.stage is Stage.CONSTANT and is_rectified(lhs) and _is_finite(rhs)


def has_short_factors(region: Region) -> bool:
    """Tell whether it sums products of int32 by constants whose upper 16 bits say nothing."""
    if not isinstance(region.kind, p.Reduce) or not is_fn(terms := region.anchors[0].operands[0], Fn.MUL):
        return False
    factors = beneath_views(terms.operands[1])
    return terms.dtype == I32 and factors.stage is Stage.CONSTANT and _is_short(known(factors))


def _is_short(numbers: Array) -> bool:
    return bool((numbers == numbers.astype(I16)).all())


def _is_finite(value: Value) -> bool:
    while isinstance(value.op, p.View) and (not value.op.valid or np.isfinite(value.op.fill)):
        value = value.operands[0]
    if value not in _finite:
        _finite[value] = bool(np.isfinite(evaluate([value])[0]).all())
    return _finite[value]
