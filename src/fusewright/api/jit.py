"""`@jit`: a Python function of arrays as a compiled model."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np

from fusewright.api.effects import Effects, is_array, is_contiguous
from fusewright.api.model import Model
from fusewright.api.sketch import Sketch
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.frontends.sketch.arguments import leaves
from fusewright.frontends.sketch.captured import DRAWS, Captured
from fusewright.frontends.sketch.generalize import Numbers, Pattern, dissect
from fusewright.frontends.sketch.recording import Recording
from fusewright.frontends.sketch.tensor import Tensor
from fusewright.runtime.options import Options
from fusewright.runtime.recent import Recent

MAX_SIGNATURES = 256  # A function remembers this many signatures, and as many families with their latest sizes.
MAX_OBSERVATIONS = 16


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> "Jitted": ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], "Jitted"]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a function of arrays when it is first called. The options are those of `Sketch.compile`.

    Array arguments become inputs. Any other argument is part of the signature, and the function is traced once for
    each signature. Arrays that it closes over are constants, and it is traced again if they change.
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
    form: str  # This is the key of the trace's family.
    names: Sequence[str]  # These name the array arguments, in order.
    effects: Effects
    captured: Captured


@dataclass
class _Family:
    """A family's traces differ only in integers. If those follow the inputs' sizes, one model serves them all."""

    seen: list[Numbers] = field(default_factory=list)
    pattern: Pattern | None = None
    model: Model | None = None

    def model_for(self, recording: Recording, numbers: Numbers, options: Options) -> Model:
        if self.model is None or self.pattern is None or not self.pattern.covers(numbers):
            self.seen = [*self.seen[1 - MAX_OBSERVATIONS :], numbers]
            self.pattern = Pattern.of(recording, self.seen)
            if self.pattern is None:
                self.seen, self.pattern = [numbers], Pattern(numbers, 0)
            self.model = _for_all_sizes(self.pattern.applied_to(recording), options)
        return self.model


def _for_all_sizes(recording: Recording, options: Options) -> Model:
    """A model's sizes are open here only because they changed, so the next ones are not worth kernels of their own."""
    if not all(info.is_fixed for info in recording.inputs.values()):
        with suppress(ModelError, UnsupportedError):  # Each kind of call is then compiled when it comes.
            return Model(recording, replace(options, sizes="any"))
    return Model(recording, options)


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
        if trace is None or not trace.captured.is_unchanged():
            if any(isinstance(array, Tensor) for array in arrays):  # Another function's trace has called this one.
                return self._function(*args, **kwargs)
            trace = self._trace(signature, args, kwargs)
        return trace.effects.apply(trace.model.run(dict(zip(trace.names, arrays))), arrays, (args, kwargs))

    def model(self, *args: Any, **kwargs: Any) -> Model:
        """Return the model that serves such a call, for `plan` and `save`. Its inputs are x0, x1, ..."""
        return self._trace(_signature((args, kwargs) if kwargs else args, []), args, kwargs).model

    def _trace(self, signature: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Trace:
        with self._lock:
            old = self._traces.get(signature)
            if old and old.captured.is_unchanged():
                return old
            objects = [x for x in leaves((args, kwargs)) if not is_array(x)]
            sketch, before = Sketch(), Captured(self._function, objects)
            effects = Effects(sketch, self._function, args, kwargs)
            captured, recording = Captured(self._function, objects), sketch.record()
            captured.settle(before, sketch)
            if captured.may_make_generators:  # Only a second trace shows whether they have a seed.
                Effects(again := Sketch(), self._function, args, kwargs)
                if again.record().digest != recording.digest:
                    raise ModelError(DRAWS)
            form, numbers = dissect(recording)
            if old and old.form != form:
                self._families.pop(old.form, None)  # The family holds a copy of the outdated constants.
            family = self._families.get(form) or self._families.put(form, _Family())
            model = family.model_for(recording, numbers, self._options)
            return self._traces.put(signature, _Trace(model, form, list(recording.inputs), effects, captured))


def _signature(x: Any, arrays: list[Any]) -> Hashable:
    """Return all that a trace depends on, and collect the arrays in the order that `mapped` visits them."""
    kind: Any = type(x)
    if kind is np.ndarray:
        arrays.append(x)
        return x.shape, x.dtype, x.flags.c_contiguous
    if isinstance(x, tuple | list):
        return kind, *[_signature(item, arrays) for item in x]
    if isinstance(x, dict):
        return kind, *[(key, _signature(item, arrays)) for key, item in x.items()]
    if is_array(x):
        arrays.append(x)
        return kind, tuple(x.shape), x.dtype, is_contiguous(x)
    if isinstance(x, float | np.floating | slice):
        return kind, repr(x)  # As numbers, NaN would equal nothing and -0.0 would equal 0.0.
    try:
        hash(x)
    except TypeError:
        raise InputError(
            f"an argument must be an array or hashable, as it is part of the signature; this {kind.__name__} is neither"
        ) from None
    return kind, x
