"""Watching the compiler work, as `fusewright explain --ir` and the tests do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from fusewright.graph import Value
from fusewright.kernel.ir import Kernel

IR: TypeAlias = Sequence[Value] | Kernel  # A graph is its outputs.

_observers: list[Callable[[str, IR], None]] = []


@contextmanager
def observing(observer: Callable[[str, IR], None]) -> Iterator[None]:
    """Inside the block, `observer` is given a title and each traced graph, each graph that a pass changed, and each
    kernel, from whichever thread compiles them."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def is_observed() -> bool:
    return bool(_observers)


def show(title: str, ir: IR) -> None:
    for observer in _observers:
        observer(title, ir)
