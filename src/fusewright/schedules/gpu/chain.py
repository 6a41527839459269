"""Chains on a GPU, where what passes between the stages stays in a workgroup's shared memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fusewright.dtypes import DType
from fusewright.fusion.chains import Chain, row_axes
from fusewright.fusion.region import Region
from fusewright.graph import Value
from fusewright.graph.primitives import Contract
from fusewright.index import Shape, predicate, size_hint, unflatten, volume_hint
from fusewright.kernel.builder import Builder
from fusewright.kernel.ops import Buffer
from fusewright.schedules.common.access import Access, Placement
from fusewright.schedules.common.arguments import Arguments, Context
from fusewright.schedules.common.chain import ChainSchedule, combinations
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.schedule import Block, Schedule, ranked
from fusewright.schedules.gpu.gemm import GpuGemm
from fusewright.schedules.gpu.gemm_mma import mma_gemms
from fusewright.schedules.gpu.gemm_shared import shared_gemms
from fusewright.schedules.gpu.gemm_simt import simt_gemms
from fusewright.schedules.gpu.gemv import Gemv, gemvs
from fusewright.schedules.gpu.row_reduction import GpuRowReduction, chained_row_reduction

VISIBLE_LAUNCH = 2e-6  # Any more seconds of a launch are the host's, and hidden behind a GEMM.


@dataclass(frozen=True)
class GpuChain(ChainSchedule):
    # Each block of the last stage's columns has a workgroup of its own, which repeats the stages before. So a norm can
    # go into the next GEMM even when there are too few rows to fill the device.
    spread: bool = False

    @property
    def name(self) -> str:
        return super().name + "_spread" * self.spread

    @property
    def grid(self) -> Shape:
        across = self.stages[-1].column_blocks if self.spread else 1
        return *self.lead.row_space[0], self.lead.row_blocks(across)[0], across

    def passed_type(self, value: Value) -> DType:
        """A value that is only multiplied is rounded at once."""
        readers = [stage for stage in self.chain.stages if value in stage.inputs]
        only_multiplied = all(isinstance(r.kind, Contract) and value is r.anchors[0].operands[0] for r in readers)
        return self.context.operand_type(value) if only_multiplied else super().passed_type(value)

    def scratch_start(self, stage: GpuGemm) -> int:
        """A stage works where values are no longer needed, or else where they are not yet."""
        position = self.chain.stages.index(stage.region)
        so_far = [x for x, source in self.chain.passed.items() if source in self.chain.stages[: position + 1]]
        alive = [self.extents[x] for x in so_far if any(x in s.inputs for s in self.chain.stages[position:])]
        return 0 if not alive or stage.scratch_bytes <= alive[0].start else int(alive[-1].stop)

    @property
    def shared_bytes(self) -> int:
        scratch = (self.scratch_start(s) + s.scratch_bytes for s in self.stages if isinstance(s, GpuGemm))
        return max([super().shared_bytes, *scratch])

    @property
    def fits(self) -> bool:
        return self.shared_bytes + 8 * self.threads <= self.hardware.shared_bytes  # The rows' exchanges need room too.

    def seconds(self) -> float:
        """The stages run one after another, each with all its blocks of columns in turn unless they are spread."""
        assert isinstance(self.lead, GpuGemm)
        costs, crowd, total = self.hardware.gpu_costs.chain, max(1, self.waves), 1e-9 * self.lead.costs.launch_ns
        for stage in self.stages:
            if isinstance(stage, GpuGemm):
                blocks = 1 if self.spread and stage is self.stages[-1] else size_hint(stage.column_blocks)
                total += blocks * (1e-9 * stage.nanoseconds(crowd))
            elif isinstance(stage, GpuRowReduction):
                elements = stage.block_m * volume_hint(stage.region.domain[row_axes(stage.region) :])
                exchanging = costs.shuffle_seconds if self.hardware.shuffles else costs.exchange_seconds
                total += exchanging * stage.rounds + crowd * elements / min(self.threads, 256) * costs.element_seconds
        return total * (1 + self.shared_bytes / self.hardware.shared_bytes * (crowd > 2))

    def loses_to(self, apart: Iterable[Schedule]) -> bool:
        """Only blocks of rows that fit in shared memory can follow a norm, which for a large GEMM is a poor shape."""
        if not isinstance(self.stages[0], GpuRowReduction) or isinstance(self.lead, Gemv):
            return False
        passed = sum(volume_hint(x.shape) * self.context.stored_type(x).itemsize for x in self.chain.passed)
        overhead = min(self.hardware.launch_seconds, VISIBLE_LAUNCH) + 2 * passed / self.hardware.bandwidth
        crowding = self.hardware.gpu_costs.chain.crowding_factor if self.waves > 1 else 1
        return overhead + sum(x.seconds() for x in apart if isinstance(x, GpuGemm)) < self.seconds() * crowding

    def emit(self, k: Builder, arguments: Arguments) -> None:
        *entry, number, column_block = unflatten(k.workgroup, self.grid)
        *batch, number, rows = map(k.opaque, (*entry, number, self.lead.row_blocks(self.grid[-1])[1]))
        block = Block(tuple(batch), self.lead.row_space[1], number * rows, rows)
        start, shared = self.allocate(k, block)
        for stage in self.stages:
            last, scratch = stage is self.stages[-1], None
            if isinstance(stage, GpuGemm):
                scratch = Buffer.in_shared(stage.gemm.accumulator_type, start + self.scratch_start(stage))
            columns = column_block if last and self.spread else None
            own = replace(block, column_block=columns, last_stage=last, scratch=scratch)
            placement = Placement(shared, self.private, predicate(last or column_block <= 0))
            stage.emit_block(k, Access(arguments, stage.region, placement), own)
            if not last:
                k.barrier()


def gemv_chains(chain: Chain, context: Context) -> Iterator[GpuChain]:
    """A norm of a few rows takes less time in each workgroup of a GEMV than a launch would."""
    *norms, last = chain.stages
    if isinstance(last.kind, Contract) and not any(isinstance(x.kind, Contract) for x in norms):
        for gemv in gemvs(last, context):
            stages = (chained_row_reduction(x, context, gemv.rows, gemv.threads) for x in norms)
            if (schedule := GpuChain(context, chain, (*stages, gemv), spread=True)).fits:
                yield schedule


def chains(chain: Chain, context: Context) -> list[GpuChain]:
    """As for a GEMM on its own, the plain SIMT one is for what the one with shared memory cannot do."""
    return [*_chains(chain, context, shared=True)] or [*_chains(chain, context, shared=False)]


def _chains(chain: Chain, context: Context, shared: bool) -> Iterator[GpuChain]:
    def gemms(stage: Region) -> list[GpuGemm]:
        found: Iterable[GpuGemm]
        if context.hardware.mma(Gemm(stage, context).operand_type):
            found = mma_gemms(stage, context)
        else:
            found = [*(shared_gemms(stage, context, chained=True) if shared else ())] or simt_gemms(stage, context)
        return [schedule for schedule in found if schedule.threads.bit_count() == 1]

    for stages, last_stages in combinations(
        chain,
        gemms,
        lambda stage, block_m, threads: chained_row_reduction(stage, context, block_m, threads),
        lambda schedule: GpuChain(context, chain, (schedule,)).fits,
    ):
        yield GpuChain(context, chain, stages)
        for last in ranked(last_stages)[:3]:
            if last.column_blocks != 1 and (spread := GpuChain(context, chain, (*stages[:-1], last), True)).fits:
                yield spread
