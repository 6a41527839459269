"""Running a compiled function on PyTorch's tensors, where they are."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial, reduce
from operator import itemgetter, or_
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.fx import Node
from torch.utils.dlpack import to_dlpack
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.api.arguments import as_input
from fusewright.api.sessions import open_session
from fusewright.devices import open_device
from fusewright.devices.base import Argument, Device, Spec, on_host
from fusewright.devices.dlpack import CPU, CUDA, array_at
from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.internals import current_stream, empty_on_gpu, empty_on_host
from fusewright.frontends.torch.source import TorchSource
from fusewright.frontends.torch.tensors import (
    example,
    inverse,
    is_dense,
    is_fixed,
    order_of,
    packed_strides,
    plain,
    stride_order,
    torch_type,
)
from fusewright.runtime.dispatcher import MAX_PROGRAMS, Binding, Dispatcher
from fusewright.runtime.loader import Uploaded
from fusewright.runtime.options import Options
from fusewright.runtime.recent import Recent

_UNCAPTURABLE = "a CUDA graph can capture only a call like an earlier one, all on the GPU"
_HOST = torch.device("cpu")
address_of = torch.Tensor.data_ptr
# PyTorch traces a module again for new sizes. All its graphs share one copy of each packed weight.
_packed: dict[Device, WeakValueDictionary[str, Uploaded]] = defaultdict(WeakValueDictionary)
# The launchers whose kernels are in CUDA graphs. One with packed weights is kept for as long as the weights' storages.
_captured = WeakIdKeyDictionary()


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a quick function that gives the items at these places."""
    return itemgetter(*places) if len(places) > 1 else lambda items: [items[place] for place in places]


class _Checked(NamedTuple):
    """What is the same for all calls with like arguments."""

    binding: Binding
    allocators: list[Any]  # Each result has one, or None if it is an argument that is updated in place.


class Launcher:
    """PyTorch allocates the results, so they behave as any other tensor, and have the layout that it expects. It also
    orders the reuse of memory on the stream and guards the arguments' types, so the device needs only addresses."""

    def __init__(
        self, source: TorchSource, places: Mapping[Node, int], results: Sequence[Node], options: Options
    ) -> None:
        self._device, place = open_device(options.device, options.threads), torch.device(options.device)
        self._gpu: int | None = place.index
        session = open_session(self._device, options)
        session.loader.weights = _packed[self._device]
        self._dispatcher = Dispatcher(source, session)
        self._inputs = [(node.name, source.inputs[node.name].dtype, order_of(node)) for node in source.arguments]
        direct = [node for node in source.arguments if _is_read_in_place(node, place)]
        self._indirect = [number for number, node in enumerate(source.arguments) if node not in direct]
        self._pick = picker([places[node] for node in source.arguments])
        self._pick_direct = picker([places[node] for node in direct])
        varying = (x for x in source.arguments if _place_of(x) and not (x.op == "placeholder" and is_fixed(example(x))))
        self._pick_varying = picker([places[node] for node in varying])
        self._results = [(_place_of(node) or _HOST, _layout_of(node)) for node in results]
        self._updated = {n: places[source.updates[x]] for n, x in enumerate(results) if x in source.updates}
        self._downloaded = [n for n, (own, _) in enumerate(self._results) if own != place]
        self._numbers = [n for n, node in enumerate(results) if _place_of(node) is None]
        self._checked: Recent[object, _Checked] = Recent(MAX_PROGRAMS)

    def run(self, arguments: Sequence[Any], frozen: Sequence[torch.Tensor] = ()) -> list[Any]:
        if self._gpu is None:
            return self._run(arguments, None, False)
        self._dispatcher.session.executor.raise_fault()  # Nothing else reports an earlier call's bad index.
        if capturing := torch.cuda.is_current_stream_capturing():
            for owner in [x.untyped_storage() for x in frozen] or [torch]:
                _captured.setdefault(owner, set()).add(self)
        with nullcontext() if torch.cuda.current_device() == self._gpu else torch.cuda.device(self._gpu):
            return self._run(arguments, current_stream(self._gpu), capturing)

    def _run(self, arguments: Sequence[Any], stream: int | None, capturing: bool) -> list[Any]:
        device, read, given = self._device, self._dispatcher.read, self._pick(arguments)
        if capturing and (self._indirect or read):
            raise UnsupportedError(_UNCAPTURABLE)
        addresses = list(map(address_of, self._pick_direct(arguments)))
        inputs = device.arrays_at(addresses)
        for number in self._indirect:
            inputs.insert(number, self._described(given, number, stream))
        key: list[object] = [(x.shape, x.stride()) for x in self._pick_varying(arguments)]
        key += [on_host(self._described(given, number, stream), stream).tobytes() for number in read]
        if device.is_gpu and reduce(or_, addresses, 0) % device.alignment:  # Its kernels are written for the offsets.
            key += [address % device.alignment for address in addresses]
        if (checked := self._checked.get(tuple(key))) is None:
            if capturing:
                raise UnsupportedError(_UNCAPTURABLE)
            checked = self._check(given, stream)
            if self._dispatcher.read == read:
                self._checked.put(tuple(key), checked)
        results = [allocate and allocate() for allocate in checked.allocators]
        for n, place in self._updated.items():
            # Kernels write only to aligned memory. PyTorch copies any other result over the argument.
            x = arguments[place]
            results[n] = x.clone() if device.is_gpu and address_of(x) % device.alignment else x
        out, job = device.arrays_at(map(address_of, results)), checked.binding.job
        for n in self._downloaded:
            out[n] = array_at(address_of(results[n]), *job.outputs[n], results[n])
        workspace = self._workspace(job.workspace_bytes, stream) if capturing else None
        checked.binding.program(inputs, out, workspace, stream)
        for n in self._numbers:
            results[n] = results[n].item()
        return results

    def _described(self, given: Sequence[Any], number: int, stream: int | None) -> Argument:
        name, dtype, order = self._inputs[number]
        return as_input(name, _shared(given[number], order), dtype, self._device, stream)

    def _check(self, given: Sequence[Any], stream: int | None) -> _Checked:
        binding = self._dispatcher.binding([self._described(given, n, stream) for n in range(len(given))], (), stream)
        results = enumerate(zip(binding.job.outputs, self._results))
        return _Checked(binding, [None if n in self._updated else _allocator(spec, *own) for n, (spec, own) in results])

    def _workspace(self, size: int, stream: int | None) -> Argument:
        """Allocate through PyTorch, which reserves the memory for the CUDA graph that is being captured."""
        return self._device.adopt(_Shared(torch.empty(size, dtype=torch.uint8, device=self._gpu)), stream)


class _Shared:
    """A tensor for use on the current stream, which spares DLPack's synchronization and checks."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> tuple[int, int]:
        return (CPU, 0) if self._tensor.is_cpu else (CUDA, self._tensor.get_device())

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self._tensor)


def _shared(x: Any, order: tuple[int, ...]) -> Any:
    """Share a tensor with its axes in memory order. NumPy takes a capsule apart fastest, but lacks bfloat16."""
    if not isinstance(x, torch.Tensor):
        return x
    x = plain(x.detach()).permute(order)
    shared = _Shared(x.contiguous() if x.is_cpu else x)
    return np.from_dlpack(shared) if x.is_cpu and x.dtype is not torch.bfloat16 else shared


def _place_of(node: Node) -> torch.device | None:
    return getattr(example(node), "device", None)


def _is_read_in_place(node: Node, place: torch.device) -> bool:
    """Tell whether an argument's address is all that a kernel needs. A GPU reads any strides, and the CPU no gaps."""
    if _place_of(node) != place or example(node).is_neg() or example(node).is_conj():
        return False
    return place != _HOST or is_dense(example(node))


class _Layout(NamedTuple):
    """It says how a result lies in memory."""

    axes: tuple[int, ...]  # Each of its axes is this one of the array that the kernels write.
    order: tuple[int, ...]  # Its strides descend in this order.
    dtype: torch.dtype | None  # A number has none.


def _layout_of(node: Node) -> _Layout:
    if not isinstance(like := example(node), torch.Tensor):
        return _Layout((), (), None)
    return _Layout(inverse(order_of(node))[: like.ndim], stride_order(like), like.dtype)


@lru_cache(maxsize=1024)  # A decoder has dozens of caches alike, in new sizes on each call.
def _allocator(spec: Spec, place: torch.device, layout: _Layout) -> Callable[[], torch.Tensor]:
    shape, empty = tuple(spec.shape[axis] for axis in layout.axes), empty_on_host if place == _HOST else empty_on_gpu
    return partial(empty, shape, packed_strides(shape, layout.order), layout.dtype or torch_type(spec.dtype))
