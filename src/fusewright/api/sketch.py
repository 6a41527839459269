"""Writing a model in Python."""

import itertools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

from fusewright.api.arguments import check_names, on_host_as
from fusewright.api.load import open_model
from fusewright.api.model import Model
from fusewright.devices import open_device
from fusewright.dtypes import DType, as_dtype
from fusewright.errors import Error, InputError, ModelError
from fusewright.frontends.sketch.calls import Term, blaming
from fusewright.frontends.sketch.ops import models
from fusewright.frontends.sketch.recording import Recording
from fusewright.frontends.sketch.script import open_input
from fusewright.frontends.sketch.tensor import Tensor, as_tensor
from fusewright.fusion.target import Target
from fusewright.index.guards import TYPICAL_SIZE
from fusewright.runtime.options import Options
from fusewright.runtime.plan import Plan
from fusewright.runtime.signature import Signature
from fusewright.runtime.source import TensorInfo


class Sketch:
    """A model under construction: declare inputs, apply operators to them, and name the results that are wanted."""

    def __init__(self) -> None:
        self._inputs: dict[str, Term] = {}
        self._outputs: dict[str, Term] = {}
        self._calls = itertools.count()  # This numbers the models that run apart, whose outputs have their own sizes.

    def input(self, name: str, shape: Sequence[int | str], dtype: Any = "float32") -> Tensor:
        """Declare an input. A string in `shape` is a symbolic size, which is the same number wherever it occurs."""
        with blaming(f"input {name!r}"):
            _check_name(name, self._inputs)
            tensor = Tensor(Term(open_input(name, TensorInfo(_declared(shape), as_dtype(dtype))), self))
        self._inputs[name] = tensor.term
        return tensor

    def output(self, name: str, value: Any) -> Tensor:
        """Have a value stored and returned. It may still feed later operators."""
        with blaming(f"output {name!r}"):
            _check_name(name, self._outputs)
            try:
                tensor = as_tensor(value)
            except (TypeError, ValueError):
                raise ModelError(f"it must be a sketch value or an array, not {value!r:.80}") from None
            if tensor.term.owner not in (self, None):
                raise ModelError("its value belongs to another sketch")
        self._outputs[name] = tensor.term
        return tensor

    def record(self) -> Recording:
        """Record the sketch as it is now. Later additions do not change the result."""
        if not self._outputs:
            raise ModelError("the sketch has no outputs; name one with sketch.output(name, value)")
        return Recording.of(self._inputs, self._outputs)

    def compile(self, **options: Any) -> Model:
        """The options are `device`, `precision`, `fuse`, `tune`, `threads` and `sizes`."""
        return Model(self.record(), Options(**options))

    def validate(self, *, sizes: Mapping[str, int] | None = None, **options: Any) -> list[str]:
        """Find what would keep `compile` from working with these options, without building or allocating anything.

        `sizes` gives values to symbolic sizes. The others are taken at a typical value.
        """
        sizes = sizes or {}
        symbols = {str(n): TYPICAL_SIZE for x in self._inputs.values() for n in x.shape if isinstance(n, str)}
        for name, size in sizes.items():
            if name not in symbols or not isinstance(size, Integral) or size < 0:
                raise InputError(f"sizes gives {name!r} as {size!r}; it takes whole numbers for {list(symbols)}")
        try:
            self._plan(symbols | dict(sizes), sizes.keys() != symbols.keys(), Options(**options))
        except _UntypicalError:
            return []
        except Error as error:
            return [str(error)]
        return []

    def _plan(self, sizes: Mapping[str, int], guessed: bool, options: Options) -> Plan:
        from fusewright.compiler import building, tracing  # A warm start does without them.

        device = open_device(options.device, options.threads)
        shapes = [tuple(int(sizes[n]) if isinstance(n, str) else n for n in x.shape) for x in self._inputs.values()]
        target = Target.of(device.hardware, options.narrow_type, options.fuse, options.float8)
        try:
            return building.compile(self.record(), Signature(tuple(shapes)), target, device)[0]
        except tracing.SizeError as error:
            raise (_UntypicalError(str(error)) if guessed else error) from None


class _UntypicalError(ModelError):
    """The operators, which were each valid for some sizes, are not for the ones that were guessed."""


def _check_name(name: str, taken: Mapping[str, Term]) -> None:
    if not isinstance(name, str) or not name:
        raise ModelError("a name must be a string that is not empty")
    if name in taken:
        raise ModelError("the sketch already has one of that name")


def _declared(shape: Sequence[int | str]) -> tuple[int | str, ...]:
    def is_size(size: object) -> bool:
        if isinstance(size, str):
            return size != "" and not size.startswith(("#", "@"))  # The compiler's own variables start with these.
        return isinstance(size, Integral) and int(size) >= 0

    if isinstance(shape, str) or not isinstance(shape, Collection) or not all(map(is_size, shape)):
        raise ModelError(f"a shape holds integers from 0 up and names of sizes, such as ('rows', 384), not {shape!r}")
    return tuple(str(size) if isinstance(size, str) else int(size) for size in shape)


def call(
    path: str | os.PathLike[str],
    inputs: Mapping[str, Any],
    *,
    signature: str | None = None,
    operators: Mapping[str, Callable[..., Any]] = {},
) -> dict[str, Tensor]:
    """Use a model file as an operator, which fuses with its neighbours. It maps a dict of values to another.

    A model whose sizes depend on data, as after non-maximum suppression, runs between its neighbours. The open sizes of
    its outputs are symbolic. `signature` and `operators` are those of `load`.
    """
    model = open_model(path, signature=signature, operators=operators).source
    try:
        check_names(inputs, model.inputs)
    except InputError as error:
        raise ModelError(f"call: {error}") from None
    typed = {name: _operand(name, x, model.inputs[name].dtype) for name, x in inputs.items()}
    if model.is_one_graph(()):
        return dict(models.call(model, typed))
    owner = next((x.term.owner for x in typed.values() if isinstance(x.term.owner, Sketch)), Sketch())
    return dict(models.call_apart(model, typed, f"call{next(owner._calls)}"))


def _operand(name: str, x: Any, dtype: DType) -> Tensor:
    """A constant for a model's input is converted as `Model.run` would convert it."""
    try:
        return x if isinstance(x, Tensor) else as_tensor(on_host_as(x, dtype), dtype)
    except InputError as error:
        raise ModelError(f"call: input {name!r}: {error}") from None
