"""The schedules that a GPU has for each kind of chain."""

from collections.abc import Callable, Sequence
from functools import partial

from fusewright.dtypes import F32
from fusewright.fusion.chains import Chain, is_flash_attention
from fusewright.fusion.region import Region
from fusewright.graph import primitives as p
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.reduction import Axes
from fusewright.schedules.common.schedule import Schedule, ranked
from fusewright.schedules.common.vectorize import families, fastest, plausible_spans
from fusewright.schedules.gpu.chain import chains, gemv_chains
from fusewright.schedules.gpu.cluster_reduction import cluster_reductions
from fusewright.schedules.gpu.decode_attention import decode_attentions
from fusewright.schedules.gpu.flash_attention_mma import mma_flash_attentions
from fusewright.schedules.gpu.flash_attention_persistent import persistent_flash_attentions
from fusewright.schedules.gpu.flash_attention_wgmma import wgmma_flash_attentions
from fusewright.schedules.gpu.gemm_mma import mma_gemms
from fusewright.schedules.gpu.gemm_persistent import persistent_gemms
from fusewright.schedules.gpu.gemm_shared import shared_gemms
from fusewright.schedules.gpu.gemm_simt import given_tile_gemms, mobile_gemms, simt_gemms
from fusewright.schedules.gpu.gemm_wgmma import wgmma_gemms
from fusewright.schedules.gpu.gemv import gemvs
from fusewright.schedules.gpu.pointwise import pointwise, transpositions
from fusewright.schedules.gpu.row_reduction import row_reductions
from fusewright.schedules.gpu.serial import GpuScan, GpuScatter, GpuSuppression

MOST_CLUSTER_REDUCTIONS = 12  # More would keep tuning from trying any other schedule.

_SERIAL: dict[type, Callable[[Context, Region], Schedule]] = {
    p.Scan: GpuScan,
    p.Scatter: GpuScatter,
    p.Suppress: GpuSuppression,
}


def gpu_candidates(chain: Chain, context: Context) -> Sequence[Schedule]:
    region = chain.stages[0]
    if is_flash_attention(chain, context):
        kinds = mma_flash_attentions, wgmma_flash_attentions, persistent_flash_attentions
        return [*decode_attentions(chain, context), *ranked(x for kind in kinds for x in kind(chain, context))]
    if len(chain.stages) > 1:
        return [*gemv_chains(chain, context), *ranked(chains(chain, context))]
    if serial := _SERIAL.get(type(region.kind)):
        return [serial(context, region)]
    if isinstance(region.kind, p.Contract):
        return [*gemvs(region, context), *_gemms(region, context)]
    return _reductions(region, context)


def _gemms(region: Region, context: Context) -> Sequence[Schedule]:
    gemm, hardware = Gemm(region, context), context.hardware
    if tile := gemm.anchor.origin.tile:
        return ranked(given_tile_gemms(region, context, tile))
    if hardware.mma(gemm.operand_type):
        return ranked([*mma_gemms(region, context), *wgmma_gemms(region, context), *persistent_gemms(region, context)])
    if not (gemm.dot or hardware.has_shared_memory):
        return mobile_gemms(region, context)
    return ranked([*shared_gemms(region, context)] or simt_gemms(region, context))


def _reductions(region: Region, context: Context) -> Sequence[Schedule]:
    """A pointwise region counts as one that reduces no axis."""
    axes = Axes.of(region, context)

    def spans(among: tuple[int, ...]) -> list[int]:
        whole_vectors = axes.size(among[-1:]) % context.hardware.lanes(F32) == 0
        return [1] if whole_vectors else plausible_spans(region, axes, among, context)

    found = families(
        axes, context, spans, partial(row_reductions, region, context, axes), partial(pointwise, region, context, axes)
    )
    tiled = transpositions(region, context, axes)
    best = fastest([*found, tiled] if tiled else found)
    return [*cluster_reductions(region, context, axes)[:MOST_CLUSTER_REDUCTIONS], *best]
