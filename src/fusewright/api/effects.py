"""What a call of a compiled function does: it returns values, and it may change its arguments as NumPy code would."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fusewright.api.sketch import Sketch
from fusewright.devices import dlpack
from fusewright.errors import Error, InputError, ModelError
from fusewright.frontends.sketch.arguments import leaves, mapped
from fusewright.frontends.sketch.numpy_api.indexing import Selection
from fusewright.frontends.sketch.storage import Order
from fusewright.frontends.sketch.tensor import Tensor


class _Output(str):
    """The name of the model's output that stands in this place."""


class _Argument(int):
    """The number of the array argument that stands in this place."""


class Effects:
    """This traces a function into a sketch, and later does to real arguments what it did to sketch values."""

    def __init__(
        self, sketch: Sketch, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        inputs: list[Tensor] = []
        outputs: list[_Output] = []

        def admit(x: Any) -> Any:
            if not is_array(x):
                return x
            dtype = x.dtype if isinstance(x.dtype, np.dtype) else str(x.dtype).removeprefix("torch.")
            inputs.append(sketch.input(f"x{len(inputs)}", x.shape, dtype))
            inputs[-1].order = Order.CONTIGUOUS if is_contiguous(x) else Order.UNKNOWN
            return inputs[-1]

        def emit(x: Any) -> Any:
            if isinstance(x, Selection):
                x.refuse()
            if not isinstance(x, Tensor):
                return _constant(x)
            sketch.output(name := f"y{len(outputs)}", x)
            outputs.append(_Output(name))
            return outputs[-1]

        def keep(x: Any) -> Any:
            return _Argument(numbers[id(x)]) if id(x) in numbers else emit(x)

        given = mapped((args, kwargs), admit)
        terms, containers = [x.term for x in inputs], [(x, _outline(x)) for x in _containers(given)]
        numbers = {id(x): n for n, x in enumerate(inputs)}
        self._results = mapped(_call(function, *given), emit)
        self._written = {n: emit(x) for n, x in enumerate(inputs) if x.term is not terms[n]}
        self._refilled = {n: mapped(x, keep) for n, (x, outline) in enumerate(containers) if _outline(x) != outline}
        if not outputs:
            raise ModelError(f"{function!r} returns no sketch value, alone or in a tuple, list or dict")

    def apply(self, outputs: Mapping[str, Any], arrays: list[Any], arguments: Any) -> Any:
        """Change the arguments, and give the call's result."""
        if self._written:
            targets = [_target(number, arrays) for number in self._written]
            for target, name in zip(targets, self._written.values()):
                target[...] = outputs[name]
        if type(self._results) is _Output and not self._refilled:
            return outputs[self._results]

        def real(x: Any) -> Any:
            if isinstance(x, np.ndarray):
                return x.copy()  # The caller may change it, and the next call must not see that.
            return outputs[x] if type(x) is _Output else arrays[x] if type(x) is _Argument else x

        if self._refilled:
            containers = list(_containers(arguments))
            for number, content in self._refilled.items():
                container, items = containers[number], mapped(content, real)
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(items)
        return mapped(self._results, real)


def is_array(x: Any) -> bool:
    """A NumPy scalar counts as a number."""
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, np.generic | type)


def is_contiguous(x: Any) -> bool:
    """Tell whether an array is known to be. NumPy and CuPy say so in one way, and PyTorch in another."""
    return bool(
        x.is_contiguous() if hasattr(x, "is_contiguous") else getattr(getattr(x, "flags", 0), "c_contiguous", 0)
    )


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except ValueError as error:  # NumPy hides the reason why `array[i] = value` fails.
        if isinstance(error.__cause__, Error):
            raise error.__cause__ from None
        raise


def _constant(result: Any) -> Any:
    """Keep a result that every call gives as it is."""
    if any(isinstance(x, Tensor) for x in leaves(object.__getstate__(result))):
        raise ModelError(
            f"the function returns sketch values inside a {type(result).__name__}; return them in a tuple, a named "
            "tuple, a list or a dict"
        )
    return result


def _containers(structure: Any) -> Iterator[Any]:
    if isinstance(structure, list | dict):
        yield structure
    if isinstance(structure, tuple | list | dict):
        for item in structure.values() if isinstance(structure, dict) else structure:
            yield from _containers(item)


def _outline(container: Any) -> list[tuple[Any, int]]:
    return [(key, id(x)) for key, x in (container.items() if isinstance(container, dict) else enumerate(container))]


def _on_host(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    is_here = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == dlpack.CPU
    return dlpack.host_array(array.detach() if hasattr(array, "detach") else array) if is_here else None


def _target(number: int, arrays: list[Any]) -> Any:
    """Return the memory of an argument that the function changes."""
    hosted = list(map(_on_host, arrays))
    target, fault = hosted.pop(number), None
    if target is None:
        fault = "it is not in the host's memory"
    elif not target.flags.writeable:
        fault = "it is read-only"
    elif any(other is not None and np.shares_memory(target, other) for other in hosted):
        fault = "it shares memory with another argument"
    if fault:
        raise InputError(
            f"the function changes array argument {number} in place, but {fault}; start the function with "
            "x = x.copy(), or write x = x + ... and return that"
        )
    return target
