"""Einstein summation, as one contraction for each pair of operands from the left."""

import re
from collections.abc import Sequence

from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Value, broadcast_shapes, broadcast_to
from fusewright.graph.views import permute, reshape, view
from fusewright.index import Index, equal, volume
from fusewright.operators.linear import matmul
from fusewright.operators.reductions import reduce

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    terms, result = _parse(equation.replace(" ", ""), [x.rank for x in operands])
    extents: dict[str, Index] = {}
    for term, x in zip(terms, operands):
        for label, extent in zip(term, x.shape):
            (extents[label],) = broadcast_shapes((extents.get(label, 1),), (extent,))
    (x, labels), *others = (_distinct(x, term, extents) for x, term in zip(operands, terms))
    for position, (y, y_labels) in enumerate(others):
        later = "".join([result, *(term for _, term in others[position + 1 :])])
        x, labels = _product(*_summed(x, labels, y_labels + later), *_summed(y, y_labels, labels + later), later)
    return _arranged(*_summed(x, labels, result), result)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Return one label for each axis of the operands and of the result. Axes under an ellipsis get Greek ones."""
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(_TERM, term) for term in [*terms, result]):
        raise ModelError(f"{equation!r} is not an equation for {len(ranks)} operands")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks)]
    extra = "".join(chr(0x3B1 + axis) for axis in range(max(hidden)))
    if not arrow:
        result = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    terms = [term.replace("...", extra[len(extra) - count :]) for term, count in zip(terms, hidden)]
    result = result.replace("...", extra)
    if list(map(len, terms)) != list(ranks) or len(set(result) & set("".join(terms))) != len(result):
        raise ModelError(f"{equation!r} does not fit operands of ranks {list(ranks)}")
    return terms, result


def _distinct(x: Value, labels: str, extents: dict[str, Index]) -> tuple[Value, str]:
    """Return x at its full extents, and along the diagonal of axes that share a label."""
    distinct = "".join(dict.fromkeys(labels))
    if distinct != labels:
        if not all(equal(n, x.shape[labels.index(label)]) for label, n in zip(labels, x.shape)):
            raise ModelError(f"the axes of {x} that share a label in {labels!r} differ in size")
        x = view(x, [x.shape[labels.index(a)] for a in distinct], lambda p: [p[distinct.index(a)] for a in labels])
    return broadcast_to(x, [extents[label] for label in distinct]), distinct


def _summed(x: Value, labels: str, needed: str) -> tuple[Value, str]:
    unneeded = [axis for axis, label in enumerate(labels) if label not in needed]
    return reduce(Fn.ADD, x, unneeded), "".join(label for label in labels if label in needed)


def _arranged(x: Value, labels: str, order: str) -> Value:
    return permute(x, [labels.index(label) for label in order])


def _product(a: Value, a_labels: str, b: Value, b_labels: str, later: str) -> tuple[Value, str]:
    batch = "".join(label for label in a_labels if label in b_labels and label in later)
    depth = "".join(label for label in a_labels if label in b_labels and label not in later)
    rows = "".join(label for label in a_labels if label not in b_labels)
    columns = "".join(label for label in b_labels if label not in a_labels)
    left, right = _arranged(a, a_labels, batch + rows + depth), _arranged(b, b_labels, batch + depth + columns)
    kept = left.shape[: len(batch + rows)], right.shape[len(batch + depth) :]
    # As matrices, so that each role has an axis even where no label plays it.
    groups, height, width = kept[0][: len(batch)], volume(kept[0][len(batch) :]), volume(kept[1])
    inner = volume(left.shape[len(batch + rows) :])
    product = matmul(reshape(left, (*groups, height, inner)), reshape(right, (*groups, inner, width)))
    return reshape(product, kept[0] + kept[1]), batch + rows + columns
