"""Plain text for the terminal. It has no markup, so no name in a model can be taken for any."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TextIO

from fusewright.dtypes import DType
from fusewright.errors import InputError
from fusewright.runtime.source import TensorInfo
from fusewright.system import is_broken_pipe


class Outcome(NamedTuple):
    """What a command prints, and its exit status."""

    text: str
    status: int = 0


def printable(text: str) -> str:
    """Escape control characters, and any that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "ascii"
    lines = (line if line.isprintable() else _escaped(line) for line in text.split("\n"))
    return "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, end: str = "\n") -> None:
    try:
        print(printable(text), end=end, flush=True)
    except OSError as error:
        _silence(sys.stdout)
        if is_broken_pipe(error):
            raise BrokenPipeError from None
        raise InputError(f"cannot write to standard output: {error.strerror}") from None


def complain(text: str) -> None:
    """Print to standard error. If that fails there is nobody to tell, and the exit status still says what happened."""
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        _silence(sys.stderr)


def _silence(stream: TextIO) -> None:
    """Python would fail again when it flushes a broken stream at exit, and change the status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _escaped(line: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def table(rows: Iterable[Sequence[object]], alignment: str) -> str:
    """`alignment` holds a < or a > for each column."""
    cells = [[_escaped(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths)).rstrip()
        for row in cells
    )


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB"))


def _scaled(number: float, step: int, units: Sequence[str]) -> str:
    while number >= 999.5 and len(units) > 1:
        number, units = number / step, units[1:]
    return f"{number:.{3 if number < 999.5 else 12}g} {units[0]}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def typed(dtype: DType, shape: Sequence[int | str]) -> str:
    return str(TensorInfo(tuple(shape), dtype))


def summary(ops: Sequence[str]) -> str:
    """An example is "Conv, Add x2, Relu"."""
    return ", ".join(op if count == 1 else f"{op} x{count}" for op, count in Counter(ops).items()) or "(a copy)"
