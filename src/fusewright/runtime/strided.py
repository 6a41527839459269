"""Arrays on a GPU that are not packed, such as slices. A plan reads them in place, but only with the strides that it
was compiled for. So where strides change, one kernel that takes any copies them first."""

from collections.abc import Iterable, Mapping
from typing import Any

from fusewright.devices.base import Argument, DeviceArray
from fusewright.dtypes import I64, DType
from fusewright.graph import Value, iota, known_sizes
from fusewright.index import axes_of
from fusewright.operators.indexing import take
from fusewright.runtime.dispatcher import Dispatcher
from fusewright.runtime.session import Session
from fusewright.runtime.signature import LARGEST_SIZE, MAX_SYMBOLIC_ELEMENTS, Signature, SymbolicArray
from fusewright.runtime.sizes import any_number
from fusewright.runtime.source import Source, TensorInfo

MOST_AXES = (MAX_SYMBOLIC_ELEMENTS - 1) // 2


class _Packing(Source):
    """The layout is an offset, the extents and the strides. Only tracing reads it."""

    read = ("layout",)

    def __init__(self, dtype: DType, rank: int) -> None:
        self.inputs = {"memory": TensorInfo(("length",), dtype), "layout": TensorInfo((1 + 2 * rank,), I64)}
        self.outputs, self.digest, self._rank = {"packed": TensorInfo(None, dtype)}, f"packing {dtype} {rank}", rank

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        offset, *others = known_sizes(inputs["layout"])
        shape, steps = tuple(others[: self._rank]), others[self._rank :]
        positions = iota(shape, offset + sum(step * i for step, i in zip(steps, axes_of(shape))))
        return {"packed": take(inputs["memory"], positions)}


class Packer:
    def __init__(self, session: Session) -> None:
        self._session, self._dispatchers = session, dict[tuple[DType, int], Dispatcher]()
        self._in_place: object = None  # A model that has declared no sizes compiles for its first strided call.

    def prepare(self, inputs: Iterable[TensorInfo]) -> None:
        for info in inputs:
            if info.shape is not None and len(info.shape) <= MOST_AXES:
                self._dispatcher(info.dtype, len(info.shape))

    def _dispatcher(self, dtype: DType, rank: int) -> Dispatcher:
        if (dtype, rank) not in self._dispatchers:
            dispatcher, workshop = Dispatcher(_Packing(dtype, rank), self._session), self._session.workshop
            least, compilations = [0, *[1] * rank, *[-LARGEST_SIZE] * rank], workshop.compilations
            layout = tuple(any_number(f"layout{n}", I64, lo, example=2) for n, lo in enumerate(least))
            memory = SymbolicArray((any_number("length", I64, 1),), dtype)
            dispatcher.variants.prepare([memory, SymbolicArray((len(layout),), I64, layout)])
            workshop.compilations = compilations  # It is not the model's, and all models share it through the cache.
            self._dispatchers[dtype, rank] = dispatcher
        return self._dispatchers[dtype, rank]

    def __call__(self, inputs: Mapping[str, Argument], stream: Any) -> dict[str, Argument]:
        strided = {name: x for name, x in inputs.items() if isinstance(x, DeviceArray) and x.strides}
        layouts = [(x.shape, name in strided and strided[name].strides) for name, x in inputs.items()]
        if strided and self._session.options.sizes is None:
            self._in_place = self._in_place or layouts
        if layouts == self._in_place:
            return {}
        return {name: self._packed(x, stream) for name, x in strided.items() if len(x.shape) <= MOST_AXES}

    def _packed(self, x: DeviceArray, stream: Any) -> DeviceArray:
        assert x.strides
        offset, steps = x.strides
        length, layout = (
            offset + 1 + sum(max(0, s * (n - 1)) for s, n in zip(steps, x.shape)),
            (offset, *x.shape, *steps),
        )
        call = Signature(((length,), (len(layout),)), (), ((1, layout),))
        (copy,) = self._dispatcher(x.dtype, len(x.shape)).binding_of(call).program([x, x], None, None, stream)
        return x.home.adopt(copy, stream)
