"""The model and the inputs that a command line asks for."""

import logging
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.api.arguments import check_names, check_shapes
from fusewright.api.load import open_model
from fusewright.api.model import Model
from fusewright.api.saving import Opened
from fusewright.cli.arrays import read_arrays
from fusewright.cli.text import typed
from fusewright.devices.cache import Cache
from fusewright.dtypes import BOOL, Array, DType, is_float, limits
from fusewright.errors import InputError
from fusewright.runtime.options import Options
from fusewright.runtime.sizes import Ranges, by_own_names
from fusewright.runtime.source import TensorInfo

log = logging.getLogger(__name__)

FIRST_SIZE, OTHER_SIZE = 1, 128  # An open size that nothing gives is taken for a batch or a length.


def read_model(arguments: Namespace) -> tuple[Opened, Options]:
    log.info("reading the model")
    opened = open_model(
        arguments.model, trusted=arguments.trusted, signature=arguments.signature, sizes=vars(arguments).get("sizes")
    )
    protect(_outputs(arguments), opened.files)
    return opened, opened.options_with(given_options(arguments))


def given_options(arguments: Namespace) -> dict[str, Any]:
    return {field.name: getattr(arguments, field.name) for field in fields(Options) if field.name in arguments}


def _outputs(arguments: Namespace) -> list[Path]:
    return [path for flag in ("output", "html") if (path := vars(arguments).get(flag))]


def protect(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse to write over a file that the command reads, under whatever name or link."""
    for output, path in product(outputs, inputs):
        with suppress(OSError, ValueError):  # An output that does not exist yet is no input.
            if output.is_file() and output.samefile(path):
                raise InputError(f"the output {output} would overwrite the input {path}; name another file")


def model_and_inputs(arguments: Namespace, cache: Cache | None = None) -> tuple[Model, dict[str, Array]]:
    """The inputs are made first, so that a mistake in them does not wait for the compiler."""
    opened, options = read_model(arguments)
    inputs = inputs_for(opened.source.inputs, arguments, options)
    return Model(opened.source, options, cache=cache or opened.cache), inputs


def inputs_for(expected: Mapping[str, TensorInfo], arguments: Namespace, options: Options) -> dict[str, Array]:
    """Read the inputs from the files that the flags name, or else make random ones."""
    if not (arguments.input or arguments.inputs):
        return _random_inputs(expected, arguments, by_own_names(options.sizes or {}, expected))
    if arguments.shape:
        raise InputError("--shape is for random inputs; those in files have their own shapes")
    files = dict(_named_file(text, list(expected)) for text in arguments.input)
    protect(_outputs(arguments), filter(None, [*files.values(), arguments.inputs]))
    inputs = by_name(read_arrays(arguments.inputs), list(expected)) if arguments.inputs else {}
    inputs |= {name: _array_in(path, name) for name, path in files.items()}
    check_names(inputs, expected)
    check_shapes([inputs[name].shape for name in expected], expected)
    return {name: inputs[name] for name in expected}


def _random_inputs(expected: Mapping[str, TensorInfo], arguments: Namespace, ranges: Ranges) -> dict[str, Array]:
    shapes, guessed = _shapes(expected, [_named_shape(text, list(expected)) for text in arguments.shape], ranges)
    random = np.random.default_rng(arguments.seed)
    inputs = {name: _random(random, shapes[name], info.dtype) for name, info in expected.items()}
    if inputs:
        arguments.notes.append(f"using random inputs (seed {arguments.seed}): {listed(inputs)}")
    if guessed:
        flags = " ".join(f"{name}={size}" for name, size in guessed.items())
        arguments.notes.append(f"guessing their open sizes, as if given --shape {flags}")
    return inputs


def listed(arrays: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} {typed(array.dtype, array.shape)}" for name, array in arrays.items())


def by_name(arrays: Mapping[str | None, Array], names: Sequence[str]) -> dict[str, Array]:
    """Arrays that were saved without names take the model's, in order."""
    if list(arrays) in ([None], [f"arr_{number}" for number in range(len(arrays))]) and not arrays.keys() & set(names):
        if len(arrays) != len(names):
            raise InputError(f"the file has {len(arrays)} unnamed arrays, but the model's names are {list(names)}")
        return dict(zip(names, arrays.values()))
    return {str(name): array for name, array in arrays.items()}


def _named_file(text: str, names: Sequence[str]) -> tuple[str, Path]:
    """NAME=FILE, where both may hold an = themselves, or only FILE for a model with one input."""
    name = max((name for name in names if text.startswith(f"{name}=")), key=len, default=None)
    if name is not None:
        path = text[len(name) + 1 :]
    elif len(names) == 1 and ("=" not in text or Path(text).exists()):
        name, path = names[0], text
    else:
        raise InputError(f"--input {text!r} names no input; write NAME=FILE.npy, with a name from {list(names)}")
    return name, Path(os.path.expanduser(path))  # Not every shell expands a ~ after an =.


def _array_in(path: Path, name: str) -> Array:
    arrays = read_arrays(path)
    if len(arrays) != 1 and name not in arrays:
        raise InputError(f"{path} holds {list(arrays)}, but nothing named {name!r}")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def _named_shape(text: str, names: Sequence[str]) -> tuple[str, tuple[int, ...]]:
    named = f"{names[0]}={text}" if len(names) == 1 and "=" not in text else text
    if not (match := re.fullmatch(r"(.+)=(\d+(?:[xX,]\d+)*)?", named, re.DOTALL)):
        raise InputError(f"--shape {text!r} is not a name and whole numbers; write it as NAME=1x128")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2] or "")))


def _shapes(
    expected: Mapping[str, TensorInfo], requests: Sequence[tuple[str, tuple[int, ...]]], ranges: Ranges
) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """Return the shape of every input, and the sizes that were guessed for them.

    A request names an input and its shape, or an open size and its value.
    """
    symbols = list(dict.fromkeys(n for info in expected.values() for n in info.shape or () if isinstance(n, str)))
    shapes: dict[str, tuple[int, ...]] = {}
    sizes: dict[int | str, int] = {}

    def usual(symbol: str, axis: int) -> int:
        lo, hi = ranges.get(symbol, (0, OTHER_SIZE))
        return min(max(OTHER_SIZE if axis else FIRST_SIZE, lo), hi)

    for name, shape in requests:
        if name in expected:
            shapes[name] = shape
            sizes |= zip(expected[name].shape or (), shape)
        elif name in symbols and len(shape) == 1:
            sizes[name] = shape[0]
        else:
            raise InputError(f"--shape {name!r} is neither an input {list(expected)} nor one named size {symbols}")
    unknown = [symbol for symbol in symbols if symbol not in sizes]
    for name, info in expected.items():
        if name not in shapes:
            if info.shape is None:
                raise InputError(f"the model does not state the shape of {name!r}; give it as --shape {name}=1x128")
            shapes[name] = tuple(
                sizes.setdefault(n, usual(n, axis)) if isinstance(n, str) else n for axis, n in enumerate(info.shape)
            )
    check_shapes([shapes[name] for name in expected], expected)
    fixed = {symbol for symbol, (lo, hi) in ranges.items() if lo == hi}
    return shapes, {symbol: sizes[symbol] for symbol in unknown if symbol in sizes and symbol not in fixed}


def _random(random: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Bytes are usually pixels, and take any value. Wider integers are indices, lengths or masks, so they are 0 or 1,
    and the first is 1."""
    try:
        if is_float(dtype):
            return np.asarray(random.random(shape)).astype(dtype)
        if dtype.itemsize == 1 and dtype != BOOL:
            return np.asarray(random.integers(*limits(dtype), shape, dtype, endpoint=True))
        array = np.asarray(random.integers(0, 2, shape)).astype(dtype)
    except (MemoryError, ValueError):
        raise InputError(f"an input of shape {list(shape)} does not fit in memory") from None
    array.flat[:1] = 1
    return array
