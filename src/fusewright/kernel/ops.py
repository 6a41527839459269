"""The instructions of the kernel IR, besides the scalar functions of `Fn`.

A function applies lane by lane and means what the machine makes of it; `kernel.math` builds defined behaviour on top.
An instruction without attributes is a member of `Op`, and one with attributes is a class. Operands are in brackets.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypeAlias, dataclass_transform

from fusewright.dtypes import DType
from fusewright.functions import Fn
from fusewright.index import Index
from fusewright.index.tensor_map import TensorMap
from fusewright.machines.instructions import Instruction

PIXEL = 4  # A pixel of an image has this many elements.


@dataclass(eq=False)
class Buffer:
    """Memory that a kernel is given or, if `shared_offset` is set, a piece of its workgroup's shared memory."""

    dtype: DType
    constant: bool = False  # No kernel writes it.
    written: bool = False
    shared_offset: int | None = None
    image_width: int | None = None  # An image has this many pixels in a row, or 0 if all are in one line.
    start: Index = 0  # It lies this many elements behind `shared_offset`, as far as open sizes decide that.
    size: Index = 0  # If it is known to hold a tensor without gaps, that has this many elements.

    @staticmethod
    def in_shared(dtype: DType, offset: Index) -> "Buffer":
        fixed, start = (offset, 0) if isinstance(offset, int) else (0, offset // dtype.itemsize)
        return Buffer(dtype, written=True, shared_offset=fixed, start=start)


@dataclass(frozen=True)
class Address:
    """Element `base + offset` of a buffer, which is known to be a multiple of `alignment` elements."""

    buffer: Buffer
    offset: int
    alignment: int


class Op(Enum):
    __hash__ = object.__hash__  # An Enum's own is written in Python.

    WORKGROUP = auto()  # It gives this workgroup's number.
    THREAD = auto()  # It gives this thread's number within its workgroup.
    SPLAT = auto()  # (scalar) is repeated in every lane.
    JOIN = auto()  # (*parts) give their lanes, in order.
    BITMASK = auto()  # (booleans) give a 64-bit word with a bit for each lane.
    POPCOUNT = auto()  # (word)
    TRAILING_ZEROS = auto()  # (word) must not be 0.
    EXP2 = auto()  # This and the next are quick, and wrong in a bit or two.
    RECIPROCAL = auto()
    HALF_FMA = auto()  # (a, b, c) are words that hold two float16 each.
    PACK = auto()  # (float32 vector) is rounded to narrower floats, a word at a time. Those of 8 bits saturate.
    VARIABLE = auto()  # (initial value)
    READ = auto()  # (variable)
    ASSIGN = auto()  # (variable, value)
    IF = auto()  # (condition) runs the body if it holds in any lane.
    BREAK_IF = auto()  # (condition) ends the loop whose body this is.
    KEEP_ALIVE = auto()  # (value) stays in a CPU's register up to here, and no instruction moves past this point.
    BARRIER = auto()
    UNIFORM = auto()  # (value) is the same in a whole warp, and this tells the compiler so.
    PROXY_FENCE = auto()  # It shows earlier stores to shared memory to the tensor cores.
    EXIT = auto()  # It ends this thread.
    CLUSTER_ARRIVE = auto()  # It tells the cluster that this workgroup has initialised its mbarriers.
    CLUSTER_BARRIER = auto()  # It waits until every workgroup of the cluster has arrived.
    CLUSTER_STORE = auto()  # (workgroup in the cluster, offsets of the target and of an mbarrier there, 1 or 4 words)
    DEPENDENT_LAUNCH_WAIT = auto()  # The body runs once the previous kernel's stores are visible.
    LAUNCH_DEPENDENTS = auto()  # The next kernel may start. Otherwise it may once this one has passed its wait.
    COPY_COMMIT = auto()  # It ends a batch of asynchronous copies.

    # An mbarrier is a word at some offset in shared memory. A phase of it ends once all threads and bytes have arrived.
    MBARRIER_INIT = auto()  # (offset, arrivals in each phase)
    MBARRIER_ARRIVE = auto()  # (offset)
    MBARRIER_ARRIVE_IN_CLUSTER = auto()  # (offset, workgroup in the cluster)
    MBARRIER_ARRIVE_WITH_COPIES = auto()  # (offset) is arrived at when this thread's asynchronous copies are done.
    MBARRIER_EXPECT = auto()  # (offset, bytes) count as one arrival, and make the phase wait for those bytes.
    MBARRIER_WAIT = auto()  # (offset, parity) wait for the end of an even or an odd phase.


@dataclass_transform(frozen_default=True)
class Attributed:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Const(Attributed):
    number: float


class Size(Attributed):  # A symbolic size is an argument of the kernel.
    name: str


class Slice(Attributed):  # (vector)
    first: int


class Permute(Attributed):  # (a, b) have their lanes numbered through, and each pick names one.
    picks: tuple[int, ...]


class Loop(Attributed):  # (count) says how often the body runs, and the value counts from 0.
    typical_count: int


class Load(Attributed):  # (base, [predicate]) give 0 where the predicate is false.
    address: Address


class Store(Attributed):  # (base, value, [predicate])
    address: Address


class Prefetch(Attributed):  # (base) may point outside the buffer.
    address: Address
    near: bool  # It goes to a CPU's first-level cache, rather than its second.


class ReadImage(Attributed):  # (predicate, x, [y]) give one pixel as float32, or zeros.
    image: Buffer


class Shuffle(Attributed):  # (value) comes from the thread whose number differs in these bits.
    xor: int


class Dot(Attributed):  # (a, b, accumulators)
    instruction: Instruction


class TileLoad(Attributed):  # (base, bytes from row to row) fill one of AMX's registers.
    address: Address
    register: int


class TileStore(Attributed):  # (base, bytes from row to row)
    address: Address
    register: int


class TileZero(Attributed):
    register: int


class TileDot(Attributed):  # It adds the product of two tile registers to a third.
    instruction: Instruction
    sums: int
    lhs: int
    rhs: int


class Mma(Attributed):  # (a, b, accumulators)
    instruction: Instruction


class Wgmma(Attributed):  # (variable, a, b) start a batch. Both are offsets in shared memory, or a is a fragment.
    instruction: Instruction
    steps: int = 4  # So many instructions go along a line of K. A fragment says that by its length.
    accumulates: bool = True  # Otherwise the product replaces the variable's value.


class WgmmaWait(Attributed):  # (variable) has all batches added to it but the latest `pending`.
    pending: int


class AsyncCopy(Attributed):  # (target base, source base, [predicate]) move 16 bytes, or zeros, to shared memory.
    target: Address
    source: Address


class CopyWait(Attributed):  # All batches of copies are done but the latest `pending`.
    pending: int


class TensorCopy(Attributed):  # (target base, mbarrier, coordinates) have the TMA unit bring a tile to shared memory.
    target: Address
    source: Buffer
    tensor_map: TensorMap
    receivers: int  # So many workgroups of the cluster get it, each at the same place and with its own mbarrier.


class SetRegisters(Attributed):  # A warpgroup gives up registers, or waits for those that another has given up.
    change: Literal["dec", "inc"]
    count: int


Operation: TypeAlias = Fn | Op | Attributed
Kind: TypeAlias = Fn | Op | type[Attributed]

EFFECTS: set[Kind] = {Op.ASSIGN, Op.BREAK_IF, Op.KEEP_ALIVE, Op.BARRIER, Op.CLUSTER_BARRIER, Op.DEPENDENT_LAUNCH_WAIT}
EFFECTS |= {Store, Prefetch, Wgmma, WgmmaWait, AsyncCopy, Op.COPY_COMMIT, CopyWait}
EFFECTS |= {
    TensorCopy,
    Op.CLUSTER_STORE,
    Op.CLUSTER_ARRIVE,
    SetRegisters,
    Op.PROXY_FENCE,
    Op.EXIT,
    Op.LAUNCH_DEPENDENTS,
}
EFFECTS |= {TileLoad, TileStore, TileZero, TileDot}
EFFECTS |= {op for op in Op if op.name.startswith("MBARRIER")}

# An instruction takes about this many issue slots, and one if it is not listed.
COSTS: dict[Kind, float] = {
    Const: 0,
    Op.READ: 0,
    Op.ASSIGN: 0,
    Op.KEEP_ALIVE: 0,
    Fn.DIV: 4,
    Fn.REM: 5,
    Store: 2,
    Wgmma: 50,
}


def buffers_of(op: Operation) -> list[Buffer]:
    match op:
        case Load(address) | Store(address) | Prefetch(address) | TileLoad(address) | TileStore(address):
            return [address.buffer]
        case AsyncCopy(target, source):
            return [target.buffer, source.buffer]
        case TensorCopy(target, tensor):
            return [target.buffer, tensor]
    return [op.image] if isinstance(op, ReadImage) else []
