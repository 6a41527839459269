"""A transposed convolution becomes an ordinary one for each phase of its stride, if Winograd's method then pays.

With 3 taps and a stride of 2, the even results take two taps and the odd ones take the third:

    y[2q] = x[q] * w[0] + x[q - 1] * w[2]        y[2q + 1] = x[q] * w[1]
"""

from collections.abc import Sequence
from itertools import product

from fusewright.dtypes import F32
from fusewright.fusion.target import Target
from fusewright.graph import Value
from fusewright.graph import primitives as p
from fusewright.graph.views import beneath_views, copy, permute, reshape, section, stack
from fusewright.index import Index, ceil_div, size_hint, specialise
from fusewright.operators.linear import convolve
from fusewright.operators.transposed import Overlaps
from fusewright.passes.conv.convolutions import Convolution, is_plain
from fusewright.passes.conv.winograd import best_tiling

MANY_RESULTS = 64  # An odd count ends in tiles that Winograd's check turns down. Among so many, they matter little.


def convolve_by_phases(value: Value, target: Target) -> Value | None:
    if not isinstance(value.op, p.Reduce) or not isinstance(op := (terms := value.operands[0]).op, Overlaps):
        return None
    rank, products = len(op.stride), terms.operands[0]
    taps, stored = products.shape[1 + rank : -2], beneath_views(products)
    if value.dtype != F32 or not isinstance(stored.op, p.Copy) or set(op.dilation) != {1}:
        return None
    pointwise = Convolution.of(stored.operands[0])
    if not pointwise or pointwise.groups > 1 or not is_plain(pointwise.filters):
        return None
    sizes = terms.shape[1 : 1 + rank]
    if not all(isinstance(n, int) for n in (*sizes, *op.cropped)) or any(n < s for n, s in zip(taps, op.stride)):
        return None
    if any(n % 2 and size_hint(n) < MANY_RESULTS for n in map(ceil_div, sizes, op.stride)):
        return None
    w = reshape(pointwise.filters, (pointwise.inputs, *taps, value.shape[-1]))
    w = permute(w, (rank + 1, *range(1, rank + 1), 0))
    x = pointwise.patches.operands[0]
    phases = [_phase(x, w, op, sizes, phase) for phase in product(*map(range, op.stride))]
    pays = any((own := Convolution.of(y)) and best_tiling(own, target.hardware) for y in phases)
    return reshape(_interleaved(phases, op.stride, sizes), value.shape) if pays else None


def _phase(x: Value, w: Value, op: Overlaps, sizes: Sequence[Index], phase: Sequence[int]) -> Value:
    """Compute the results whose places leave these remainders. The filters are [outputs, *taps, inputs]."""
    padding = []
    for axis, (remainder, stride, cropped, size) in enumerate(zip(phase, op.stride, op.cropped, sizes), 1):
        shift, first = divmod(remainder + specialise(cropped), stride)
        count = specialise(ceil_div(w.shape[axis] - first, stride))
        w = section(w, axis, first + (count - 1) * stride, count, -stride)
        padding.append((count - 1 - shift, ceil_div(size, stride) + shift - x.shape[axis]))
    return convolve(x, w, stride=[1] * len(phase), padding=padding, dilation=[1] * len(phase))


def _interleaved(phases: Sequence[Value], stride: Sequence[int], sizes: Sequence[Index]) -> Value:
    for axis, count in reversed(list(enumerate(stride, 1))):
        phases = [stack(phases[i : i + count], axis + 1) for i in range(0, len(phases), count)]
    (y,) = phases
    y = reshape(copy(y), (y.shape[0], *(ceil_div(n, s) * s for n, s in zip(sizes, stride)), y.shape[-1]))
    for axis, size in enumerate(sizes, 1):
        y = section(y, axis, 0, size)
    return y
