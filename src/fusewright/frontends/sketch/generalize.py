"""One recording with symbolic sizes, from recordings of one function at several fixed sizes.

A function is only ever traced with plain integers for sizes, so it may use them in any way it likes. Where the traces
then differ in nothing but numbers that follow the inputs' sizes, they are one program.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations_with_replacement
from math import prod
from typing import Any

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch.recording import Recording
from fusewright.frontends.sketch.sizes import named_size
from fusewright.index import Index, substitute, volume
from fusewright.index.expr import to_json

FEW = 8

Numbers = tuple[int, ...]  # The sizes of all inputs come first, and then the integers among the arguments of all calls.


def _with_numbers(script: dict[str, Any], size: Callable[[int], Any], argument: Callable[[int], Any]) -> dict[str, Any]:
    """Return a script with `size` applied to each size of an input, and then `argument` to each integer in a call."""

    def visit(x: Any) -> Any:
        if isinstance(x, dict) and x.keys() <= {"dict", "slice"}:
            return {
                tag: {k: visit(v) for k, v in body.items()} if tag == "dict" else visit(body) for tag, body in x.items()
            }
        return [visit(item) for item in x] if isinstance(x, list) else argument(x) if type(x) is int else x

    return script | {
        "inputs": [[name, [size(n) for n in shape], dtype] for name, shape, dtype in script["inputs"]],
        "steps": [step | {"arguments": visit(step["arguments"])} for step in script["steps"]],
        "outputs": [[name, None, *rest] for name, _, *rest in script["outputs"]],
    }


def dissect(recording: Recording) -> tuple[str, Numbers]:
    """Return what stays of a recording without its integers, and those."""
    numbers: list[int] = []
    form = _with_numbers(recording.script, numbers.append, numbers.append)
    return json.dumps([form, recording.parts_digests]), tuple(numbers)


class Pattern:
    """Each number of a recording as an expression of symbolic sizes."""

    def __init__(self, expressions: Sequence[Index], sizes: int) -> None:
        self.expressions = expressions
        self.sizes = sizes  # This many of the numbers, from the first, are sizes of inputs.

    @staticmethod
    def of(recording: Recording, seen: Sequence[Numbers]) -> "Pattern | None":
        """Return the pattern that all of `seen` follow, if there is one and the recording's operators allow its sizes.
        An input that has changed along one axis may well change along its others, so those are opened too."""
        return Pattern._of(recording, seen, foreseeing=True) or Pattern._of(recording, seen, foreseeing=False)

    @staticmethod
    def _of(recording: Recording, seen: Sequence[Numbers], foreseeing: bool) -> "Pattern | None":
        columns = list(zip(*seen))
        count = sum(len(info.shape or ()) for info in recording.inputs.values())
        changing = dict.fromkeys(column for column in columns[:count] if len(set(column)) > 1)
        symbols = {column: named_size(f"size{number}") for number, column in enumerate(changing)}
        foreseen = {place: columns[place] for place in _likely_to_change(recording, columns) if foreseeing}
        others = {column: named_size(f"other{place}") for place, column in foreseen.items()}
        expressions = []
        for place, column in enumerate(columns):
            is_size = place in foreseen or column[0] > FEW  # A small argument is more likely the number of an axis.
            found = (
                symbols.get(column) or (is_size and others.get(column)) or next(_explanations(column, symbols), None)
            )
            if found is None:
                return None
            expressions.append(found)
        pattern = Pattern(expressions, count)
        try:
            if symbols:
                pattern.applied_to(recording).check()
        except (ModelError, UnsupportedError):  # For example, `unstack` refuses a symbolic axis.
            return None
        return pattern

    def covers(self, numbers: Numbers) -> bool:
        """Tell whether the expressions give these numbers, for the sizes among them."""
        sizes = {str(e): n for e, n in zip(self.expressions[: self.sizes], numbers) if not isinstance(e, int)}
        return substitute(self.expressions, sizes) == numbers

    def applied_to(self, recording: Recording) -> Recording:
        """Return the recording with the expressions in place of its numbers."""
        remaining = iter(self.expressions)

        def written(spell: Callable[[Index], Any]) -> Callable[[int], Any]:
            return lambda _: x if isinstance(x := next(remaining), int) else spell(x)

        script = _with_numbers(recording.script, written(str), written(lambda x: {"size": to_json(x)}))
        return Recording(script, recording.constants, recording.models)


def _likely_to_change(recording: Recording, columns: Sequence[Numbers]) -> Iterator[int]:
    """Yield the places of the sizes that have stayed the same in changed inputs, except for a few channels."""
    end = 0
    for info in recording.inputs.values():
        places = range(end, end := end + len(info.shape or ()))
        steady = [place for place in places if len(set(columns[place])) == 1]
        if len(steady) < len(places):
            yield from (place for place in steady if place < end - 1 or columns[place][0] > FEW)


def _explanations(column: Numbers, symbols: dict[Numbers, Any]) -> Iterator[Index]:
    """A number may be a constant, a multiple of a product of sizes, or a size plus a constant."""
    for degree in range(4):
        for factors in combinations_with_replacement(symbols, degree):
            products = [prod(factor[row] for factor in factors) for row in range(len(column))]
            multiple = column[-1] // (products[-1] or 1)
            if all(number == multiple * product for number, product in zip(column, products)):
                yield multiple * volume(symbols[factor] for factor in factors)
    for sizes, symbol in symbols.items():
        if len({number - size for number, size in zip(column, sizes)}) == 1:
            yield symbol + (column[0] - sizes[0])
