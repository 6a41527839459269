"""Convolutions that sum over few channels become window reductions, as depthwise ones are from the start.

As a matrix product, such a convolution spends much of its time gathering windows, and a group has too few columns to
fill a register tile. See `schedules.cpu.stencil`.
"""

from collections.abc import Sequence
from math import prod

from fusewright.dtypes import F32
from fusewright.functions import Fn
from fusewright.fusion.layout import Layouts
from fusewright.fusion.target import Target
from fusewright.graph import Value, broadcast_to, rewrite, topological
from fusewright.graph.views import view
from fusewright.index import size_hint
from fusewright.machines.hardware import Hardware
from fusewright.operators.reductions import reduce
from fusewright.passes.conv.convolutions import Convolution

MOST_IN_A_GROUP = 32  # This counts input channels, as the next does.
MOST_ON_A_GPU = 4
LEAST_WIDTH = 4  # A line of fewer pixels cannot fill a register tile.
MOST_TERMS = 48  # This is for each result of a convolution without groups.


def slide_narrow_convolutions(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    layouts = Layouts(topological(outputs))

    def rule(value: Value) -> Value | None:
        layouts.order(value)
        convolution = Convolution.of(value)
        if convolution is None or value.dtype != F32 or not _suits(convolution, target.hardware):
            return None
        patches, inputs, outputs = convolution.patches, convolution.inputs, convolution.outputs
        shape = *patches.shape[:-1], inputs, convolution.groups * outputs
        pixels = view(patches, shape, lambda i: (*i[:-2], i[-1] // outputs * inputs + i[-2]))
        terms = pixels * broadcast_to(convolution.filters, shape)
        if layouts.innermost(terms) != terms.rank - 1:
            return None
        return convolution.like_result(reduce(Fn.ADD, terms, range(len(convolution.positions), terms.rank - 1)))

    return rewrite(outputs, rule)


def _suits(convolution: Convolution, hardware: Hardware) -> bool:
    windows, taps, width = convolution.windows, convolution.taps, convolution.positions[-1]
    inputs, outputs, lanes = convolution.inputs, convolution.outputs, hardware.lanes(F32)
    if taps[-1] <= windows.stride[-1] or windows.dilation[-1] != 1:  # Neighbours would share no loads.
        return False
    if size_hint(width) < LEAST_WIDTH or (hardware.simt and not isinstance(width, int)):
        return False
    if convolution.groups == 1:
        return not hardware.simt and outputs % lanes == 0 and prod(taps) * inputs <= MOST_TERMS
    # A vector holds a part of one group, or several whole ones.
    fills_vectors = outputs % lanes == 0 or (lanes % outputs == 0 and (lanes <= 4 * outputs or not hardware.simt))
    return fills_vectors and inputs <= (MOST_ON_A_GPU if hardware.simt else MOST_IN_A_GROUP)
