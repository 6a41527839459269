"""I/O binding: inputs and outputs in memory that the caller chooses."""

from typing import Any, Protocol

from fusewright.api.model import Model
from fusewright.dtypes import Array
from fusewright.onnxruntime.errors import InvalidArgument
from fusewright.onnxruntime.values import OrtValue


class Session(Protocol):
    """Its model changes when it is given other providers."""

    model: Model


class IOBinding:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.inputs: dict[str, OrtValue] = {}
        # A target is the caller's memory, or a device to allocate on.
        self._targets: dict[str, OrtValue | tuple[str, int]] = {}
        self._results: list[OrtValue] = []

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in self._session.model.inputs:
            raise InvalidArgument(f"{name!r} is not among the inputs {list(self._session.model.inputs)}")
        self.inputs[name] = ortvalue

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, OrtValue.at(buffer_ptr, shape, element_type, device_type, device_id))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._targets[name] = device_type, device_id
        elif element_type is None or shape is None:
            raise ValueError("an output with a buffer_ptr needs its element_type and its shape too")
        else:
            self._targets[name] = OrtValue.at(buffer_ptr, shape, element_type, device_type, device_id)

    @property
    def output_names(self) -> list[str]:
        return list(self._targets)

    def deliver(self, results: list[OrtValue]) -> None:
        """Results are copied to their places only now, so an output may share its memory with an input."""
        self._results = []
        for target, result in zip(self._targets.values(), results):
            if isinstance(target, OrtValue):
                target.update_inplace(result)
                result = target
            elif result.device_name() != target[0]:
                result = OrtValue.ortvalue_from_numpy(result.numpy(), *target)
            self._results.append(result)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.numpy().copy() for result in self._results]

    def synchronize_inputs(self) -> None:
        """Runs are on CUDA's default stream, which waits for the work that made the inputs."""

    def synchronize_outputs(self) -> None:
        self._session.model.synchronize()

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results = []
