"""Running a compiled function on PyTorch's tensors, where they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.utils.dlpack import to_dlpack

from fusewright.api.arguments import as_input, locate
from fusewright.devices import open_device
from fusewright.devices.dlpack import CPU, CUDA
from fusewright.frontends.torch.source import TorchSource, example, order_of
from fusewright.frontends.torch.tensors import inverse
from fusewright.runtime.function import MAX_PROGRAMS, Binding, Function, Session
from fusewright.runtime.options import Options


class _Shared:
    """A tensor for use on the current stream, which spares DLPack's synchronization and checks."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> tuple[int, int]:
        return (CPU, 0) if self._tensor.is_cpu else (CUDA, self._tensor.get_device())

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self._tensor)


def _shared(tensor: torch.Tensor) -> Any:
    """As the tensor's device can glance at it. NumPy is the quickest to take a capsule apart, but lacks bfloat16."""
    return np.from_dlpack(_Shared(tensor)) if tensor.is_cpu and tensor.dtype is not torch.bfloat16 else tensor


def _unchecked(x: Any) -> Any:
    return _Shared(x) if isinstance(x, torch.Tensor) else x


class Launcher:
    """PyTorch allocates the results, so they behave as any other tensor, and have the layout that it expects."""

    def __init__(
        self, source: TorchSource, places: Mapping[Node, int], results: Sequence[Node], options: Options
    ) -> None:
        self._device = open_device(options.device, options.threads)
        self.gpu = torch.device(options.device) if self._device.is_gpu else None
        self._function = Function(source, Session(self._device, options))
        self._inputs = [
            (places[node], source.inputs[node.name].dtype, _unless_plain(order_of(node))) for node in source.arguments
        ]
        self._outputs = [
            (getattr(torch, source.outputs[node.name].dtype.name), getattr(example(node), "device", None))
            for node in results
        ]
        self._orders = [_unless_plain(inverse(order_of(node))) for node in results]
        self._checked: dict[object, Binding] = {}  # for calls like an earlier one, by the device's glance at them

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        self._function.session.executor.raise_fault()  # on a GPU, nothing else reports an earlier call's bad index
        device, stream = self._device, self.gpu and torch.cuda.current_stream(self.gpu.index).cuda_stream
        given = []
        for place, dtype, order in self._inputs:
            x = arguments[place]
            given.append(
                _shared(x.permute(order) if order else x) if isinstance(x, torch.Tensor) else np.array(x, dtype)
            )
        key, inputs = device.glance(given, stream, False) or (None, given)
        if (binding := self._checked.get(key)) is None:
            binding, inputs = self._bind(given, stream, key)
        tensors = [
            torch.empty(spec.shape, dtype=dtype, device=place or "cpu")
            for spec, (dtype, place) in zip(binding.job.outputs, self._outputs)
        ]
        shared = list(map(_shared, tensors))
        glance = device.glance(shared, stream, False)
        out = glance[1] if glance else [locate(_unchecked(x), device, stream) for x in shared]
        binding.program(inputs, out, None, stream)
        return [
            x.item() if place is None else x.permute(order) if order else x
            for x, (_, place), order in zip(tensors, self._outputs, self._orders)
        ]

    def _bind(self, given: Sequence[Any], stream: int | None, key: object) -> tuple[Binding, Sequence[Any]]:
        function = self._function
        inputs = [
            as_input(name, _unchecked(x), info.dtype, self._device, stream)
            for (name, info), x in zip(function.source.inputs.items(), given)
        ]
        binding = function.binding(inputs, (), stream)
        converted = any(isinstance(new, np.ndarray) and new is not old for new, old in zip(inputs, given))
        if key is not None and not converted and not function.read:
            if len(self._checked) >= MAX_PROGRAMS:
                self._checked.clear()
            self._checked[key] = binding
        return binding, inputs


def _unless_plain(order: tuple[int, ...]) -> tuple[int, ...] | None:
    return None if order == tuple(sorted(order)) else order
