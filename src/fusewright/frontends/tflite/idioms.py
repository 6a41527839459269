"""Recognising what the converter spells out with slices whose ends are computed.

Taken literally, such a slice would have the host read its ends in every iteration of a loop. As a gather or a scatter
it is part of a kernel.
"""

from collections import Counter
from dataclasses import replace

from fusewright.frontends.tflite.structure import Subgraph, TfliteOperation, TfliteTensor

SET_ITEM, INDEX = "set item", "index"


def with_idioms(subgraph: Subgraph) -> Subgraph:
    producers, operations = Producers(subgraph), []
    for operation in subgraph.operations:
        if operands := _list_write(operation, producers):
            operation = replace(operation, inputs=operands, idiom=SET_ITEM)
        elif _is_index(operation):
            operation = replace(operation, idiom=INDEX)
        operations.append(operation)
    return replace(subgraph, operations=operations)


class Producers:
    def __init__(self, subgraph: Subgraph) -> None:
        self.of = {x: operation for operation in subgraph.operations for x in operation.outputs}
        self.uses = Counter(subgraph.outputs)
        for operation in reversed(subgraph.operations):  # Those whose results are unused do not count.
            if not operation.outputs or operation.op in ("WHILE", "IF") or any(map(self.uses.get, operation.outputs)):
                self.uses.update(filter(None, operation.inputs))

    def operands(self, x: TfliteTensor, op: str, count: int) -> list[TfliteTensor]:
        """List the operands of the operation that computes x, if it is of this kind and has no options."""
        operation = self.of.get(x)
        if not operation or operation.is_custom or operation.options.keys() - {"pot_scale_int16"}:
            return []
        found = list(filter(None, operation.inputs))
        return found if (operation.idiom or operation.op, len(found)) == (op, count) else []

    def is_successor(self, new: TfliteTensor, old: TfliteTensor) -> bool:
        terms = self.operands(new, "ADD", 2)
        is_integer = old.type_name in ("INT32", "INT64") and old.signature in ((), (1,), None)
        return is_integer and old in terms and any(_holds_only(x, 1) and x.shape in ((), old.shape) for x in terms)

    def first_of(self, vector: TfliteTensor, rest: int) -> TfliteTensor | None:
        """Return the scalar that a vector starts with, if all its other elements are `rest`."""
        if parts := self.operands(vector, "CONCATENATION", 2):
            if not _holds_only(parts[1], rest):
                return None
            vector = parts[0]
        return next(iter(self.operands(vector, "RESHAPE", 2) or self.operands(vector, "EXPAND_DIMS", 2)), None)


def _list_write(operation: TfliteOperation, producers: Producers) -> tuple[TfliteTensor, ...]:
    """Return the list, the place and the item, if this is `concat(list[:i], item, list[i + 1:])`."""
    if len(operation.outputs) != 1 or not (parts := producers.operands(operation.outputs[0], "CONCATENATION", 3)):
        return ()
    head, item, tail = producers.operands(parts[0], "SLICE", 3), parts[1], producers.operands(parts[2], "SLICE", 3)
    if not head or not tail or head[0] is not tail[0] or (item.signature or ())[:1] != (1,):
        return ()
    place, following = producers.first_of(head[2], -1), producers.first_of(tail[1], 0)
    if place and following and producers.is_successor(following, place):
        return (head[0], place, item) if _holds_only(head[1], 0) and _holds_only(tail[2], -1) else ()
    return ()


def _is_index(operation: TfliteOperation) -> bool:
    """Tell whether this is `x[i, :, j]` with computed indices, where each axis is either picked from or kept whole."""
    if operation.op != "STRIDED_SLICE" or operation.is_custom or len(operation.inputs) != 4:
        return False
    begin, masks = operation.inputs[1], operation.options
    if (
        not begin
        or begin.data
        or len(begin.shape) != 1
        or masks.keys() - {"begin_mask", "end_mask", "shrink_axis_mask"}
    ):
        return False
    picked, from_start, to_end = (masks.get(f"{name}_mask", 0) for name in ("shrink_axis", "begin", "end"))
    return not picked & from_start and all((picked | from_start & to_end) >> n & 1 for n in range(begin.shape[0]))


def _holds_only(x: TfliteTensor, number: int) -> bool:
    return x.data is not None and bool((x.data() == number).all())
