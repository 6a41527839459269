"""What goes into an export: a model's plans for all its sizes, and the tensors that its caller and its state hold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import InputError, UnsupportedError
from fusewright.graph import NotKnownError
from fusewright.index import Shape
from fusewright.runtime.loader import Loaded
from fusewright.runtime.session import Session
from fusewright.runtime.signature import LARGEST_SIZE, Request, Signature
from fusewright.runtime.sizes import by_own_names, open_inputs
from fusewright.runtime.source import Source, TensorInfo


class Origin(NamedTuple):
    """Where one of a model's outputs comes from: a plan's result, cut along an axis to the length in another."""

    result: int
    length: int | None = None
    axis: int = 0


class Contents:
    """`state` names, for some inputs, the output that replaces each after a run."""

    def __init__(self, source: Source, session: Session, state: Mapping[str, str]) -> None:
        self.device, ranges = session.device, by_own_names(session.options.sizes or {}, source.inputs)
        initial: Mapping[str, Array] = {}
        if variables := source.variables():
            source, state, initial = variables.source, {**variables.pairs, **state}, variables.initial
        for input, output in state.items():
            if input not in source.inputs or output not in source.outputs:
                raise InputError(
                    f"state pairs {input!r} with {output!r}, but the inputs are {list(source.inputs)} and the outputs "
                    f"{list(source.outputs)}"
                )
        self.state, self.all_inputs = state, {name: _narrowed(name, x, ranges) for name, x in source.inputs.items()}
        self.inputs = {name: info for name, info in self.all_inputs.items() if name not in state}
        open_sizes = (n for info in self.inputs.values() for n in info.shape or () if isinstance(n, str))
        self.sizes = {name: ranges.get(name, (0, LARGEST_SIZE)) for name in open_sizes}
        self.first_state = {name: _first_state(name, self.all_inputs[name], initial) for name in state}

        graph, self.origins = _one_graph(source)
        shapes = tuple(x.shape for x in open_inputs(graph, ranges))
        self.variants, self.examples = _compiled(graph, session, shapes)
        described = {name: self._described(name, info) for name, info in source.outputs.items()}
        self.outputs = {name: info for name, info in described.items() if name not in state.values()}
        for input, output in state.items():
            if str(described[output]) != str(self.all_inputs[input]):
                raise UnsupportedError(
                    f"an exported state keeps its type and shape, but {input!r} is {self.all_inputs[input]} and "
                    f"{output!r} is {described[output]}"
                )
        self.most_axes = max([1, *(len(x.shape or ()) for x in (*self.inputs.values(), *self.outputs.values()))])

    def _described(self, name: str, declared: TensorInfo) -> TensorInfo:
        """Describe an output as the plans have it, which is more than a file may say."""
        result, length, cut = self.origins[name]
        tensors = [list(variant.plan.outputs.values())[result] for variant in self.variants]
        if len({len(tensor.shape) for tensor in tensors}) > 1:
            raise UnsupportedError(
                f"the rank of output {name!r} depends on the sizes, as it does where an axis of 1 is squeezed; "
                "fix the size of that axis, or start its range at 2"
            )
        rank, shape = len(tensors[0].shape), list[int | str]()
        stated = declared.shape if declared.shape and len(declared.shape) == rank else ["?"] * rank
        for axis, (extent, *others) in enumerate(zip(*(tensor.shape for tensor in tensors))):
            fixed = isinstance(extent, int) and all(other == extent for other in others)
            if length is not None and axis == cut % rank:
                shape.append(f"at most {extent}" if fixed else "?")
            else:
                shape.append(extent if fixed else stated[axis] if isinstance(stated[axis], str) else "?")
        return replace(declared, shape=tuple(shape), dtype=tensors[0].element)


def _narrowed(name: str, info: TensorInfo, ranges: Mapping[str, tuple[int, int]]) -> TensorInfo:
    if info.shape is None:
        raise UnsupportedError(f"exporting needs the rank of every input, and the model gives none for {name!r}")
    fixed: dict[int | str, int] = {size: least for size, (least, greatest) in ranges.items() if least == greatest}
    return replace(info, shape=tuple(fixed.get(n, n) for n in info.shape))


def _first_state(name: str, info: TensorInfo, initial: Mapping[str, Array]) -> Array:
    if not info.is_fixed:
        raise UnsupportedError(f"an exported state has a fixed shape, but {name!r} is {info}; give each size one value")
    return initial.get(name, np.zeros(tuple(map(int, info.shape or ())), info.dtype))


def _one_graph(source: Source) -> tuple[Source, dict[str, Origin]]:
    if (operator := source.cut_by()) is None:
        return source, {name: Origin(number) for number, name in enumerate(source.outputs)}
    if (bounded := source.bounded()) is None:
        raise UnsupportedError(
            f"the model cannot be exported, since {operator} needs Python between kernels: it draws random numbers, or "
            "its sizes or its course depend on data"
        )
    return bounded[0], {name: Origin(*trim) for name, trim in zip(source.outputs, bounded[1])}


def _compiled(graph: Source, session: Session, shapes: Sequence[Shape]) -> tuple[list[Loaded], dict[str, int]]:
    """Return the variants, and a typical value for each of their variables."""
    request, _ = Request.of(Signature(tuple(shapes)), whole=True)
    try:
        return session.variants_of(graph).add(request), dict(request.example)
    except NotKnownError as error:
        raise UnsupportedError(
            f"the model cannot be exported, since the values of input {error.inputs[0]!r} decide the structure of "
            f"{error.reader}; make them constants"
        ) from None
