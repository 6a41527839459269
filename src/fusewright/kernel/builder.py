"""Writing a kernel: loops and branches over index expressions, their values in registers, and its memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from typing import TypeVar

from fusewright.collecting import memoised
from fusewright.dtypes import BOOL, I32, I64, U32, U64, DType
from fusewright.functions import Fn
from fusewright.index import (
    Expr,
    Index,
    Mask,
    Operation,
    Test,
    Var,
    bounds,
    ceil_div,
    counter,
    impossible,
    maximum,
    predicate,
    size_hint,
    substitute,
    unproven,
    variable,
    variables,
)
from fusewright.index.expr import Atom, from_terms
from fusewright.kernel.ceilings import Ceilings
from fusewright.kernel.ir import Emitter, Kernel, Reg, Scope, Unreachable, Variable, join, select
from fusewright.kernel.ops import Buffer, Loop, Op, Size, TensorCopy, buffers_of
from fusewright.machines.hardware import Hardware

SHARED_ALIGNMENT = 64
MOST_RESERVED = 1024  # An open extent with no more elements than this gets room for all of them.

T = TypeVar("T")


def lane(width: int) -> Index:
    """Return the lane number within a vector. An index that mentions it stands for a whole vector of indices."""
    return counter("@lane", width)


@memoised
def lanes_of(*indices: Index) -> int:
    for x in indices:
        for var in x.variables if isinstance(x, Expr) else ():
            if var.name == "@lane":
                return var.hi + 1
    return 1


class Builder(Emitter):
    def __init__(self, hardware: Hardware, workgroups: Index = 1, threads: int = 1) -> None:
        super().__init__(hardware)
        self.workgroups, self.threads = workgroups, threads
        self.after_wait: Scope | None = None
        self._ceilings = Ceilings()
        self.buffers: list[Buffer] = []
        self.shared_bytes: Index = 0
        self.occupancy, self.cluster = 0, 1
        self.exchanges: dict[tuple[DType, int], Buffer] = {}  # Threads exchange all values of one type in one place.
        self.gathered: dict[tuple[Buffer, Index, Mask], Reg] = {}  # These words were read from those addresses.
        self._symbols: dict[str, Reg] = {}
        self._names: dict[Reg, str] = {}
        self._indices: dict[tuple[Index, DType], Reg] = {}
        self.index_type = I32 if hardware.simt else I64
        self.workgroup = self.symbol(self.emit(Op.WORKGROUP, (), self.index_type), workgroups)
        self.thread = self.symbol(self.emit(Op.THREAD, (), self.index_type), threads)

    # Control flow

    def loop(self, count: Index, unroll: bool = False) -> Iterator[Index]:
        """`for i in k.loop(n)` traces its body once, as a loop in the kernel. Unrolled, it traces it n times."""
        if isinstance(count, int) and (unroll or count <= 1):
            yield from range(count)
        else:
            yield from self.repeat(count)

    def repeat(self, count: Index) -> Iterator[Index]:
        """Make a loop in the kernel even for one iteration, so that `break_if` can end it."""
        if count != 0:
            loop = Loop(min(bounds(count)[1], max(1, size_hint(count))))
            with self.nested(loop, [self.index(count)], self._type_for(count)) as reg:
                yield self.symbol(reg, count)

    def set_bits(self, word: Reg) -> Iterator[Index]:
        """Loop over the positions of the ones in a 64-bit word, lowest first."""
        rest = Variable(word)
        for _ in self.loop(self.symbol(self.emit(Op.POPCOUNT, [word], self.index_type), 65)):
            bits = rest.value
            rest.value = bits & (bits - 1)
            yield self.symbol(self.emit(Op.TRAILING_ZEROS, [bits], self.index_type), 64)

    @contextmanager
    def when(self, *tests: Test) -> Iterator[None]:
        """Run a block where all tests hold, as in `with k.when(row < m)`. What ranges can settle costs no branch."""
        if not (mask := predicate(*tests)):
            yield
        elif impossible(mask):
            outer, self.reachable = self.reachable, False
            with suppress(Unreachable):
                yield
            self.reachable = outer
        else:
            with self.when_any(self.holds(mask)):
                yield

    def cases(self, *cases: tuple[Test, T]) -> Iterator[T]:
        """Trace a loop's body once for each value, in a branch on its test. Generators branch this way."""
        for test, value in cases:
            if not impossible(predicate(test)):
                with self.when(test):
                    yield value

    def break_if(self, condition: Reg) -> None:
        """This belongs in the body of `repeat`, and in no branch there."""
        self.here(Op.BREAK_IF, (condition,))

    def barrier(self) -> None:
        if self.threads > 1:
            self.here(Op.BARRIER)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark the part of a kernel that depends on earlier kernels. Loads of constants move to before the wait."""
        if not self.hardware.dependent_launch:
            yield
            return
        with self.nested(Op.DEPENDENT_LAUNCH_WAIT, ()):
            self.after_wait = self.scope
            yield

    @contextmanager
    def before_wait(self) -> Iterator[None]:
        """Mark work on constants that should be under way while the previous kernel ends."""
        scope, opened = self.scope, self.open
        if scope is self.after_wait:
            self.scope, self.open = self.root, [self.root]
        yield
        self.scope, self.open = scope, opened

    def launch_dependents(self) -> None:
        """Let the next kernel start to load its weights even before the previous one has ended."""
        if self.hardware.dependent_launch:
            self.here(Op.LAUNCH_DEPENDENTS, scope=self.root)

    def load_late(self) -> None:
        """From here on, loads of constants stay where they are written: there are no registers to hold them longer."""
        self.after_wait = None

    # Indices

    def symbol(self, reg: Reg, extent: Index) -> Index:
        """Make an index variable of a register that holds a number in [0, extent)."""
        return counter(self._name(reg), extent)

    def below(self, x: Index, extent: Index) -> Index:
        """Make x a variable of its own, with the promise that it lies in [0, extent)."""
        return self.symbol(self.index(x), extent)

    def opaque(self, x: Index) -> Index:
        """Make x a variable of its own, so that what is derived from it is not taken apart and computed afresh."""
        if not isinstance(x, Expr) or x.atom:
            return x
        name = self._name(self.index(x))
        self._ceilings.meanings[name] = x
        return variable(name, *bounds(x))

    def between(self, x: Index, lo: int, hi: int) -> Index:
        """Give x the bounds that a branch has made sure of."""
        return lo if lo >= hi else variable(self._name(self.index(x)), lo, hi)

    def _name(self, reg: Reg) -> str:
        name = self._names.setdefault(reg, f"@{len(self._names):03}")
        self._symbols[name] = reg
        return name

    def lanes(self, *indices: Index) -> int:
        """Count the lanes of indices that may also mention a vector that was made a `symbol`."""
        vectors = (self._symbols[var.name].lanes for var in variables(*indices) if var.name in self._symbols)
        return max(lanes_of(*indices), 1, *vectors)

    @staticmethod
    def fits_int32(x: Index) -> bool:
        lo, hi = bounds(x)
        return max(-lo, hi) < 2**31 - 1

    def _type_for_both(self, a: Index, b: Index) -> DType:
        narrow = self.fits_int32(a) and self.fits_int32(b) and self.lanes(a, b) > 1
        return I32 if narrow else max(self._type_for(a), self._type_for(b))

    def _type_for(self, x: Index) -> DType:
        if self.fits_int32(x):  # A vector of 32-bit indices takes half the registers.
            return I32 if isinstance(x, Expr) and self.lanes(x) > 1 else self.index_type
        return I32 if self.index_type == I32 and self._ceilings.may_narrow(x) else I64

    def index(self, x: Index, dtype: DType | None = None) -> Reg:
        """Compute an index expression. Terms are added outermost first, so partial sums are hoisted."""
        dtype = dtype or self._type_for(x)
        if not isinstance(x, Expr):
            return self.const(x, dtype)
        if (x, dtype) not in self._indices:
            terms = []
            for monomial, coefficient in x.ordered:
                factors = [self._atom(atom).cast(dtype) for atom in monomial]
                factors += [self.const(coefficient, dtype)] if coefficient != 1 or not factors else []
                terms.append(self._chain(Fn.MUL, factors))
            self._indices[x, dtype] = self._chain(Fn.ADD, terms)
        return self._indices[x, dtype]

    def _chain(self, fn: Fn, regs: Sequence[Reg]) -> Reg:
        return reduce(lambda a, b: self.apply(fn, a, b), sorted(regs, key=lambda reg: (reg.lanes, reg.scope.depth)))

    def _atom(self, atom: Atom) -> Reg:
        if isinstance(atom, Var):
            if atom.name == "@lane":
                return join([self.const(number, I32) for number in range(atom.hi + 1)])
            if atom.name in self._symbols:
                return self._symbols[atom.name]
            return self.emit(Size(atom.name), (), self._type_for(from_terms({(atom,): 1})))
        assert isinstance(atom, Operation)
        if (numbers := _in_each_lane(whole := from_terms({(atom,): 1}))) is not None:
            return join([self.const(n, self._type_for(whole)) for n in numbers])
        left, right = atom.left, atom.right
        if atom.kind in ("min", "max"):
            dtype = self._type_for_both(left, right)
            a, b = self.index(left, dtype), self.index(right, dtype)
            return select(a < b, a, b) if atom.kind == "min" else select(a < b, b, a)
        # Machines truncate, which is flooring only for a dividend that is not negative: add whole periods until it is.
        right = maximum(right, 1)
        periods = max(0, -(bounds(left)[0] // bounds(right)[0]))
        # Open sizes can make that too many. But ~(~x // d) is x // d as well.
        if periods * bounds(right)[1] > (2**61 if self.index_type == I64 else 2**31):
            dtype = self._type_for_both(left, right)
            x, d, unsigned = self.index(left, dtype), self.index(right, dtype), U32 if dtype == I32 else U64
            sign = select(x < 0, self.const(-1, dtype), 0)
            floor = ((x ^ sign).cast(unsigned) / d.cast(unsigned)).cast(dtype) ^ sign
            return floor if atom.kind == "//" else x - floor * d
        left += periods * right
        dtype = self._type_for_both(left, right)
        a, b = (self.index(x, dtype).cast(U32 if dtype == I32 else U64) for x in (left, right))
        b = self.const(right, b.dtype) if isinstance(right, int) and a.lanes > 1 else b  # LLVM multiplies by a literal.
        result = (a / b if atom.kind == "//" else a % b).cast(dtype)
        return result - periods if periods and atom.kind == "//" else result

    def holds(self, *tests: Test) -> Reg:
        """Compute whether all tests hold: one boolean if the lanes must agree, and otherwise a vector of them."""
        flags = []
        for margin in uniform(predicate(*tests)):
            if (numbers := _in_each_lane(margin)) is not None:
                flags.append(join([self.const(n >= 0, BOOL) for n in numbers]))
                continue
            offset = margin.terms.get((), 0) if isinstance(margin, Expr) else 0
            dtype = self._type_for_both(margin - offset, offset)
            flags.append(self.index(margin - offset, dtype) >= -offset)
        return self._chain(Fn.AND, flags) if flags else self.const(True, BOOL)

    # Memory

    def argument(self, dtype: DType, constant: bool = False, image_width: int | None = None) -> Buffer:
        self.buffers.append(Buffer(dtype, constant, image_width=image_width))
        return self.buffers[-1]

    def shared(self, dtype: DType, count: Index, alignment: int = SHARED_ALIGNMENT) -> Buffer:
        """Allocate an array that the threads of one workgroup share. On a CPU its length may be open."""
        self.shared_bytes += -self.shared_bytes % alignment
        buffer = Buffer.in_shared(dtype, self.shared_bytes)
        self.shared_bytes += ceil_div(count * dtype.itemsize, SHARED_ALIGNMENT) * SHARED_ALIGNMENT
        return buffer

    def finish(self, name: str) -> Kernel:
        self._ceilings.guard()
        self.root.prune(set())
        ops = [reg.op for reg in self.root.walk() if reg.kind is not reg.op]
        used = {buffer for op in ops for buffer in buffers_of(op)}
        buffers = tuple(buffer for buffer in self.buffers if buffer in used)
        maps = tuple(dict.fromkeys((op.source, op.tensor_map) for op in ops if isinstance(op, TensorCopy)))
        in_maps = variables(*(x for _, tensor_map in maps for x in (*tensor_map.extents, *tensor_map.strides)))
        sizes = tuple(sorted({op.name for op in ops if isinstance(op, Size)} | {var.name for var in in_maps}))
        launch = self.workgroups, self.threads, self.shared_bytes, self.occupancy, self.cluster
        return Kernel(name, buffers, sizes, self.root, *launch, maps)


def room_for(extent: Index, hardware: Hardware) -> Index:
    """Say how many elements of shared memory to set aside for an extent. A constant keeps addresses simple, but a CPU
    can also find out when it runs."""
    most = bounds(extent)[1]
    return most if most <= MOST_RESERVED or hardware.simt else extent


def _in_each_lane(x: Index) -> list[int] | None:
    """List the values of an index that depends on the lane number alone."""
    if [var.name for var in variables(x)] != ["@lane"]:
        return None
    return [size_hint(substitute([x], {"@lane": number})[0]) for number in range(lanes_of(x))]


@memoised
def uniform(mask: Mask) -> Mask:
    """Return the conditions left to check, each without the lane number if all lanes give the same answer."""
    result = []
    for margin in unproven(mask):
        coarse = margin // lanes_of(margin)  # This has the same sign.
        result.append(coarse if lanes_of(coarse) == 1 else margin)
    return unproven(result)
