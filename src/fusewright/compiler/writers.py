"""Processes that write kernels, since Python's lock lets a process write only one at a time.

They are started afresh, because a fork would run the hooks of every library in the caller's process. So they are sent
the graph, but without its weights.
"""

import gc
import io
import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, TypeVar

from fusewright import system
from fusewright.collecting import SELDOM
from fusewright.devices.builders import Builders
from fusewright.devices.cache import compiler_digest
from fusewright.graph import Value, topological
from fusewright.graph.primitives import Constant, Primitive
from fusewright.schedules.common.arguments import Context

log = logging.getLogger(__name__)
_T = TypeVar("_T")

FEW_KERNELS = 8  # This many are written before a process has started.
FEW_CORES = 3  # This many are kept busy by one writer and the device's compiler.
MOST_WRITERS = 8
ROOM_FOR_A_WRITER = 1 << 30  # The machine must have this much memory for each, though one takes about a tenth of it.
SENT_BYTES = 1 << 14  # A kernel that depends on the elements of a larger constant is written at home.


@cache
def count() -> int:
    cores = system.usable_cores()
    return min(cores // 2, MOST_WRITERS, system.memory_bytes() // ROOM_FOR_A_WRITER) * (cores > FEW_CORES)


@cache
def _processes() -> Builders:
    processes = Builders(None, __file__, [compiler_digest()], count())
    system.after_fork(processes.forget)
    return processes


def start() -> bool:
    """Tell whether any is ready. They leave again when they have had nothing to do for a while."""
    for _ in range(count()):
        _processes().add_process()
    return _processes().ready > 0


class SharedGraph:
    """What a writer gets once, and what all its calls refer to by number."""

    def __init__(self, context: Context) -> None:
        values = topological(context.outputs)
        self._numbers = {id(x): number for number, x in enumerate([*values, context])}
        listed = [(_light(x.op), x.operands, x.shape, x.dtype, x.origin, x.stage) for x in values]
        self._data = len(values), _dumps((listed, vars(context)), self._numbers)

    def call(self, function: Callable[..., _T], *arguments: object) -> _T | None:
        """Return None if the call fails in the other process, for whatever reason."""
        call = _dumps((function, arguments), self._numbers)
        answer = call and self._data[1] and _processes().ask(pickle.dumps((self._data, call)))
        return pickle.loads(answer) if answer else None


def _light(op: Primitive) -> Primitive:
    if isinstance(op, Constant) and op.array.nbytes > SENT_BYTES:
        return Constant.__new__(Constant)  # Whatever looks for its array fails.
    return op


def _dumps(content: object, numbers: Mapping[int, int]) -> bytes | None:
    class Pickler(pickle.Pickler):
        def persistent_id(self, x: object) -> int | None:
            return numbers.get(id(x))

    try:
        Pickler(file := io.BytesIO()).dump(content)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        log.debug("not sent to a writer: %r", error)
        return None
    return file.getvalue()


def _loads(data: bytes, shared: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return shared[number]

    return Unpickler(io.BytesIO(data)).load()


@lru_cache(maxsize=1)
def _graph(size: int, data: bytes) -> list[Any]:
    """The values exist before they are filled in, so that no pickle is as deep as the graph."""
    values, context = [Value.__new__(Value) for _ in range(size)], Context.__new__(Context)
    listed, fields = _loads(data, shared := [*values, context])
    for x, own in zip(values, listed):
        x.op, x.operands, x.shape, x.dtype, x.origin, x.stage = own
    vars(context).update(fields)
    return shared


def builder(digest: str) -> Callable[[bytes], bytes]:
    """This runs in a writer, which must have found the very package that its parent has."""
    import_module("fusewright.compiler.writing")
    if digest != compiler_digest():
        raise ImportError("another release of Fusewright is installed")
    gc.freeze()
    gc.set_threshold(*SELDOM)

    def answer(request: bytes) -> bytes:
        graph, call = pickle.loads(request)
        try:
            function, arguments = _loads(call, _graph(*graph))
            return pickle.dumps(function(*arguments))
        except Exception:
            return b""

    return answer
