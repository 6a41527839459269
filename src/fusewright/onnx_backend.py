"""ONNX's standard back-end interface. Its devices are "CPU", "CUDA" and "OPENCL", the last two with an optional :N."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from fusewright.api.load import load
from fusewright.api.model import Model
from fusewright.devices import open_device
from fusewright.errors import DeviceError, InputError, UnsupportedError
from fusewright.frontends.onnx import OnnxSource, read


class PreparedModel(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Take arrays by name, in the model's order, or just one. The results can be had by position or by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(arrays) != len(self.model.inputs):
                raise InputError(f"the model takes the inputs {list(self.model.inputs)}, but got {len(arrays)}")
            inputs = dict(zip(self.model.inputs, arrays))
        outputs = self.model.run(inputs)
        return namedtupledict("Outputs", list(outputs))(*outputs.values())


def prepare(model: onnx.ModelProto, device: str = "CPU", *, random: bool = False, **options: Any) -> PreparedModel:
    """`options` are those of `fusewright.load`. ONNX's test runner passes its tolerances too, which are not ours.

    Back ends stand in for one another, but ONNX names no generator. So random draws have to be allowed with `random`.
    """
    own = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
    loaded = load(model, device=device.lower(), **own)
    if isinstance(loaded.source, OnnxSource) and not random and (nodes := loaded.source.random_nodes):
        raise UnsupportedError(
            f"{nodes[0]} draws random numbers, which would differ from any other back end's; "
            "pass random=True to accept that, or use fusewright.load"
        )
    return PreparedModel(loaded)


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """Run one node, in the operator set `opset_version` or else the newest."""
    make, arrays = onnx.helper, dict(zip(filter(None, node.input), map(np.asarray, inputs)))
    given = [make.make_tensor_value_info(n, make.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in arrays.items()]
    graph = make.make_graph([node], node.op_type, given, [onnx.ValueInfoProto(name=n) for n in node.output if n])
    opset = make.make_opsetid("", options.pop("opset_version", onnx.defs.onnx_opset_version()))
    return run_model(make.make_model(graph, opset_imports=[opset]), arrays, device, **options)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", *, random: bool = False, **_: Any) -> bool:
    try:
        return (not read(model).random_nodes or random) and supports_device(device)
    except UnsupportedError:
        return False


def supports_device(device: str) -> bool:
    try:
        open_device(device.lower())
    except DeviceError:
        return False
    return True
