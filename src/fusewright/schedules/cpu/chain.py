"""Chains on a CPU, where what passes between the stages stays in a core's own cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusewright.fusion.chains import Chain
from fusewright.fusion.region import Region
from fusewright.graph.primitives import Contract
from fusewright.index import Index, Point, Shape, ceil_div, minimum, size_hint, unflatten, volume_hint
from fusewright.kernel.builder import Builder
from fusewright.schedules.common.access import Access, Placement
from fusewright.schedules.common.arguments import Arguments, Context
from fusewright.schedules.common.chain import ChainSchedule, combinations
from fusewright.schedules.common.gemm import Gemm, GemmSchedule
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.cpu.gemm import PackedGemm
from fusewright.schedules.cpu.gemm_base import even_parts
from fusewright.schedules.cpu.gemm_tiles import register_tiles, with_whole_rows
from fusewright.schedules.cpu.gemv import gemvs
from fusewright.schedules.cpu.row_reduction import row_reduction

IDLE_WAVES = 0.2  # Cores never keep pace exactly, so some wait this long for the last task.


@dataclass(frozen=True)
class CpuChain(ChainSchedule):
    blocks: int = 1  # A task takes this many blocks of rows, for which it packs each right operand once.

    @property
    def name(self) -> str:
        return super().name + f"_{self.blocks}" * (self.blocks > 1)

    @property
    def grid(self) -> Shape:
        return *self.lead.row_space[0], ceil_div(self.lead.grid[-2], self.blocks)

    @property
    def fits(self) -> bool:
        return self.shared_bytes <= 4 * self.hardware.shared_bytes

    def seconds(self) -> float:
        costs, gemms = self.hardware.cpu_costs, [s for s in self.stages if isinstance(s, GemmSchedule)]
        multiplying = sum(s.block_seconds() * size_hint(s.column_blocks) for s in gemms)
        multiplying *= costs.chain_spill_factor if self.shared_bytes > self.hardware.shared_bytes else 1
        row = sum(volume_hint(s.region.domain) / max(1, volume_hint(s.row_space[1])) for s in self.stages)
        one_block = multiplying + row * self.lead.block_m * costs.chain_element_seconds
        saved = sum(s.packing_seconds() for s in gemms if isinstance(s, PackedGemm)) * (self.blocks - 1)
        return (self.waves + IDLE_WAVES) * (one_block * self.blocks - saved)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        *entry, task = unflatten(k.workgroup, self.grid)
        batch, row_blocks = tuple(map(k.opaque, entry)), self.lead.grid[-2]
        if self.blocks == 1:
            return self.emit_block(k, arguments, batch, k.opaque(task), None)
        for i in k.loop(minimum(self.blocks, row_blocks - task * self.blocks)):
            self.emit_block(k, arguments, batch, k.below(task * self.blocks + i, row_blocks), i)

    def emit_block(
        self, k: Builder, arguments: Arguments, batch: Point, number: Index, iteration: Index | None
    ) -> None:
        block = Block(batch, self.lead.row_space[1], number * self.lead.block_m, self.lead.block_m, iteration=iteration)
        placement = Placement(self.allocate(k, block)[1], self.private)
        for stage in self.stages:
            stage.emit_block(k, Access(arguments, stage.region, placement), block)


def chains(chain: Chain, context: Context) -> Iterator[CpuChain]:
    first = next(stage for stage in chain.stages if isinstance(stage.kind, Contract))
    rows = max(1, size_hint(Gemm(first, context).m))

    def gemms(stage: Region) -> Iterator[GemmSchedule]:
        gemm = Gemm(stage, context)
        yield from (gemv for gemv in gemvs(stage, context) if size_hint(gemv.column_blocks) == 1)
        for m0, vectors in register_tiles(gemm):
            counts = {-(-rows // (m0 * parts)) for parts in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)} | {1, 2, 4, 8}
            yield from (with_whole_rows(stage, context, gemm, m0, vectors, tiles) for tiles in sorted(counts))

    for stages, _ in combinations(
        chain,
        gemms,
        lambda stage, block_m, _: row_reduction(stage, context, rows=block_m),
        lambda schedule: CpuChain(context, chain, (schedule,)).fits,
    ):
        yield (plain := CpuChain(context, chain, stages))
        repacked = [s.gemm for s in stages if isinstance(s, PackedGemm) and s.packing_seconds()]
        if 0 < sum(size_hint(gemm.k * gemm.n) * 4 for gemm in repacked) <= 8 * context.hardware.shared_bytes:
            yield from (replace(plain, blocks=blocks) for blocks in even_parts(size_hint(plain.lead.grid[-2]))[1:])
