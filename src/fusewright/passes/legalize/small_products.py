"""float16 has fewer digits below 6e-5, and none below 3e-8. Most sums never notice, but a logarithm does, and so does
a GEMM whose weights are all that small, as in a mel spectrogram of a quiet sound.

Such a GEMM splits each operand into two bfloat16 parts, which have float32's range and more digits than float16.
"""

from collections.abc import Sequence
from math import inf

from fusewright.dtypes import BF16, F32, as_dtype
from fusewright.functions import Fn
from fusewright.fusion.precision import is_small, magnified
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, apply, cast, topological
from fusewright.graph import primitives as p
from fusewright.graph.views import concat
from fusewright.graph.walk import replace_each
from fusewright.operators.elementwise import where
from fusewright.operators.linear import contract


def keep_small_products(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    watched = magnified(topological(outputs))

    def rule(old: Value, value: Value) -> Value | None:
        op = value.op
        if not isinstance(op, p.Contract) or value.stage is Stage.CONSTANT or value.origin.demands:
            return None
        if not op.depth or value.operands[0].dtype != F32:
            return None
        if not (old in watched or any(map(is_small, value.operands))):
            return None
        (a, finite_a, low_a), (b, finite_b, low_b) = map(_parts, value.operands)
        lhs, rhs = concat([finite_a, low_a, a], op.batch + op.rows), concat([low_b, finite_b, b], op.batch)
        return contract(lhs, rhs, op.batch, op.depth, F32)

    return replace_each(outputs, rule)


def _parts(x: Value) -> tuple[Value, Value, Value]:
    """Return the high part, its finite elements and the low part. An infinity must not meet a low part of 0."""
    high = cast(x, as_dtype(BF16))
    finite = apply(Fn.ABS, high) < inf
    return high, where(finite, high, 0), cast(where(finite, x - cast(high, F32), 0), high.dtype)
