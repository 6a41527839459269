"""Compiling makes millions of small objects, and Python's collector would take a third of the time to go over them
again and again. So it looks at each only once, soon after it was made and while it is still in a core's cache."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

# These count objects for each collection of the youngest, and those collections for one of the older.
SELDOM = 500_000, 1 << 30
FEW_OBJECTS = 5000
MANY_COLLECTIONS = 10

_Function = TypeVar("_Function", bound=Callable[..., Any])
_memos: list[Any] = []


def memoised(function: _Function) -> _Function:
    """The results are kept until the compilation ends."""
    _memos.append(memo := lru_cache(1 << 15)(function))
    return cast(_Function, memo)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """What is left is collected at the end of the outermost block, with the weights that it holds, so that no later
    run pauses for that."""
    usual, before = gc.get_threshold(), gc.get_stats()[0]["collections"]
    outermost = usual[:2] != SELDOM
    if outermost and usual[0]:  # A program may have turned the collector off.
        gc.set_threshold(*SELDOM)
    try:
        yield
    finally:
        if outermost:
            for memo in _memos:
                memo.cache_clear()
        if outermost and usual[0]:
            # What a long compilation leaves behind would soon set off a full collection.
            gc.collect(1 if gc.get_stats()[0]["collections"] < before + MANY_COLLECTIONS else 2)
            gc.set_threshold(*usual)


def collect_young() -> None:
    """Call this when much has just become garbage, as a kernel's instructions do once they are printed."""
    if gc.isenabled() and gc.get_count()[0] > FEW_OBJECTS:
        gc.collect(0)
