"""Reductions across lanes, threads and clusters. Every thread of a workgroup must reach each one, equally often."""

from collections.abc import Sequence

from fusewright.dtypes import BOOL, I32, U32
from fusewright.functions import Fn
from fusewright.index import Index, unflatten
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg
from fusewright.kernel.math import call, convert
from fusewright.kernel.mbarriers import Mbarriers
from fusewright.kernel.memory import interleave, load, store
from fusewright.kernel.ops import Buffer, Op, Shuffle

FAN_IN = 16  # A thread reads at most this many others' values from shared memory at a time.


def across_lanes(fn: Fn, x: Reg) -> Reg:
    """Reduce a vector to a scalar."""
    while x.lanes > 1:
        half = x.lanes // 2
        if x.lanes % 2:
            return call(fn, across_lanes(fn, x.slice(0, 2 * half)), x.slice(2 * half))
        x = call(fn, x.slice(0, half), x.slice(half, half))
    return x


def sums_of_each(vectors: Sequence[Reg]) -> Reg:
    """Reduce as many vectors as each has lanes to one lane each."""
    while len(vectors) > 1:
        pairs = zip(vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :])
        vectors = [call(Fn.ADD, *(interleave(a, b, first, a.lanes) for first in (0, a.lanes // 2))) for a, b in pairs]
    return vectors[0]


def across_threads(k: Builder, fn: Fn, x: Reg, count: int, stride: int = 1) -> Reg:
    """Reduce over sets of `count` threads whose numbers are `stride` apart; both are powers of two.

    All threads of a set get the same result, bit for bit.
    """
    if x.dtype == BOOL:
        return convert(across_threads(k, fn, x.cast(I32), count, stride), BOOL)
    shuffles = k.hardware.shuffles and x.dtype.itemsize == 4 and k.threads % k.hardware.warp == 0
    while shuffles and count > 1 and stride < k.hardware.warp:
        x = call(fn, x, k.here(Shuffle(stride), (x,), x.dtype, x.lanes))
        count, stride = count // 2, stride * 2
    while count > 1:
        fan_in = min(count, FAN_IN)
        first = k.thread - k.thread // stride % fan_in * stride
        x = _gather(k, fn, publish(k, x), [first + i * stride for i in range(fan_in)], x.lanes)
        count, stride = count // fan_in, stride * fan_in
    return x


def _gather(k: Builder, fn: Fn, board: Buffer, places: list[Index], lanes: int) -> Reg:
    parts = [load(k, board, place * lanes + lane(lanes)) for place in places]
    while len(parts) > 1:
        parts = [call(fn, a, b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


class Cluster:
    """Neighbouring workgroups that reduce so many values together, none of them in a loop."""

    def __init__(self, k: Builder, workgroups: int, exchanges: int) -> None:
        self.k, self.mbarriers, self.numbers = k, Mbarriers(k, exchanges, arrivals=1), iter(range(exchanges))
        k.cluster = workgroups
        k.here(Op.CLUSTER_ARRIVE)

    def reduce(self, fn: Fn, x: Reg, stride: int) -> Reg:
        """The values have 32 bits. In each workgroup, threads that are `stride` apart give the same one."""
        receiver, column = unflatten(self.k.thread, (self.k.threads // stride, stride))
        board = self.exchange(x, receiver, column, stride)
        return _gather(self.k, fn, board, [rank * stride + column for rank in range(self.k.cluster)], x.lanes)

    def exchange(self, x: Reg, receiver: Index, column: Index, stride: int) -> Buffer:
        """Each workgroup sends `stride` values to each, and gets a row of them from each. A thread whose receiver is
        none of the cluster sends nothing."""
        k, number = self.k, next(self.numbers)
        board = k.shared(x.dtype, k.cluster * stride * x.lanes)
        k.emit(
            Op.CLUSTER_BARRIER, (), BOOL, outermost=k.scope.depth
        )  # It happens once, as equal instructions are shared.
        with k.when(receiver < k.cluster):
            first = (board.shared_offset or 0) + 4 * (k.workgroup % k.cluster * stride + column) * x.lanes
            for i in range(0, x.lanes, count := 4 if x.lanes >= 4 else 1):
                places = map(k.index, (receiver, first + 4 * i, self.mbarriers.offset(number)))
                k.here(Op.CLUSTER_STORE, (*places, x.slice(i, count).bitcast(U32)))
        with k.when(k.thread < 1):
            self.mbarriers.expect(number, 4 * k.cluster * stride * x.lanes)
        self.mbarriers.wait(number, 0)
        return board


def publish(k: Builder, x: Reg) -> Buffer:
    """Put each thread's value in shared memory, where the others can read it until the next call."""
    if (key := (x.dtype, x.lanes)) not in k.exchanges:
        k.exchanges[key] = k.shared(x.dtype, k.threads * x.lanes)
    k.barrier()  # The previous exchange may still be being read.
    store(k, k.exchanges[key], k.thread * x.lanes + lane(x.lanes), x)
    k.barrier()
    return k.exchanges[key]
