"""What a GPU's GEMMs share: a workgroup's block of results, split-K among its threads, the epilogue and the estimate.

A subclass says which `fragments` of the block a thread has, and how it `multiply`s to get them. The estimate assumes
that the workgroups on an SM compete for its throughput, and that each waits for memory by itself.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from math import hypot
from typing import NamedTuple

from fusewright.dtypes import DType
from fusewright.functions import Fn
from fusewright.graph.primitives import Gather
from fusewright.index import Index, Mask, Point, ceil_div, minimum, predicate, size_hint, unflatten, volume, volume_hint
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane, lanes_of
from fusewright.kernel.ir import Reg
from fusewright.kernel.memory import Write
from fusewright.kernel.ops import Buffer
from fusewright.machines.costs import GemmCosts
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Weight
from fusewright.schedules.common.gemm import GemmSchedule
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.quantized import Run, load_run, weights_of

PANEL = 32  # This many columns of packed weights lie together.
SM_REGISTERS = 65536  # The threads on one SM share them.
LINE_BYTES = 128


class Fragment(NamedTuple):
    """Neighbouring columns of one row that one thread has the sums of, counted from the corner of the block."""

    row: Index
    column: Index
    width: int
    owned: Mask = ()


class Work(NamedTuple):
    """What one workgroup does, in the terms of `GemmCosts`."""

    mmas: float  # This counts the multiplying instructions of all its warps.
    lhs_loads: float
    rhs_loads: float
    round_trips: float  # These go to memory one after another; the first does not count.
    serial: float  # This counts the instructions of one warp.
    occupancy: int  # An SM has room for this many such workgroups.


@dataclass(frozen=True)
class GpuGemm(GemmSchedule):
    split_k: int  # This many sets of threads each take a part of K, and add up their sums at the end.

    @property
    @abstractmethod
    def block_n(self) -> int: ...

    @abstractmethod
    def fragments(self, k: Builder) -> list[Fragment]: ...

    @abstractmethod
    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        """Compute the sums for each of the thread's fragments."""

    @property
    @abstractmethod
    def costs(self) -> GemmCosts: ...

    @abstractmethod
    def work(self, implicit: bool) -> Work:
        """An `implicit` GEMM takes more instructions to address its windows."""

    @property
    def column_blocks(self) -> Index:
        return ceil_div(self.gemm.n, self.block_n)

    def place(self, workgroup: Index) -> Point:
        """Workgroups that run at the same time share a block of the larger operand, which then leaves memory once."""
        if size_hint(self.gemm.n) <= max(size_hint(self.gemm.m), 4096):
            return super().place(workgroup)
        *batch, rows, columns = self.grid
        *entry, column_block, row_block = unflatten(workgroup, (*batch, columns, rows))
        return *entry, row_block, column_block

    @property
    def spare_registers(self) -> int:
        """How many each operand of the epilogue may hold while the product is being computed."""
        return 32

    def nanoseconds(self, workgroups: int) -> float:
        """Estimate the time of an SM that runs so many workgroups. Where two things overlap, the longer one dominates
        but never hides all of the other."""
        gemm, costs, work = self.gemm, self.costs, self.work(volume(self.gemm.k_shape[:-1]) != 1)
        line = size_hint(gemm.k) * gemm.operand_type.itemsize
        results = self.block_m * self.block_n * (gemm.epilogue_work + 4)
        loading = work.lhs_loads * costs.lhs_load_ns + work.rhs_loads * costs.rhs_load_ns
        fetching = self.block_m * line * costs.lhs_byte_ns + self.block_n * line * costs.rhs_byte_ns
        finishing = results * costs.epilogue_ns * (2 if work.occupancy <= 1 else 1)  # Alone, it idles the multipliers.
        multiplying = hypot(work.mmas * costs.mma_ns, loading, fetching)
        busy = multiplying + finishing + self.split_k_bytes * costs.split_k_byte_ns
        waiting = work.round_trips * costs.round_trip_ns + work.serial * costs.serial_ns
        waiting += results / self.threads * costs.serial_epilogue_ns
        return hypot(workgroups * busy, -(-workgroups // max(1, work.occupancy)) * (waiting + costs.latency_ns))

    def seconds(self) -> float:
        return 1e-9 * (self.nanoseconds(max(1, self.waves)) + self.costs.launch_ns)

    def block_seconds(self) -> float:
        return self.seconds() / max(1, self.waves)

    @cached_property
    def pitch(self) -> int:
        return self.block_n + 4  # The padding puts the rows of a fragment in different banks.

    @property
    def band_rows(self) -> int:
        """Split-K exchanges its sums in bands of rows. A fragment must be in the same band for all threads."""
        return self.block_m

    @property
    def split_k_bytes(self) -> int:
        return (self.split_k > 1) * self.split_k * self.band_rows * self.pitch * self.gemm.accumulator_type.itemsize

    @property
    def scratch_bytes(self) -> int:
        return self.split_k_bytes

    def scratch(self, k: Builder, block: Block) -> Buffer:
        """Allocate shared memory for this schedule alone, unless a chain has found it a place."""
        dtype = self.gemm.accumulator_type
        return block.scratch or k.shared(dtype, self.scratch_bytes // dtype.itemsize)

    def k_part(self, k: Builder) -> Index:
        return k.thread // (self.threads // self.split_k)

    def along_k(
        self, k: Builder, step: int, unroll: int, needed: Index | None = None
    ) -> Iterator[tuple[Index, Index | None]]:
        """Loop over this thread's steps, giving where each starts and, unless it is sure to be whole, where K ends.
        If only so much of K is `needed`, the steps after that are left out."""
        stride, own = step * self.split_k, self.k_part(k) * step
        rounds = self.gemm.k // stride
        chunk = next(n for n in range(unroll, 0, -1) if rounds % n == 0 or n == 1) if rounds != 0 else 1
        count = rounds // chunk if needed is None else minimum(rounds // chunk, ceil_div(needed, stride * chunk))
        for outer in k.loop(count):
            yield from (((outer * chunk + inner) * stride + own, None) for inner in range(chunk))
        tail = predicate(self.gemm.k % stride > 0, needed is None or rounds * stride < needed)
        yield from k.cases((tail, (rounds * stride + own, self.gemm.k)))

    def in_block(self, kk: Index, column: Index, end: Index | None) -> Mask:
        """Say whether an element of the right operand exists, for a column of this workgroup's block."""
        return before(end, kk) + predicate(self.gemm.n % self.block_n == 0 or column < self.gemm.n)

    def packed(
        self, access: Access, weight: Weight, batch: Point, kk: Index, column: Index, end: Index | None, lanes: int
    ) -> Reg:
        """Load packed weights from one element on."""
        assert weight.packing
        padded_n, padded_k = (digit.step * digit.base for digit in weight.packing.order[:2])
        mask = predicate(padded_n % self.block_n == 0 or column < padded_n, end is None or kk < padded_k)
        address = weight.packing.address(batch, kk, column) + lane(lanes)
        return memory.load(access.k, access.arguments.buffer(weight), address, mask)

    def rhs(self, access: Access, batch: Point, kk: Index, column: Index, mask: Mask, dtype: DType) -> Reg:
        """Quantized weights are read along K."""
        if not (form := self.gemm.quantized):
            return super().rhs(access, batch, kk, column, mask, dtype)
        count = lanes_of(kk)
        run = Run(form, *load_run(access.arguments, self.gemm, kk - lane(count), column, count, predicate(mask)))
        return math.convert(run.weights(self.gemm.operand_type), dtype).slice(0, count)

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        own, every = self.fragments(k), block.column_block is None
        final = own if self.split_k == 1 else self.shares(k)
        for number in k.loop(self.column_blocks if every else 1, unroll=self.column_blocks == 2):
            first = (number + (block.column_block or 0)) * self.block_n
            if early := sum(fragment.width for fragment in final) <= self.spare_registers:
                # Only the loads of this rehearsal stay. They are then under way during the product, not after it.
                zeros = [k.const(0, self.gemm.accumulator_type, fragment.width) for fragment in final]
                rehearsal = Access(access.arguments, self.region, access.placement, rehearsal=True)
                self.finish(rehearsal, block, first, final, zeros)
            sums = self.multiply(k, access, block, first)
            if block.last_stage and not early:
                k.load_late()
            if self.split_k > 1:
                sums = list(self.reduce_split_k(k, block, dict(zip(own, sums)), final))
            access.store(self.finish(access, block, first, final, sums))
            if self.split_k > 1 and every and self.column_blocks != 1:
                k.barrier()

    def reduce_split_k(
        self, k: Builder, block: Block, own: dict[Fragment, Reg], shares: Sequence[Fragment]
    ) -> Iterator[Reg]:
        scratch = self.scratch(k, block)

        def address(part: Index, fragment: Fragment) -> Index:
            row = part * self.band_rows + fragment.row - band * self.band_rows
            return row * self.pitch + fragment.column + lane(fragment.width)

        def in_band(fragment: Fragment) -> bool:
            return self.band_rows == self.block_m or fragment.row // self.band_rows == band

        for band in range(-(-self.block_m // self.band_rows)):
            if band:
                k.barrier()
            for x in filter(in_band, own):
                memory.store(k, scratch, address(self.k_part(k), x), own[x], predicate(x.row < block.size))
            k.barrier()
            for share in filter(in_band, shares):
                terms = [memory.load(k, scratch, address(part, share)) for part in range(self.split_k)]
                yield reduce(partial(math.call, Fn.ADD), terms)

    def shares(self, k: Builder) -> list[Fragment]:
        """Share each band out among all threads, to add up the parts of split-K."""
        shares = []
        for first in range(0, self.block_m, self.band_rows):
            rows = min(self.band_rows, self.block_m - first)
            widths = (4, 2, 1) if rows * self.block_n >= 4 * self.threads else (2, 1)
            width = next(n for n in widths if self.block_n % n == 0)
            for (row, column), owned in vectors_of_thread(k, (rows, self.block_n), width):
                shares.append(Fragment(first + row, column, width, owned))
        return shares

    def prefetch(self, k: Builder, access: Access, k_pack: int = 1) -> None:
        """While the previous kernel ends, ask for all the weights, a line for each thread. Otherwise every step of the
        loop would wait for memory: a model's weights do not stay in the cache from one run to the next."""
        gemm = self.gemm
        if not (gemm.has_weights and k.scope is k.after_wait):
            return
        if gemm.stored_rhs:
            buffer, elements = access.arguments.buffer(gemm.stored_rhs), volume(gemm.rhs.shape)
        else:
            weight = weights_of(gemm)[0] if gemm.quantized else gemm.weight(PANEL, k_pack)[0]
            packing = weight.packing
            assert packing
            buffer, elements = access.arguments.buffer(weight), volume(packing.batch) * packing.k * packing.n
        line, threads = LINE_BYTES // buffer.dtype.itemsize, size_hint(k.workgroups) * self.threads
        lines = elements // line
        with k.before_wait():
            for first in range(0, min(size_hint(lines), 4 * threads), max(1, threads)):
                with k.when((number := first + k.workgroup * self.threads + k.thread) < lines):
                    memory.prefetch(k, buffer, number * line)

    def finish(
        self, access: Access, block: Block, first: Index, fragments: Sequence[Fragment], sums: Sequence[Reg]
    ) -> list[Write]:
        """All loads of the epilogue come before its stores, which they could not otherwise overtake."""
        ready, looks_up = [], any(isinstance(x.op, Gather) for x in self.region.places)
        for fragment, total in zip(fragments, sums, strict=True):
            (row, exists), column = block.row(fragment.row, 0), first + fragment.column + lane(fragment.width)
            guard = self.in_block(0, column, None) + exists * looks_up  # Past the end any sums will do, but no fault.
            ready += self.epilogue(access, row, column, total, exists + fragment.owned, guard)
        return ready


def before(end: Index | None, position: Index) -> Mask:
    return () if end is None else (end - 1 - position,)


def vectors_of_thread(k: Builder, shape: tuple[int, ...], width: int) -> Iterator[tuple[Point, Mask]]:
    """Share an array out among all threads, giving where this one's vectors start. A spare thread repeats the last."""
    last = volume_hint(shape) // width - 1
    for number in (start + k.thread for start in range(0, last + 1, k.threads)):
        yield unflatten(minimum(number, last) * width, shape), predicate(number <= last)
