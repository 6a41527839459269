"""The GEMV: a few rows times weights, which takes as long as reading the weights does.

A thread loads runs of 16 bytes of a column, and keeps `depth` steps of them under way. It asks for the first before the
previous kernel has ended. The rows are computed once for the workgroup, into shared memory.

                 t = 0   t = 1   t = 2   t = 3
    column g   [  run  |  run  |  run  |  run  ]    This is a warp's step for 8 columns. It has `wide` such sets, and
    column g+1 [  run  |  run  |  run  |  run  ]    the warps of a workgroup split K.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, product

from fusewright.dtypes import F32, DType
from fusewright.functions import Fn
from fusewright.fusion.region import GEMV_ROWS, Region
from fusewright.graph.views import beneath_views
from fusewright.index import Index, Mask, minimum, predicate, size_hint, unflatten
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes
from fusewright.kernel.ir import Reg, Variable, fma
from fusewright.kernel.tensor_cores import mma, upper_rows
from fusewright.machines.costs import GemmCosts
from fusewright.machines.instructions import WARP
from fusewright.schedules.common.access import Access, Location
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm, as_words
from fusewright.schedules.common.schedule import Block, power_above, power_within
from fusewright.schedules.gpu.gemm import PANEL, SM_REGISTERS, Fragment, GpuGemm, Work, vectors_of_thread
from fusewright.schedules.gpu.gemm_mma import interleaved
from fusewright.schedules.gpu.quantized import Run, load_run

MOST_STAGED_BYTES = 64 * 1024
MOST_CANDIDATES = 16  # More would keep tuning from trying a GEMM.


@dataclass(frozen=True)
class Gemv(GpuGemm):
    """It multiplies in float32, so each t is a part of split-K."""

    rows: int
    wide: int
    depth: int

    @property
    def threads(self) -> int:
        return 8 * self.split_k

    @property
    def block_m(self) -> int:
        return self.rows

    @property
    def block_n(self) -> int:
        return 8 * self.wide

    @property
    def staged_type(self) -> DType:
        return F32

    @cached_property
    def run(self) -> int:
        return run_of(self.gemm)

    @property
    def step(self) -> int:
        """So much of K is covered by one run of each thread."""
        return self.threads // 8 * self.run

    @property
    def steps(self) -> int:
        return -(-self.gemm.sizes[0] // self.step)

    @property
    def reads_lhs(self) -> bool:
        """Whether the rows need no computing."""
        return beneath_views(self.gemm.lhs) in self.region.inputs

    def fragments(self, k: Builder) -> list[Fragment]:
        return [Fragment(i, 8 * j + k.thread % 8, 1) for i, j in product(range(self.rows), range(self.wide))]

    def place_in_step(self, k: Builder) -> tuple[Index, Index]:
        """Give the thread's first column, and the number of its run."""
        return k.thread % 8, k.thread // 8

    def staged(self, access: Access, block: Block) -> Location:
        """In a chain, the stage before may have left the rows in shared memory."""
        k, gemm, dtype = access.k, self.gemm, self.staged_type
        if (found := access.placement.shared.get(gemm.lhs)) and found.buffer.dtype == dtype:
            return Location(found.buffer, lambda point: found.address((*block.row(point[0], 0)[0], point[1])))
        length, width = gemm.sizes[0], min(self.run, 8)
        buffer, pitch = k.shared(dtype, self.rows * (length + 32)), length + 32
        writes = [
            memory.Write(buffer, row * pitch + kk, self.lhs(access, block.row(row, 0)[0], kk, (), dtype), owned)
            for (row, start), owned in vectors_of_thread(k, (self.rows, length), width)
            for kk in [start + lane(width)]
        ]
        access.store(writes)
        k.barrier()
        return Location(buffer, lambda point: point[0] * pitch + point[1])

    def within(self, kk: Index) -> Mask:
        """Only a last step that is not whole needs a mask."""
        return predicate(self.gemm.k % self.step == 0 or kk < self.gemm.k)

    def load(self, access: Access, kk: Index, column: Index) -> list[Reg]:
        """Load a run as it lies in memory: converting it would wait for it."""
        gemm, dtype = self.gemm, self.gemm.operand_type
        mask = self.in_block(kk, column, None) + self.within(kk)
        if gemm.quantized:
            return load_run(access.arguments, gemm, kk, column, self.run, mask)
        if gemm.packed:  # This is the order that wgmma reads, so a prompt needs no second copy.
            weight, packing = gemm.weight(PANEL, 8 * self.run)
            address = packing.address((), kk, column) + lane(self.run)
            return [as_words(memory.load(access.k, access.arguments.buffer(weight), address, mask), self.run)]
        return [as_words(self.rhs(access, (), kk + lane(self.run), column, mask, dtype), self.run)]

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        (g, number), steps, depth = self.place_in_step(k), self.steps, self.depth

        def loads(step: Index) -> list[list[Reg]]:
            kk = step * self.step + number * self.run
            return [self.load(access, kk, first_column + 8 * j + g) for j in range(self.wide)]

        def row_at(kk: Index, row: Index) -> Reg:
            return memory.load(k, rows.buffer, rows.address((row, kk + lane(self.run))), self.within(kk))

        first = [loads(step) for step in range(depth)]
        # Given more registers, the compiler would decode early, and leave no room for the next kernel.
        registers = sum(x.lanes for step in first for x in chain(*step)) + 2 * self.rows * self.wide + 32
        k.occupancy = max(1, min(SM_REGISTERS // (self.threads * max(64, registers)), 4))
        if steps == depth and self.waves <= 2 and self.reads_lhs and not access.placement.shared:
            k.launch_dependents()  # Nothing is left to load, so the memory would be idle.
        rows, sums = self.staged(access, block), self.accumulators(k)
        pending = [[[Variable(x) for x in run] for run in step] for step in first]
        for iteration in k.loop(-(-steps // depth)):
            for slot, runs in enumerate(pending):
                kk = (step := iteration * depth + slot) * self.step + number * self.run
                with k.when(step < steps):
                    self.accumulate(k, sums, partial(row_at, kk), [[x.value for x in run] for run in runs])
                with k.when(step + depth < steps):
                    for variable, x in zip(chain(*runs), chain(*loads(step + depth))):
                        variable.value = x
        return self.by_fragment([total.value for total in sums])

    def accumulators(self, k: Builder) -> list[Variable]:
        return [Variable(k.const(0, F32)) for _ in range(self.rows * self.wide)]

    def by_fragment(self, totals: list[Reg]) -> list[Reg]:
        return totals

    def accumulate(self, k: Builder, sums: list[Variable], lhs: Callable[[Index], Reg], runs: list[list[Reg]]) -> None:
        form = self.gemm.quantized
        for i, (j, run) in product(range(self.rows), enumerate(runs)):
            x = lhs(i)
            w = Run(form, *run).differences() if form else math.convert(run[0].bitcast(self.gemm.operand_type), F32)
            terms = x.slice(0, 4) * w.slice(0, 4)
            for start in range(4, self.run, 4):
                terms = fma(x.slice(start, 4), w.slice(start, 4), terms)
            total, term = sums[i * self.wide + j], across_lanes(Fn.ADD, terms)
            total.value = fma(term, math.convert(run[1], F32), total.value) if form else total.value + term

    @property
    def costs(self) -> GemmCosts:
        return self.hardware.gpu_costs.mma_gemm

    def work(self, implicit: bool) -> Work:
        """Its choices follow rules, and this only tells at how many rows a GEMM should take over."""
        return Work(0, 0, 0, 0, 0, 8)

    def nanoseconds(self, workgroups: int) -> float:
        return super().nanoseconds(workgroups) * (0.25 if size_hint(self.gemm.m) <= self.rows else 2)


class MmaGemv(Gemv):
    """Two sets of columns are the larger operand of the tensor cores, and a warp is one part of split-K."""

    @property
    def threads(self) -> int:
        return WARP * self.split_k

    @property
    def staged_type(self) -> DType:
        return self.gemm.operand_type

    def fragments(self, k: Builder) -> list[Fragment]:
        _, g, t = unflatten(k.thread, (self.split_k, 8, 4))
        places = product(range(self.wide), range(min(2, self.rows)))
        return [Fragment(2 * t + odd, 8 * j + g, 1) for j, odd in places]

    def place_in_step(self, k: Builder) -> tuple[Index, Index]:
        warp, g, t = unflatten(k.thread, (self.split_k, 8, 4))
        return g, 4 * warp + t

    def accumulators(self, k: Builder) -> list[Variable]:
        return [Variable(k.const(0, F32, 4)) for _ in range(0, self.wide, 2)]

    def by_fragment(self, totals: list[Reg]) -> list[Reg]:
        return [totals[j // 2].slice(j % 2 * 2 + odd) for j in range(self.wide) for odd in range(min(2, self.rows))]

    def accumulate(self, k: Builder, sums: list[Variable], lhs: Callable[[Index], Reg], runs: list[list[Reg]]) -> None:
        form, dtype, row = self.gemm.quantized, self.staged_type, minimum(self.place_in_step(k)[0], self.rows - 1)
        x = as_words(lhs(row), self.run)
        columns = [as_words(Run(form, *run).weights(dtype), self.run) if form else run[0] for run in runs]
        for word, (j, total) in product(range(0, x.lanes, 2), enumerate(sums)):
            weights = interleaved(columns[2 * j : 2 * j + 2], word) if self.wide > 1 else upper_rows(columns[0], word)
            total.value = mma(k, weights, x.slice(word, 2), total.value, dtype)


def run_of(gemm: Gemm) -> int:
    form = gemm.quantized
    return min(form.block, 4 * form.word_codes) if form else 16 // gemm.operand_type.itemsize


def gemvs(region: Region, context: Context) -> list[Gemv]:
    """The likeliest comes first."""
    gemm, hardware = Gemm(region, context), context.hardware
    in_place = gemm.k_order and gemm.stored_rhs and gemm.stored_rhs.dtype == gemm.operand_type
    if not (gemm.has_weights and (gemm.packed or gemm.quantized or in_place) and hardware.has_shared_memory):
        return []
    if gemm.batch or len(gemm.k_shape) > 1 or gemm.accumulator_type != F32 or gemm.anchor.origin.tile:
        return []
    if not (isinstance(gemm.k, int) and isinstance(gemm.n, int) and 0 < (m := size_hint(gemm.m)) <= GEMV_ROWS):
        return []
    kind, parts = (MmaGemv, 1) if hardware.multiplies_halves(gemm.operand_type) else (Gemv, 4)
    rows, run, (k, n) = power_above(m), run_of(gemm), gemm.sizes
    staged = rows * (k + 32) * (2 if kind is MmaGemv else 4)
    if k % run or k < 16 * run or staged > min(MOST_STAGED_BYTES, hardware.shared_bytes * 3 // 4):
        return []
    found = {}
    for warps, wide, runs in product((4, 8, 16), (1, 2, 4), (4, 8, 16)):
        if warps * WARP <= hardware.max_threads and 4 * warps * run < 2 * k and 4 * wide < n:
            steps = -(-k // (4 * warps * run))
            depth = -(-steps // -(-steps * wide // runs))  # The turns of the loop are about equal.
            x = kind(context, region, gemm, warps * parts, rows, wide, min(depth, runs // wide))
            if staged + x.split_k_bytes + 2048 <= hardware.shared_bytes:
                found[x.name] = x
    return sorted(found.values(), key=_misfit)[:MOST_CANDIDATES]


def _misfit(x: Gemv) -> tuple[int, ...]:
    """These rules were measured on an H200, within Llamas of 135M to 8B."""
    cores, runs = x.hardware.cores, 8
    if x.gemm.quantized:  # Decoding keeps an SM busy, so all get work alike, in one wave of 512 threads.
        wide = power_within(x.gemm.sizes[1] // (15 * cores))
        threads = 256 if size_hint(x.column_blocks) <= 2 * cores else 128
    else:
        # Few weights are all in registers before the kernel starts, and few workgroups leave SMs to its neighbours.
        wide = power_within(max(x.gemm.sizes[1] // (8 * cores), 12 // x.steps * x.reads_lhs))
        threads, runs = 256, 16 if x.steps * x.wide <= 16 else 8
    return abs(x.threads - threads) + 1000 * abs(x.wide - min(wide, 4)), abs(x.wide * x.depth - runs)
