"""Questions about symbolic sizes. An answer that ranges cannot prove comes from the sizes seen while tracing, and is
recorded as a guard: the compiled variant serves only sizes that give the same answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from fusewright.collecting import memoised
from fusewright.index.expr import Expr, Index, Var, fold, maximum, never_negative, variables

TYPICAL_SIZE = 64  # This stands in for a size that no run has given a value yet.

_T = TypeVar("_T")


class Reason(Enum):
    """Why there is a guard, which tells what becomes of the sizes that it turns away."""

    CHOICE = auto()  # They need other code.
    REQUIREMENT = auto()  # They are an error.
    NO_BROADCAST = auto()  # Unless they are an error, one of two extents is 1 there and is broadcast.
    BROADCAST = auto()  # They need no broadcast, where these sizes do.
    LIMIT = auto()  # They need other code, but are so large that they are not expected unless declared.
    SPECIALISATION = auto()  # Each of them needs code of its own.


class Guard(NamedTuple):
    reason: Reason
    asker: str


Guards = dict[Index, Guard]  # Each key is an expression that must be >= 0. They are in the order of their making.

_recorder: ContextVar[tuple[Guards, Callable[[], str]] | None] = ContextVar("recorder", default=None)
_reason: ContextVar[Reason] = ContextVar("reason", default=Reason.CHOICE)
_hints: ContextVar[tuple[tuple[str, int], ...]] = ContextVar("hints", default=())
_branchless: ContextVar[bool] = ContextVar("branchless", default=False)


@contextmanager
def _setting(setting: ContextVar[_T], value: _T) -> Iterator[None]:
    token = setting.set(value)
    try:
        yield
    finally:
        setting.reset(token)


@contextmanager
def recording(asker: Callable[[], str] = str, branchless: bool = False) -> Iterator[Guards]:
    """Collect the guards made inside the block. For `branchless`, see `stays_open`."""
    guards = Guards()
    with _setting(_recorder, (guards, asker)), _setting(_branchless, branchless):
        yield guards


@contextmanager
def hinting(sizes: Mapping[str, int]) -> Iterator[None]:
    """Inside the block, `size_hint` takes the variables of these names to have these values."""
    with _setting(_hints, tuple((dict(_hints.get()) | dict(sizes)).items())):
        yield


class Settings(NamedTuple):
    """All that the answers depend on, besides the questions."""

    asker: str
    branchless: bool
    hints: tuple[tuple[str, int], ...]


def settings() -> Settings:
    return Settings(recorder[1]() if (recorder := _recorder.get()) else "", _branchless.get(), _hints.get())


@contextmanager
def recording_under(settings: Settings) -> Iterator[Guards]:
    """Record the guards of work that is done elsewhere, or is used again. Its guards are then for `assume_all`."""
    with recording(lambda: settings.asker, settings.branchless) as guards, _setting(_hints, settings.hints):
        yield guards


def assume_all(guards: Guards) -> None:
    if recorder := _recorder.get():
        recorder[0].update(guards | recorder[0])


def size_hint(x: Index) -> int:
    """Return a representative value, for estimating costs. It promises nothing about any run."""
    if not isinstance(x, Expr):
        return x
    hinted = _value(x, _hints.get())
    return hinted if hinted > 0 else traced(x)


def traced(x: Index) -> int:
    """Return the value for the sizes of the run that is being traced."""
    return _value(x, ()) if isinstance(x, Expr) else int(x)


@memoised
def _value(x: Expr, hints: tuple[tuple[str, int], ...]) -> int:
    given = dict(hints)
    return int(fold(x, lambda var: given[var.name] if var.name in given else _example(var)))


def _example(var: Var) -> int:
    if var.example is not None:
        return var.example
    return var.lo if var.name[0] in "#@" else TYPICAL_SIZE


def is_open(x: Index) -> bool:
    """A sketch checks its operators before any size has a value; they are checked again when it has."""
    return any(var.example is None for var in variables(x))


def stays_open(x: Index) -> bool:
    """Tell whether a choice that depends on x should be made by index arithmetic, which is right for all sizes.

    A guard gives simpler addresses, and so serves the usual sizes. One branchless trace then serves all the others."""
    return isinstance(x, Expr) and (_branchless.get() or is_open(x))


def _assume(condition: Index, expected: bool = True) -> None:
    if (recorder := _recorder.get()) and condition not in recorder[0] and not never_negative(condition):
        recorder[0][condition] = Guard(_reason.get() if expected else Reason.CHOICE, recorder[1]())


def at_most(a: Index, b: Index) -> bool:
    """Tell whether a <= b. For sizes without a value yet, yes unless that is impossible."""
    if not isinstance(room := b - a, Expr):
        return room >= 0
    if is_open(room):
        return not never_negative(-room - 1)
    answer = traced(room) >= 0
    _assume(room if answer else -room - 1, answer)
    return answer


def equal(a: Index, b: Index) -> bool:
    """Tell whether a == b. For sizes without a value yet, yes unless that is impossible."""
    difference = a - b
    if not isinstance(difference, Expr):
        return difference == 0
    if is_open(difference) or traced(difference) == 0:
        return at_most(a, b) and at_most(b, a)
    _assume(distance(a, b) - 1, expected=False)
    return False


def distance(a: Index, b: Index) -> Index:
    return maximum(a - b, b - a)


def expect_at_most(a: Index, b: Index) -> bool:
    """`at_most` for a caller that raises an error otherwise, so that no variant need be looked for there."""
    if not isinstance(b - a, Expr):
        return at_most(a, b)
    with _setting(_reason, Reason.REQUIREMENT):
        return at_most(a, b)


def expect_equal(a: Index, b: Index) -> bool:
    """This is `equal` for a caller that raises an error otherwise."""
    if a == b:
        return True
    with _setting(_reason, Reason.REQUIREMENT):
        return equal(a, b)


def needs_no_broadcast(a: Index, b: Index) -> bool:
    """`equal` for two extents of which either might be 1 instead."""
    if is_open(a - b) or traced(a) == traced(b):
        with _setting(_reason, Reason.NO_BROADCAST):
            return equal(a, b)
    with _setting(_reason, Reason.BROADCAST):
        return not (at_most(a + 1, b) if traced(a) < traced(b) else at_most(b + 1, a))


def is_within(x: Index, limit: int) -> bool:
    """This is `at_most` for a limit that few models ever reach."""
    with _setting(_reason, Reason.LIMIT):
        return at_most(x, limit)


def is_empty(shape: Iterable[Index]) -> bool:
    """Only yes is a promise: the kernels for a tensor that has elements also serve sizes that leave it none."""
    return any(traced(extent) < 1 and at_most(extent, 0) for extent in shape)


def specialise(x: Index) -> int:
    """Return the value of a size, at the price of compiling again whenever it changes."""
    if isinstance(x, Expr):
        with _setting(_reason, Reason.SPECIALISATION):
            equal(x, traced(x))
    return traced(x)
