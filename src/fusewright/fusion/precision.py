"""What stays float32 when `precision` narrows the stored tensors.

Activations bear being rounded to 16 bits. These do not: parts of sums, running products, statistics and scales, angles,
positions, masks, values that are compared with their own elements, and in float16 those whose least magnitudes matter.
"""

from collections.abc import Sequence

import numpy as np

from fusewright.dtypes import BF16, F16, F32, DType, is_float, is_integer, limits
from fusewright.functions import TRANSCENDENTALS, Fn
from fusewright.fusion.selections import compared_selections
from fusewright.graph import Stage, Value, known, scalar, topological, users_of
from fusewright.graph import primitives as p
from fusewright.graph.rectified import is_rectified
from fusewright.graph.views import beneath_views
from fusewright.index import axes_in, volume_hint

MANY_WEIGHTS = 1 << 16
SMALL_WEIGHT = 2.0**-13  # If the largest is below this, most are subnormal.
FIRST_WEIGHTS = 1024  # These nearly always show that a tensor is not small, so the rest need not be read.
NEED_EVERY_DIGIT = {Fn.SIN, Fn.COS, Fn.TAN, Fn.REM, Fn.FLOOR, Fn.CEIL, Fn.TRUNC, Fn.BITCAST}
LARGE_FACTOR = 2.0**16
LEAST_FLOOR = 2.0**-12  # Beside a number this large, what underflows is only a rounding error.


def wide_values(values: Sequence[Value], precision: DType) -> frozenset[Value]:
    """`values` are a whole graph in topological order, as for every function here."""
    partial = (value for value in values if isinstance(value.op, p.Copy) and value.op.partial)
    running = (value for value in values if value.op == p.Scan(Fn.MUL))
    compared = compared_selections(values)
    kinds = _broadcast(values), angles(values), positions(values), _masked(values), compared, *compared.values()
    return frozenset(partial).union(running, *kinds, magnified(values) if precision == F16 else ())


def with_narrow_weights(values: Sequence[Value]) -> frozenset[Value]:
    """Find the matrix products whose weights are worth keeping in 16 bits where all else stays float32. Convolutions
    use each weight often, and a product after a ReLU leaves out zeros only with float32."""
    exact = angles(values) | magnified(values)

    def suits(value: Value) -> bool:
        if not isinstance(op := value.op, p.Contract) or op.batch or op.depth != 1 or value in exact:
            return False
        lhs, rhs = value.operands
        large = rhs.stage is Stage.CONSTANT and rhs.dtype == F32 and volume_hint(rhs.shape) >= MANY_WEIGHTS
        return large and not is_rectified(lhs) and not any(map(is_small, topological([rhs])))

    return frozenset(filter(suits, values))


def is_small(operand: Value) -> bool:
    """Tell whether it is a constant of which float16 would keep few digits."""
    if not isinstance(op := beneath_views(operand).op, p.Constant):
        return False
    may_be = (abs(op.array.flat[:FIRST_WEIGHTS]) < SMALL_WEIGHT).all()
    return bool(may_be and 0 < abs(op.array).max(initial=0) < SMALL_WEIGHT)


def _broadcast(values: Sequence[Value]) -> set[Value]:
    """What is repeated into arithmetic, such as a row's sum or a scale, is small and has any range."""
    users, found = users_of(values), set[Value]()

    def needs_it(user: Value) -> bool:
        if not isinstance(user.op, p.View):
            return False
        used = axes_in(*user.op.source)
        repeats = any(extent != 1 and axis not in used for axis, extent in enumerate(user.shape))
        return user in found or (repeats and any(isinstance(x.op, p.Elementwise) for x in users[user]))

    for value in reversed(values):
        if any(map(needs_it, users[value])):
            found.add(value)
    return found


def angles(values: Sequence[Value]) -> set[Value]:
    """Find what an angle or an index is computed from, back to the nearest GEMM. Its absolute error is what counts."""
    found: set[Value] = set()
    for value in reversed(values):
        fn = value.op.fn if isinstance(value.op, p.Elementwise) else None
        starts = fn in NEED_EVERY_DIGIT or (fn is Fn.CAST and is_integer(value.dtype) and value.dtype.itemsize > 1)
        if starts or (value in found and is_float(value.dtype) and not isinstance(value.op, p.Contract)):
            found.update(value.operands)
    return found


def magnified(values: Sequence[Value]) -> set[Value]:
    """Find the floats that must not underflow, back to the nearest GEMM: those that go into a logarithm, a large factor
    or bfloat16, and the sums of bfloat16 products. What is squared on the way has range enough."""
    found: set[Value] = set()
    for value in reversed(values):
        fn = value.op.fn if isinstance(value.op, p.Elementwise) else None
        number = max((abs(scalar(x) or 0) for x in value.operands if fn and is_float(x.dtype)), default=0)
        starts = fn is Fn.LOG or (fn is Fn.MUL and number >= LARGE_FACTOR) or (fn is Fn.CAST and value.dtype == BF16)
        has_floor = fn in (Fn.ADD, Fn.SUB, Fn.MAX) and number >= LEAST_FLOOR
        squares = fn is Fn.MUL and len(set(value.operands)) == 1
        if starts or (value in found and _is_plain(value) and not (has_floor or squares)):
            found.update(value.operands)
        if isinstance(value.op, p.Contract) and value.operands[0].dtype == BF16:
            found.add(value)
    return found


def positions(values: Sequence[Value]) -> set[Value]:
    """Find the floats that plain arithmetic makes of wide integers alone. Quantized data is not among them."""
    found, quantized = set[Value](), set[Value]()
    for value in values:
        varying = [x for x in value.operands if x.stage is not Stage.CONSTANT]
        if is_integer(value.dtype):
            if value.dtype.itemsize < 4 or not quantized.isdisjoint(value.operands):
                quantized.add(value)
        elif value.op == p.Elementwise(Fn.CAST) and varying and is_integer(varying[0].dtype):
            if varying[0] not in quantized:
                found.add(value)
        elif _is_plain(value) and (floats := {x for x in varying if is_float(x.dtype)}) and floats <= found:
            found.add(value)
    return found


def _masked(values: Sequence[Value]) -> set[Value]:
    """Find what holds a mask such as -3.4e38: from a constant on, or from an input that reaches a max or a min."""
    of_extremes, found, given = set[Value](), set[Value](), set[Value]()
    for value in reversed(values):
        picks = isinstance(value.op, p.Reduce) and value.op.fn in (Fn.MAX, Fn.MIN)
        if picks or (value in of_extremes and _is_plain(value)):
            of_extremes.update(value.operands)
    for value in filter(_is_plain, values):
        is_data = isinstance(value.op, p.Input) and not value.op.weight
        clips = value.op in (p.Elementwise(Fn.MAX), p.Elementwise(Fn.MIN))  # Its bounds do not get into the result.
        if not found.isdisjoint(value.operands) or (not clips and _brings_huge_number(value)):
            found.add(value)
        elif value in of_extremes and (is_data or not given.isdisjoint(value.operands)):
            given.add(value)
    return found | given


def _is_plain(value: Value) -> bool:
    """Tell whether it is a float that is computed at run time, without a GEMM or a transcendental function."""
    transcendental = isinstance(value.op, p.Elementwise) and value.op.fn in TRANSCENDENTALS
    mixes = transcendental or isinstance(value.op, p.Contract)
    return is_float(value.dtype) and value.stage is not Stage.CONSTANT and not mixes


def _brings_huge_number(value: Value) -> bool:
    numbers = [np.array(value.op.fill)] if isinstance(value.op, p.View) else []
    numbers += (known(x) for x in map(beneath_views, value.operands) if x.stage is Stage.CONSTANT and is_float(x.dtype))
    return any((np.isfinite(x) & (abs(x) > limits(F16)[1])).any() for x in numbers)
