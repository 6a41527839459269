"""Barriers in shared memory, with which some threads wait for others, or for copies, while the rest go on."""

from fusewright.dtypes import U64
from fusewright.index import Index
from fusewright.kernel.builder import Builder
from fusewright.kernel.ops import Op


class Mbarriers:
    """This is an array of mbarriers. A barrier has to pass between their initialisation and their first use."""

    def __init__(self, k: Builder, count: int, arrivals: int) -> None:
        self.k, self._start = k, k.shared(U64, count).shared_offset or 0
        with k.when(k.thread < count):
            self._emit(Op.MBARRIER_INIT, k.thread, arrivals)

    def offset(self, number: Index) -> Index:
        return self._start + U64.itemsize * number

    def arrive(self, number: Index, with_copies: bool = False) -> None:
        self._emit(Op.MBARRIER_ARRIVE_WITH_COPIES if with_copies else Op.MBARRIER_ARRIVE, number)

    def arrive_in(self, workgroup: Index, number: Index) -> None:
        """Arrive at an mbarrier of some workgroup of the cluster, which must not have ended."""
        self._emit(Op.MBARRIER_ARRIVE_IN_CLUSTER, number, workgroup)

    def expect(self, number: Index, size: int) -> None:
        self._emit(Op.MBARRIER_EXPECT, number, size)

    def wait(self, number: Index, phase: Index) -> None:
        """Only the phase's parity is checked, so the phase before it must have ended, and the one after it not."""
        self._emit(Op.MBARRIER_WAIT, number, phase % 2)

    def _emit(self, op: Op, number: Index, *operands: Index) -> None:
        self.k.here(op, [self.k.index(x) for x in (self.offset(number), *operands)])
