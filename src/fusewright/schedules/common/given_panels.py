"""Weights that the caller has packed, in a fixed format, are recognised by where their elements lie."""

from fusewright.fusion.layout import Layouts
from fusewright.fusion.region import Region
from fusewright.graph import Value
from fusewright.graph.primitives import Input, View
from fusewright.index import at, counter, flatten, size_hint, variables, volume

PANEL_WIDTHS = 128, 64, 32, 16, 8, 4


def given_panels(rhs: Value, region: Region, layouts: Layouts, k_pack: int) -> tuple[Value, int] | None:
    """If a GEMM's right operand [*K, N] only rearranges an input that lies as [N / width, K / k_pack, width, k_pack],
    give that input and the width."""
    views, stored = [], rhs
    while stored not in region.inputs and isinstance(stored.op, View) and not stored.op.valid:
        views.append(stored.op)
        stored = stored.operands[0]
    if not (views and isinstance(stored.op, Input)) or rhs.rank < 2 or variables(*rhs.shape, *stored.shape):
        return None
    *outer, inner, n = map(size_hint, rhs.shape)
    for width in PANEL_WIDTHS if inner % k_pack == 0 else ():
        shape = -(-n // width), *outer, inner // k_pack, width, k_pack
        panel, *taps, word, column, element = place = [counter(f"digit{i}", extent) for i, extent in enumerate(shape)]
        point = *taps, word * k_pack + element, panel * width + column
        for view in views:
            point = at(view.source, point)
        if volume(shape) == volume(stored.shape) and layouts.address(stored, point) == flatten(place, shape):
            return stored, width
    return None
