"""Assignment and views as NumPy has them, on top of terms that never change.

A value and its views share one `Storage`, which holds the current term of the whole. A view is a path of `Lens`es from
there. Writing to it makes a new term for the whole, and every other view is read from that when it is next used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from fusewright.errors import ModelError
from fusewright.frontends.sketch.calls import Term


class Order(IntEnum):
    """What is certain of the way in which NumPy would lay a value out. That decides whether a reshape is a view."""

    UNKNOWN = 0
    ROW_MAJOR = 1  # The axes are in C's order, perhaps with gaps.
    CONTIGUOUS = 2


@dataclass(frozen=True)
class Lens:
    """One step from a value to a view of it. `write(whole, part)` is the new whole; a read-only view has none."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any] | None = None
    key: object = None  # If the step is a subscript, this is it.


class Storage:
    """`kin` is a storage that NumPy may or may not share with this one, as its layout in memory decides."""

    def __init__(self, term: Term, kin: "Storage | None" = None) -> None:
        self._term: Term | None = term
        self._kin: list[Storage] = kin._kin if kin else []
        self._kin.append(self)

    @property
    def term(self) -> Term:
        if self._term is None:
            raise ModelError(
                "a value was changed in place, and this one may or may not be a view of it in NumPy, where a reshape "
                "of a transposed or sliced array sometimes copies; write .copy() after the reshape, or y = y + ..."
            )
        return self._term

    @term.setter
    def term(self, term: Term) -> None:
        for other in self._kin:
            other._term = None
        self._term, self._kin = term, [self]
