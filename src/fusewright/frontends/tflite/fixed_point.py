"""Quantized addition in fixed point, as LiteRT computes it.

The scales of a sum's terms are often simple multiples of one another, so exact ties are common. Float arithmetic would
break them at random, and networks amplify such differences.
"""

import math

from fusewright.dtypes import I32
from fusewright.frontends.tflite.parsing import Node, Tensor
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast
from fusewright.operators.elementwise import saturating_cast

MULTIPLIER_BITS = 20  # with 8-bit terms, a sum stays within int32
RATIOS = 2**-10, 2**8  # of a term's scale to the sum's, beyond which the multipliers lose too much


def fixed_point_sum(node: Node, terms: list[tuple[Value, Tensor]], target: Tensor) -> Value | None:
    """The result of an 8-bit ADD or SUB with no fused activation; None for any other operator."""
    if node.op not in ("ADD", "SUB") or node.options["FusedActivationFunction"] or len(terms) != 2:
        return None
    tensors = [tensor for _, tensor in terms] + [target]
    encodings = [t.encoding for t in tensors if t.dtype.itemsize == 1 and t.encoding and t.encoding.scale.size == 1]
    if len(encodings) != len(tensors):
        return None
    *sources, result = encodings
    ratios = [(source.scale / result.scale).item() for source in sources]
    if not RATIOS[0] <= min(ratios) <= max(ratios) < RATIOS[1]:
        return None
    shift = MULTIPLIER_BITS + 1 - math.frexp(max(ratios))[1]
    first, second = (round(math.ldexp(ratio, shift)) for ratio in ratios)
    second *= -1 if node.op == "SUB" else 1
    offset = (1 << shift - 1) - first * sources[0].zero_point.item() - second * sources[1].zero_point.item()
    total = cast(terms[0][0], I32) * first + (cast(terms[1][0], I32) * second + offset)
    return saturating_cast(apply(Fn.SHR, total, shift) + result.zero_point.item(), target.dtype)
