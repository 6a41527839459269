"""The schedules that a CPU has for each kind of chain."""

from collections.abc import Callable, Sequence
from functools import partial

from fusewright.dtypes import F32
from fusewright.fusion.chains import Chain
from fusewright.fusion.region import Region
from fusewright.graph import primitives as p
from fusewright.index import size_hint
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.reduction import Axes
from fusewright.schedules.common.schedule import Schedule, ranked
from fusewright.schedules.common.vectorize import families, fastest, is_contiguous, plausible_spans
from fusewright.schedules.cpu.chain import chains
from fusewright.schedules.cpu.column_reduction import column_reductions
from fusewright.schedules.cpu.compaction import Compaction
from fusewright.schedules.cpu.gemm_tiles import given_tile_gemms, packed_gemms
from fusewright.schedules.cpu.gemv import AxpyGemv, gemvs
from fusewright.schedules.cpu.gemv_dot import DotGemv, byte_dot
from fusewright.schedules.cpu.pointwise import planar, pointwise, transposition
from fusewright.schedules.cpu.row_reduction import row_reduction
from fusewright.schedules.cpu.serial import CpuScan, CpuScatter, CpuSuppression
from fusewright.schedules.cpu.sort import sorts
from fusewright.schedules.cpu.sparse_gemm import sparse_gemms
from fusewright.schedules.cpu.stencil import stencils
from fusewright.schedules.cpu.winograd import WinogradTransform, winograds

_SERIAL: dict[type, Callable[[Context, Region], Schedule]] = {
    p.Scan: CpuScan, p.Scatter: CpuScatter, p.Compact: Compaction, p.Suppress: CpuSuppression,
}  # fmt: skip


def cpu_candidates(chain: Chain, context: Context) -> Sequence[Schedule]:
    region = chain.stages[0]
    if len(chain.stages) > 1:
        return ranked(winograds(chain, context) if isinstance(region.kind, p.Transform) else chains(chain, context))
    if isinstance(region.kind, p.Transform):
        return [WinogradTransform(context, region)]
    if serial := _SERIAL.get(type(region.kind)):
        return [serial(context, region)]
    if isinstance(region.kind, p.Sort):
        return ranked(sorts(region, context))
    if not isinstance(region.kind, p.Contract):
        return stencils(region, context) or _reductions(region, context)
    if tile := region.anchors[0].origin.tile:
        return ranked(given_tile_gemms(region, context, tile))
    few_rows = gemvs(region, context, DotGemv if byte_dot(Gemm(region, context)) else AxpyGemv)
    return ranked([*packed_gemms(region, context), *sparse_gemms(region, context), *few_rows])


def _reductions(region: Region, context: Context) -> Sequence[Schedule]:
    """A pointwise region counts as one that reduces no axis."""
    axes = Axes.of(region, context)
    if (by_columns := column_reductions(region, context, axes)) and by_columns[0].pays:
        return by_columns
    found = families(
        axes,
        context,
        partial(_spans, region, context, axes),
        lambda span: [row_reduction(region, context, span)],
        lambda span: [pointwise(region, context, axes, span)],
    )
    if by_planes := planar(region, context, axes):
        (other,) = fastest(found)
        if _instructions(by_planes) < _instructions(other):
            return [by_planes, other]
    if tiled := transposition(region, context, axes):
        # The count takes every tile for a ragged one, and misses that the other ways may fetch a line for each element.
        between = axes.size(axes.kept[axes.kept.index(tiled.axes.kept[-1]) + 1 :])
        far = size_hint(between) > 512 or 2 * size_hint(axes.size(axes.kept)) > context.hardware.shared_bytes
        allowance = 3 if far and min(tiled.height, size_hint(tiled.columns)) >= 8 else 1
        if tiled.seconds() < allowance * fastest(found)[0].seconds():
            return [tiled]
    return [*fastest(found), *by_columns]


def _instructions(schedule: Schedule) -> float:
    """Count those of the busiest core in a way that is fair to vectors of different widths."""
    return schedule.waves * schedule.trace().k.finish("probe").body.cost(True, schedule.hardware.vector_bytes)


def _spans(region: Region, context: Context, axes: Axes, among: tuple[int, ...]) -> list[int]:
    last, lanes = axes.size(among[-1:]), context.hardware.lanes(F32)
    if last % lanes == 0 and size_hint(last) >= 4 * lanes:
        return [1]
    if size_hint(last) >= lanes:  # A span that breaks up vectors could not win.
        return [next((n for n in range(len(among), 1, -1) if is_contiguous(region, axes, among[-n:], context)), 1)]
    return plausible_spans(region, axes, among, context)
