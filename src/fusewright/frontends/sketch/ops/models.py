"""Whole models as operators: what `fw.call` records, once it has read the file."""

from collections.abc import Mapping

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch.sizes import named_size
from fusewright.frontends.sketch.tensor import public
from fusewright.graph import NotKnownError, Value, placeholder
from fusewright.index import Index, equal
from fusewright.runtime.source import Source

APART = "call_apart"


def check_inputs(model: Source, inputs: Mapping[str, Value]) -> None:
    if inputs.keys() != model.inputs.keys():
        raise ModelError(f"the model takes the inputs {list(model.inputs)}, not {list(inputs)}")
    sizes: dict[str, Index] = {}

    def fits(declared: Index | str, size: Index) -> bool:
        if isinstance(declared, str):
            return not model.names_bind or equal(size, sizes.setdefault(declared, size))
        return equal(size, declared)

    for name, info in model.inputs.items():
        x = inputs[name]
        shape = x.shape if info.shape is None else info.shape
        if x.dtype != info.dtype or x.rank != len(shape) or not all(map(fits, shape, x.shape)):
            raise ModelError(f"input {name!r} of the model is {info.dtype}{list(shape)}, not {x}")


@public
def call(model: Source, inputs: Mapping[str, Value]) -> dict[str, Value]:
    check_inputs(model, inputs)
    try:
        return model.trace(inputs)
    except NotKnownError as error:
        raise UnsupportedError(f"the model's sizes depend on the elements of {error.inputs}; pass constants") from None


@public
def call_apart(model: Source, inputs: Mapping[str, Value], label: str) -> dict[str, Value]:
    """Stand-ins for the outputs of a model that is not one graph. A `Pipeline` runs it, and supplies the real ones.

    Each open axis gets a size of its own, whatever its name: some detectors call their number of boxes "batch".
    """
    check_inputs(model, inputs)
    outputs = {}
    for name, info in model.outputs.items():
        if info.shape is None:
            raise UnsupportedError(f"the file does not give the rank of output {name!r}; load it as a model of its own")
        shape = [named_size(f"{label}.{name}:{a}") if isinstance(n, str) else n for a, n in enumerate(info.shape)]
        outputs[name] = placeholder(f"{label}.{name}", tuple(shape), info.dtype)
    return outputs
