"""Going through a model that is cut with symbolic arrays in place of real ones, so that each piece is compiled before a
run reaches it. Both sides of a branch are taken, and a loop repeats until its shapes tell nothing new."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import count
from typing import Any

from fusewright.dtypes import BOOL, I64
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.structure import OnnxNode
from fusewright.index import Index, volume
from fusewright.runtime.signature import SymbolicArray, holds_sizes
from fusewright.runtime.sizes import any_number
from fusewright.runtime.source import Prepare, Run, Symbolic

MOST_ITERATIONS = 6

Items = list[Any]  # An item is a symbolic array, a list of them, or None.
Subgraph = Callable[[Items], list[Items]]  # A subgraph gives a list of items for each of its outcomes.


class Rehearsal:
    def __init__(self, prepare: Prepare) -> None:
        self._prepare, self._numbers = prepare, count()

    def piece(self, run: Run, inputs: Symbolic) -> list[Symbolic]:
        """What kernels compute is not known, so a result that could hold sizes holds new variables."""
        outcomes = self.merged(self._prepare(run, inputs))
        return [{name: self._with_any_elements(x) for name, x in outcome.items()} for outcome in outcomes]

    def branches(self, sides: Iterable[Subgraph]) -> list[Items]:
        """A side that works for no sizes is an error only for the runs that take it."""
        outcomes, errors = list[Items](), list[ModelError]()
        for side in sides:
            try:
                outcomes += side([])
            except ModelError as error:
                errors.append(error)
        if not outcomes:
            raise errors[0]
        return outcomes

    def loop(self, node: OnnxNode, body: Subgraph, carried: Items, in_strides: bool) -> list[Items]:
        """The body gives one result before the carried items: whether to go on, or how many iterations it took."""
        number = self._with_any_elements(SymbolicArray((), I64))
        second = self._with_any_elements(SymbolicArray((), I64)) if in_strides else SymbolicArray((), BOOL, (1,))
        states, size = [dict(enumerate(carried))], len(carried)
        for _ in range(MOST_ITERATIONS):
            results = [x[1:] for state in states for x in body([number, second, *state.values()])]
            following = self.merged([*states, *(dict(enumerate(x[:size])) for x in results)])
            if list(map(_pattern, following)) == list(map(_pattern, states)):
                iterations, rows = self._any_size(), results[0][size : len(results[0]) - in_strides]
                stacked = [SymbolicArray((iterations, *x.shape[in_strides:]), x.dtype) for x in rows]
                return [[*state.values(), *stacked] for state in states]
            states = following
        raise UnsupportedError(
            f"the model cannot be compiled for all its sizes ahead: {node} builds a sequence or a rank that grows with "
            "each iteration; load it without sizes="
        )

    def merged(self, states: Sequence[Mapping[Any, Any]]) -> list[Any]:
        """Return one state for each set of types, with a new variable wherever those states differ."""
        alike: dict[object, list[Mapping[Any, Any]]] = {}
        for state in states:
            alike.setdefault(tuple((name, _type(x)) for name, x in state.items()), []).append(state)
        return [reduce(self._joined, own) for own in alike.values()]

    def _joined(self, first: Mapping[Any, Any], second: Mapping[Any, Any]) -> dict[Any, Any]:
        fresh: dict[tuple[Index, Index], Index] = {}  # Numbers that are equal in each state stay equal.

        def join(a: Any, b: Any) -> Any:
            if not isinstance(a, SymbolicArray):
                return a and list(map(join, a, b))

            def number(x: Index, y: Index, dtype: Any = I64) -> Index:
                return x if x == y else fresh.setdefault((x, y), any_number(f"found{next(self._numbers)}", dtype))

            shape = tuple(map(number, a.shape, b.shape))
            pairs = zip(a.elements or (), b.elements or ()) if a.shape == b.shape else ()
            return SymbolicArray(shape, a.dtype, tuple(number(x, y, a.dtype) for x, y in pairs) or None)

        return {name: join(x, second[name]) for name, x in first.items()}

    def _any_size(self) -> Index:
        return any_number(f"found{next(self._numbers)}", I64)

    def _with_any_elements(self, x: SymbolicArray) -> SymbolicArray:
        if not (isinstance(size := volume(x.shape), int) and holds_sizes(x.dtype, size)):
            return x
        return x._replace(elements=tuple(any_number(f"found{next(self._numbers)}", x.dtype) for _ in range(size)))


def _type(item: Any) -> object:
    return tuple(map(_type, item)) if isinstance(item, list) else item and (item.dtype, item.ndim)


def _pattern(state: Mapping[Any, Any]) -> object:
    """Return a state without the names of its variables: its types, its fixed numbers, and which others are equal."""
    arrays = [x for item in state.values() for x in (item if isinstance(item, list) else [item]) if x]
    numbers = [n for x in arrays for n in (*x.shape, *(x.elements or ()))]
    return list(map(_type, state.values())), [n if isinstance(n, int) else -1 - numbers.index(n) for n in numbers]
