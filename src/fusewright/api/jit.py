"""`@jit`: a Python function of arrays as a compiled model."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np

from fusewright.api.model import Model
from fusewright.api.sketch import Sketch
from fusewright.errors import InputError, ModelError
from fusewright.frontends.sketch.arguments import leaves, mapped
from fusewright.frontends.sketch.generalize import Numbers, Pattern, dissect
from fusewright.frontends.sketch.recording import Recording
from fusewright.frontends.sketch.tensor import Tensor
from fusewright.runtime.options import Options
from fusewright.runtime.recent import Recent

MAX_SIGNATURES = 256  # remembered by one function; so are as many families, each with its latest sizes
MAX_OBSERVATIONS = 16


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> "Jitted": ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], "Jitted"]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a function of arrays when it is first called. The options are those of `Sketch.compile`.

    Array arguments become inputs. Any other argument is part of the signature, and the function is traced once for
    each signature. Arrays that it closes over are constants, copied when it is traced.
    """
    settings = Options(**options)
    if function is None:
        return functools.partial(Jitted, options=settings)
    if not callable(function):
        raise TypeError(f"jit takes a function, and options by keyword, as in jit(device='cpu'); not {function!r}")
    return Jitted(function, settings)


@dataclass(frozen=True)
class _Trace:
    model: Model
    names: Sequence[str]  # of the array arguments, in order
    results: Any  # what the function returned, with an `_Output` for each sketch value


class _Output(str):
    """The name of the model's output that stands in this place."""


@dataclass
class _Family:
    """Traces that differ only in integers. If those follow the inputs' sizes, one model serves them all."""

    seen: list[Numbers] = field(default_factory=list)
    pattern: Pattern | None = None
    model: Model | None = None

    def model_for(self, recording: Recording, numbers: Numbers, options: Options) -> Model:
        if self.model is None or self.pattern is None or not self.pattern.covers(numbers):
            self.seen = [*self.seen[1 - MAX_OBSERVATIONS :], numbers]
            self.pattern = Pattern.of(recording, self.seen)
            if self.pattern is None:
                self.seen, self.pattern = [numbers], Pattern(numbers, 0)
            self.model = Model(self.pattern.applied_to(recording), options)
        return self.model


class Jitted:
    """A function that `jit` has wrapped."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options = function, options
        self._traces: Recent[Hashable, _Trace] = Recent(MAX_SIGNATURES)
        self._families: Recent[str, _Family] = Recent(MAX_SIGNATURES)
        self._lock = threading.RLock()

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        signature = _signature((args, kwargs) if kwargs else args, arrays)
        trace = self._traces.get(signature)
        if trace is None:
            if any(isinstance(array, Tensor) for array in arrays):  # called while another function is being traced
                return self._function(*args, **kwargs)
            trace = self._trace(signature, args, kwargs)
        outputs = trace.model.run(dict(zip(trace.names, arrays)))
        if type(trace.results) is _Output:
            return outputs[trace.results]
        return mapped(trace.results, lambda x: outputs[x] if type(x) is _Output else x)

    def model(self, *args: Any, **kwargs: Any) -> Model:
        """The model that serves a call with these arguments, for `plan` and `save`. Its inputs are x0, x1, ..."""
        return self._trace(_signature((args, kwargs) if kwargs else args, []), args, kwargs).model

    def _trace(self, signature: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Trace:
        with self._lock:
            if signature not in self._traces:
                recording, results = self._record(args, kwargs)
                form, numbers = dissect(recording)
                family = self._families.get(form) or self._families.put(form, _Family())
                model = family.model_for(recording, numbers, self._options)
                self._traces.put(signature, _Trace(model, list(recording.inputs), results))
            return self._traces[signature]

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Recording, Any]:
        sketch, inputs, outputs = Sketch(), itertools.count(), itertools.count()

        def admit(x: Any) -> Any:
            if not _is_array(x):
                return x
            dtype = x.dtype if isinstance(x.dtype, np.dtype) else str(x.dtype).removeprefix("torch.")
            return sketch.input(f"x{next(inputs)}", x.shape, dtype)

        def emit(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            sketch.output(name := f"y{next(outputs)}", x)
            return _Output(name)

        results = mapped(self._function(*mapped(args, admit), **mapped(kwargs, admit)), emit)
        if not any(isinstance(x, _Output) for x in leaves(results)):
            raise ModelError(f"{self._function!r} returns no sketch value, alone or in a tuple, list or dict")
        return sketch.record(), results


def _is_array(x: Any) -> bool:
    """A NumPy scalar counts as a number."""
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, np.generic | type)


def _signature(x: Any, arrays: list[Any]) -> Hashable:
    """All that a trace depends on. The arrays are collected on the way, in the order that `mapped` visits them."""
    kind: Any = type(x)
    if kind is np.ndarray:
        arrays.append(x)
        return x.shape, x.dtype
    if isinstance(x, tuple | list):
        return kind, *[_signature(item, arrays) for item in x]
    if isinstance(x, dict):
        return kind, *[(key, _signature(item, arrays)) for key, item in x.items()]
    if _is_array(x):
        arrays.append(x)
        return kind, tuple(x.shape), x.dtype
    if isinstance(x, float | np.floating | slice):
        return kind, repr(x)  # NaN equals nothing, and -0.0 equals 0.0
    try:
        hash(x)
    except TypeError:
        raise InputError(
            f"an argument must be an array or hashable, as it is part of the signature; this {kind.__name__} is neither"
        ) from None
    return kind, x
