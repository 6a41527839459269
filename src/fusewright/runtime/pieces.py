"""The pieces of a model that has loops, or sizes that depend on data, and the arrays that pass between them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from fusewright.devices.base import Argument, DeviceArray
from fusewright.dtypes import Array, as_dtype
from fusewright.runtime.dispatcher import Binding, Dispatcher
from fusewright.runtime.session import Session
from fusewright.runtime.signature import SymbolicArray
from fusewright.runtime.source import Run, Source, Steps, Symbolic

# Bytes. What is computed from less passes through the host: on an H100 Piper takes 3.6 ms so, and otherwise 4.8 ms.
WORTH_SENDING = 1 << 18

Seen = list[tuple[Binding, list[Array]]]

_observer: ContextVar[Seen | None] = ContextVar("observer", default=None)
_demand: ContextVar[list[int] | None] = ContextVar("demand", default=None)  # The bytes of the run's largest piece.


class Resident:
    """An array that stays on a GPU between pieces. It is downloaded only if NumPy is asked for its elements."""

    def __init__(self, array: DeviceArray, stream: Any) -> None:
        self.array, self.stream = array, stream
        self.shape, self.ndim, self.dtype = array.shape, len(array.shape), array.dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.array.home.download(self.array, self.stream)


def steps_of(source: Source, session: Session) -> Steps | None:
    """They must not refer to the model, or only the collector would free it."""
    return source.steps(lambda piece: PieceRunner(Dispatcher(piece, session)), session.device.stops_loops)


class PieceRunner:
    """This takes arrays that need no checking. As in any run, the results stay on the GPU if an input is there."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._session = dispatcher, dispatcher.session

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        arrays, stream, session = list[Any](), None, self._session
        for name, info in self._dispatcher.source.inputs.items():
            if type(x := inputs[name]) is Resident:
                stream = x.stream
            arrays.append(x.array if type(x) is Resident else np.asarray(x, info.dtype, "C"))
        binding = self._dispatcher.binding(arrays, (), stream)
        if (seen := _observer.get()) is not None:
            seen.append((binding, arrays))
        if demand := _demand.get():
            demand[0] = max(demand[0], binding.job.total_bytes)
        with session.lock:  # Otherwise another thread might be told of our fault.
            results = binding.program(arrays, None, None, stream)
            if binding.job.faults:
                session.executor.synchronize()
        return {
            name: y if type(y) is np.ndarray else Resident(session.device.adopt(y, stream), stream)
            for name, y in zip(binding.plan.outputs, results)
        }

    def prepare(self, inputs: Symbolic) -> list[Symbolic]:
        """Compile for all that the inputs may be, and give the outputs of each plan."""
        plans = self._dispatcher.variants.prepare([inputs[name] for name in self._dispatcher.source.inputs])
        return [
            {name: SymbolicArray(shape, as_dtype(x.dtype)) for (name, x), shape in zip(plan.outputs.items(), shapes)}
            for plan, shapes in plans
        ]


def run_steps(steps: Run, inputs: Mapping[str, Argument], session: Session, stream: Any) -> dict[str, Any]:
    """The results are on the GPU if an input is there, and otherwise on the host."""

    device = session.device

    def resident(x: Any) -> Resident:
        if isinstance(x, Resident):
            return x
        return Resident(x if isinstance(x, DeviceArray) else device.adopt(device.send(x, stream), stream), stream)

    def given(x: Argument) -> Any:
        return resident(x) if isinstance(x, DeviceArray) or (device.is_gpu and x.nbytes >= WORTH_SENDING) else x

    stays = any(isinstance(x, DeviceArray) for x in inputs.values())
    token = _demand.set(demand := [0])
    try:
        results = steps({name: given(x) for name, x in inputs.items()})
    finally:
        _demand.reset(token)
    session.executor.need(demand[0])
    return {name: resident(y).array.original if stays else np.asarray(y) for name, y in results.items()}


@contextmanager
def observing() -> Iterator[Seen]:
    """Collect each piece that runs inside the block, with its inputs."""
    token = _observer.set(seen := Seen())
    try:
        yield seen
    finally:
        _observer.reset(token)
