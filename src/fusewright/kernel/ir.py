"""Registers, scopes and kernels.

Python's operators on a register add instructions to its kernel, so `above / fma(power, c - r, above)` is three of them.
Values are numbered as they are made: equal instructions are shared, and each pure one goes in the outermost scope that
has its operands. Schedules therefore never hoist anything themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from fusewright.dtypes import BOOL, DType, is_float
from fusewright.functions import COMPARISONS, Fn
from fusewright.index import Index
from fusewright.index.tensor_map import TensorMap
from fusewright.kernel.ops import COSTS, EFFECTS, Attributed, Buffer, Const, Kind, Loop, Op, Operation, Permute, Slice
from fusewright.machines.hardware import Hardware


def _operator(fn: Fn, reflected: bool = False) -> Callable[[Reg, Reg | float], Reg]:
    return (lambda x, y: x.k.apply(fn, y, x)) if reflected else (lambda x, y: x.k.apply(fn, x, y))


class Reg:
    """An instruction and the vector that it gives. A number beside it takes its type, and a scalar its lanes."""

    __slots__ = ("args", "body", "dtype", "k", "kind", "lanes", "op", "scope")

    def __init__(self, k: Emitter, op: Operation, args: Sequence[Reg], dtype: DType, lanes: int, scope: Scope) -> None:
        self.k, self.op, self.args, self.dtype, self.lanes, self.scope = k, op, tuple(args), dtype, lanes, scope
        self.kind: Kind = type(op) if isinstance(op, Attributed) else op
        self.body: Scope | None = None

    __add__, __radd__ = _operator(Fn.ADD), _operator(Fn.ADD, reflected=True)
    __sub__, __rsub__ = _operator(Fn.SUB), _operator(Fn.SUB, reflected=True)
    __mul__, __rmul__ = _operator(Fn.MUL), _operator(Fn.MUL, reflected=True)
    __truediv__, __rtruediv__ = _operator(Fn.DIV), _operator(Fn.DIV, reflected=True)
    __mod__, __lshift__, __rshift__ = _operator(Fn.REM), _operator(Fn.SHL), _operator(Fn.SHR)
    __and__, __or__, __xor__ = _operator(Fn.AND), _operator(Fn.OR), _operator(Fn.XOR)
    __lt__, __gt__ = _operator(Fn.LT), _operator(Fn.LT, reflected=True)
    __le__, __ge__ = _operator(Fn.LE), _operator(Fn.LE, reflected=True)
    __eq__, __ne__ = _operator(Fn.EQ), _operator(Fn.NE)  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Reg:
        return self.k.apply(Fn.NEG, self)

    def __abs__(self) -> Reg:
        return self.k.apply(Fn.ABS, self)

    def __invert__(self) -> Reg:
        return self.k.apply(Fn.NOT, self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a register has no value until its kernel runs; use k.when or select")

    @property
    def constant(self) -> float | None:
        return self.op.number if isinstance(self.op, Const) else None

    def cast(self, dtype: DType) -> Reg:
        return self if self.dtype == dtype else self.k.emit(Fn.CAST, (self,), dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Reg:
        x = self.args[0] if self.op is Fn.BITCAST else self
        return (
            x if x.dtype == dtype else x.k.emit(Fn.BITCAST, (x,), dtype, x.lanes * x.dtype.itemsize // dtype.itemsize)
        )

    def splat(self, lanes: int) -> Reg:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"cannot widen {self.lanes} lanes to {lanes}"
        if isinstance(self.op, Const):
            return self.k.const(self.op.number, self.dtype, lanes)
        return self.k.emit(Op.SPLAT, (self,), self.dtype, lanes)

    def slice(self, first: int, lanes: int = 1) -> Reg:
        if self.lanes in (1, lanes):
            return self
        if self.op is Op.JOIN and all(part.lanes == lanes for part in self.args) and first % lanes == 0:
            return self.args[first // lanes]
        return self.k.emit(Slice(first), (self,), self.dtype, lanes)


def join(parts: Sequence[Reg]) -> Reg:
    first = parts[0]
    return first if len(parts) == 1 else first.k.emit(Op.JOIN, parts, first.dtype, sum(part.lanes for part in parts))


def permute(a: Reg, b: Reg, picks: Iterable[int]) -> Reg:
    op = Permute(tuple(picks))
    return a.k.emit(op, (a, b), a.dtype, len(op.picks))


def fma(a: Reg, b: Reg | float, c: Reg | float) -> Reg:
    return a.k.apply(Fn.FMA, a, b, c)


def select(condition: Reg, a: Reg | float, b: Reg | float) -> Reg:
    return condition.k.apply(Fn.WHERE, condition, a, b)


class Variable:
    """A register that can be assigned again, as in `total.value += x`."""

    def __init__(self, initial: Reg, scope: Scope | None = None) -> None:
        """It is declared where the kernel is being written, unless an outer scope is given."""
        self.initial, self.dtype, self.lanes = initial, initial.dtype, initial.lanes
        self.reg = initial.k.here(Op.VARIABLE, (initial,), self.dtype, self.lanes, scope)

    @property
    def value(self) -> Reg:
        return self.reg.k.here(Op.READ, (self.reg,), self.dtype, self.lanes)

    @value.setter
    def value(self, x: Reg) -> None:
        x.k.here(Op.ASSIGN, (self.reg, x.splat(self.lanes)))


@dataclass(eq=False)
class Scope:
    depth: int
    code: list[Reg] = field(default_factory=list)
    numbered: dict[Hashable, Reg] = field(default_factory=dict)  # These values were already computed here.

    def walk(self) -> Iterator[Reg]:
        for reg in self.code:
            yield reg
            if reg.body:
                yield from reg.body.walk()

    def cost(self, one_branch: bool = False, register_bytes: int = 0) -> float:
        """Estimate the instructions of one run through this scope; with `one_branch`, only its longest counts.
        With `register_bytes`, an instruction counts once for each register that it fills or joins."""

        def own(reg: Reg) -> float:
            count = reg.op.typical_count or 1 if isinstance(reg.op, Loop) else 1
            if register_bytes and not reg.body:
                joined = len(reg.args) - 1 if reg.op is Op.JOIN else 0
                count = max(joined, -(-reg.lanes * reg.dtype.itemsize // register_bytes))
            return count * (reg.body.cost(one_branch, register_bytes) if reg.body else COSTS.get(reg.kind, 1))

        costs = list(map(own, self.code))
        branches = sorted(cost for reg, cost in zip(self.code, costs) if one_branch and reg.op is Op.IF)
        return sum(costs) - sum(branches[:-1])

    def prune(self, live: set[Reg]) -> None:
        """Drop the instructions that no effect depends on."""
        kept = []
        for reg in reversed(self.code):
            if reg.body:
                reg.body.prune(live)
            if reg in live or reg.kind in EFFECTS or (reg.body and reg.body.code):
                live.update(reg.args)
                kept.append(reg)
        self.code = kept[::-1]


class Unreachable(Exception):
    """Python's `with` cannot skip its body, so a branch that is never taken is left at its first instruction."""


class Emitter:
    """The instructions of a kernel that is being written."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.reachable = hardware, True
        self.root = self.scope = Scope(0)
        self.open = [self.root]
        self.widened_from: dict[Reg, Reg] = {}  # Each of these float32 values is exactly that 16-bit one.
        self.narrowed_from: dict[Reg, Reg] = {}  # Each of these narrow integers is exactly that 32-bit number.
        self._constants: dict[tuple[str, DType, int], Reg] = {}

    def emit(self, op: Operation, args: Sequence[Reg], dtype: DType, lanes: int = 1, outermost: int = 0) -> Reg:
        """Add a pure instruction, no further out than scope number `outermost`."""
        key, depth = (op, dtype, lanes, *map(id, args)), 0
        for arg in args:
            if arg.scope.depth > depth:
                depth = arg.scope.depth
        for scope in self.open[depth:] if outermost else self.open[depth : depth + 1]:
            if (found := scope.numbered.get(key)) is not None:
                return found
        scope = self.open[max(depth, outermost)]
        reg = scope.numbered[key] = self.here(op, args, dtype, lanes, scope)
        return reg

    def here(
        self, op: Operation, args: Sequence[Reg] = (), dtype: DType = BOOL, lanes: int = 1, scope: Scope | None = None
    ) -> Reg:
        """Add an instruction that must happen exactly at this point."""
        if not self.reachable:
            raise Unreachable
        reg = Reg(self, op, args, dtype, lanes, scope or self.scope)
        reg.scope.code.append(reg)
        return reg

    def const(self, number: float, dtype: DType, lanes: int = 1) -> Reg:
        number = float(number) if is_float(dtype) else int(number)
        if (key := (repr(number), dtype, lanes)) not in self._constants:  # Unlike ==, repr tells -0.0 from 0.0.
            self._constants[key] = self.here(Const(number), (), dtype, lanes, self.root)
        return self._constants[key]

    def apply(self, fn: Fn, *args: Reg | float) -> Reg:
        dtype, lanes = None, args[0].lanes if isinstance(args[0], Reg) else 1
        for arg in args[1:] if fn is Fn.WHERE else args:
            if isinstance(arg, Reg):
                assert dtype is None or arg.dtype == dtype, f"{fn} needs operands of one type; cast them"
                dtype, lanes = arg.dtype, max(lanes, arg.lanes)
        assert dtype is not None
        regs = [arg.splat(lanes) if isinstance(arg, Reg) else self.const(arg, dtype, lanes) for arg in args]
        return self.emit(fn, regs, BOOL if fn in COMPARISONS else dtype, lanes)

    @contextmanager
    def nested(self, op: Operation, args: Sequence[Reg], dtype: DType = BOOL) -> Iterator[Reg]:
        """Add an instruction whose body is what the block emits."""
        if not self.reachable:
            raise Unreachable
        outer, reg = self.scope, Reg(self, op, args, dtype, 1, Scope(len(self.open)))
        self.scope = reg.body = reg.scope
        self.open.append(self.scope)
        yield reg
        self.open.pop()
        self.scope = outer
        outer.code.append(reg)  # It goes in only now, after whatever was hoisted out of its body.

    def when_any(self, flags: Reg) -> AbstractContextManager[Reg]:
        """Run a block if any lane is true, for conditions that were computed from data."""
        return self.nested(Op.IF, [flags])

    def in_reach(self, reg: Reg) -> bool:
        """Tell whether the scope that computed a value is still open."""
        return reg.scope.depth < len(self.open) and self.open[reg.scope.depth] is reg.scope


@dataclass(frozen=True)
class Kernel:
    """Its arguments are `buffers`, `sizes` and `tensor_maps`. It runs as so many `workgroups` of `threads`."""

    name: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[str, ...]
    body: Scope
    workgroups: Index
    threads: int
    shared_bytes: Index
    occupancy: int = 0  # So many workgroups must fit on one SM, which limits their registers; 0 leaves it open.
    cluster: int = 1  # So many neighbouring workgroups run together.
    tensor_maps: tuple[tuple[Buffer, TensorMap], ...] = ()
