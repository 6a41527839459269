"""A loop stays within one plan. The body is traced once, and the iteration is a symbolic size in it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import views as v
from fusewright.graph.primitives import Input, Primitive, Reduce, View
from fusewright.graph.value import Stage, Value, apply, iota, placeholder
from fusewright.graph.walk import topological
from fusewright.index import (
    Index,
    at_most,
    axes_of,
    bounds,
    ceil_div,
    equal,
    specialise,
    variable,
    variables,
    volume,
    volume_hint,
)
from fusewright.index.expr import ITERATION

MOST_UNROLLED = 1 << 16
MOST_AHEAD = 256  # There is room for the rows of this many iterations of a loop that may stop.
ROW_BYTES_AHEAD = 1 << 18
LINE = 128  # No cache line of this many bytes holds both what an iteration reads and what it writes.

# From the iteration and the states, a body gives the next states and then its rows.
Body: TypeAlias = Callable[[Index, Sequence[Value]], Sequence[Value]]

_depth: ContextVar[int] = ContextVar("depth", default=0)


@dataclass(frozen=True, eq=False)
class Loop:
    """Each state lives in a ring of two rows. An iteration reads row `iteration % 2`, and writes the other."""

    name: str
    iteration: Index
    trips: Index
    rings: tuple[Value, ...]  # These are placeholders.
    captured: tuple[Value, ...]  # The body reads these as well.
    results: tuple[Value, ...]
    stops: bool  # It ends early, once its last result is false.


@dataclass(frozen=True)
class Repeated(Primitive):
    """A ring after the last iteration, or the rows of all iterations.

    The operands are the rings before the first iteration, and what the body has captured. No pass or kernel meets one,
    since `compiler/loops.py` cuts the graph here.
    """

    loop: Loop
    number: int  # This says which of the body's results it is.

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.loop.trips,)


def repeat(trips: Index, states: Sequence[Value], body: Body, settled: bool = False) -> list[Value]:
    """Return the states after at least one iteration, and the body's further results stacked along a new axis.

    Unless `settled`, the states may get other shapes in the first iteration, as a sum that starts from a scalar does.
    """
    if at_most(trips, 1):
        return _unrolled(1, states, body)
    if loop := _traced(trips, states, body, stops=False):
        ends = _ends(loop, states)
        return [_state(ring, trips, x) for ring, x in zip(ends, states)] + ends[len(states) :]
    return _unrolled(specialise(trips), states, body) if settled else _after_one_iteration(trips, states, body)


def repeat_while(states: Sequence[Value], body: Body) -> list[Value] | None:
    """Run some iterations of a loop that goes on while the body's last result is true.

    Return their number, the states after them, and rows of which so many count, or None if the states change shape.
    """
    if not (loop := _traced(MOST_AHEAD, states, body, stops=True)):
        return None
    row_bytes = sum(volume_hint(x.shape) * x.dtype.itemsize for x in loop.results[len(states) :])
    ends = _ends(replace(loop, trips=(trips := max(1, min(MOST_AHEAD, ROW_BYTES_AHEAD // row_bytes)))), states)
    so_far = apply(Fn.WHERE, ends[-1], trips, iota((trips,), axes_of((trips,))[0] + 1))
    iterations = v.reshape(Value(Reduce(Fn.MIN, (0,)), (so_far,), (1,), so_far.dtype), ())
    last = [apply(Fn.WHERE, iterations & 1, _state(ring, 1, x), _state(ring, 0, x)) for ring, x in zip(ends, states)]
    return [iterations, *last, *ends[len(states) :]]


def _traced(trips: Index, states: Sequence[Value], body: Body, stops: bool) -> Loop | None:
    iteration = variable(name := f"{ITERATION}{_depth.get()}", 0, bounds(trips)[1] - 1, example=0)
    rings = [placeholder(name, _ring(x).shape, x.dtype) for x in states]
    token = _depth.set(_depth.get() + 1)
    try:
        results = body(iteration, [_state(ring, iteration, x) for ring, x in zip(rings, states)])
    finally:
        _depth.reset(token)
    if not all(isinstance(x, Value) for x in results) or not all(map(_alike, states, results)):
        return None
    return Loop(name, iteration, trips, tuple(rings), _captured(results, rings, iteration), tuple(results), stops)


def _ends(loop: Loop, states: Sequence[Value]) -> list[Value]:
    shapes = [x.shape for x in loop.rings] + [(loop.trips, *x.shape) for x in loop.results[len(states) :]]
    operands = *map(_ring, states), *loop.captured
    return [Value(Repeated(loop, n), operands, shapes[n], x.dtype) for n, x in enumerate(loop.results)]


def row(x: Value, iteration: Index) -> Value:
    return _by_iteration(v.view(x, x.shape[1:], lambda point: (iteration, *point)), iteration)


def as_row(x: Value) -> tuple[Value, Index] | None:
    """Return what x is a `row` of, and the iteration, if that value is the same in all iterations."""
    if not isinstance(x.op, View) or x.op.valid or x.op.source[1:] != axes_of(x.shape) or not x.op.source:
        return None
    (whole,), iteration = x.operands, x.op.source[0]
    steady = not any(_has_iteration(*y.op.indices) or _is_ring(y) for y in topological([whole]))
    return (whole, iteration) if steady and _has_iteration(iteration) and whole.shape[1:] == x.shape else None


def _has_iteration(*indices: Index) -> bool:
    return any(var.name.startswith(ITERATION) for var in variables(*indices))


def _is_ring(x: Value) -> bool:
    return isinstance(x.op, Input) and x.op.name.startswith(ITERATION)


def counter(iteration: Index) -> Value:
    return _by_iteration(iota((), iteration), iteration)


def _by_iteration(value: Value, iteration: Index) -> Value:
    """Unlike other sizes, the iteration has no one value that tracing could read."""
    if variables(iteration):
        value.stage = Stage.RUN
    return value


def _alike(a: Value, b: Value) -> bool:
    return (a.dtype, a.rank) == (b.dtype, b.rank) and all(map(equal, a.shape, b.shape))


def _ring(state: Value) -> Value:
    size, line = volume(state.shape), LINE // state.dtype.itemsize
    return v.pad(v.reshape(state, (1, size)), [(0, 1), (0, ceil_div(size, line) * line - size)])


def _state(ring: Value, iteration: Index, like: Value) -> Value:
    return v.reshape(v.view(ring, (volume(like.shape),), lambda point: (iteration % 2, *point)), like.shape)


def _captured(results: Sequence[Value], rings: Sequence[Value], iteration: Index) -> tuple[Value, ...]:
    """Return the values that are the same in every iteration, and are results or operands of others."""
    changing, read = set(rings), dict.fromkeys(results)
    for value in topological(results):
        if not changing.isdisjoint(value.operands) or not variables(iteration).isdisjoint(variables(*value.op.indices)):
            changing.add(value)
            read |= dict.fromkeys(value.operands)
    return tuple(value for value in read if value not in changing)


def _after_one_iteration(trips: Index, states: Sequence[Value], body: Body) -> list[Value]:
    first, count = _unrolled(1, states, body), len(states)
    rest = repeat(trips - 1, first[:count], lambda iteration, states: body(iteration + 1, states), settled=True)
    return [*rest[:count], *map(v.concat, zip(first[count:], rest[count:]))]


def _unrolled(trips: int, states: Sequence[Value], body: Body) -> list[Value]:
    if trips > MOST_UNROLLED:
        raise ModelError(f"its states change their shapes, and {trips:,} steps are over the limit of {MOST_UNROLLED:,}")
    rows = []
    for iteration in range(trips):
        results = body(iteration, states)
        states = results[: len(states)]
        rows.append(results[len(states) :])
    return [*states, *(v.stack(parts, 0) for parts in zip(*rows))]
