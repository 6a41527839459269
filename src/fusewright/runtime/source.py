"""What a front end gives the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from fusewright.dtypes import Array, DType
from fusewright.errors import UnsupportedError
from fusewright.graph import Stage, Value
from fusewright.runtime.signature import SymbolicArray

Run: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]
# Each output names its result, the result that is its count, and the axis.
Trims: TypeAlias = Sequence[tuple[int, int | None, int]]
Symbolic: TypeAlias = Mapping[str, SymbolicArray]
Prepare: TypeAlias = Callable[[Any, Symbolic], Sequence[Symbolic]]
"""(a piece's `Run`, its inputs) -> the outputs of each plan that it then has for them."""


class Steps(Protocol):
    """A model that is not one graph."""

    def __call__(self, inputs: Mapping[str, Array], /) -> dict[str, Array]: ...

    def rehearse(self, inputs: Symbolic, prepare: Prepare) -> Sequence[Symbolic]:
        """Prepare each piece that a run with such inputs may reach, for all that it may be given there. The result is
        what the outputs may be."""


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point)."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A string in `shape` is a symbolic size; `shape` is None where even the rank is open."""

    shape: tuple[int | str, ...] | None
    dtype: DType
    quantization: Quantization | None = None
    labels: tuple[str, ...] = ()  # If the output is made of these strings, kernels compute their positions here.

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(n, int) for n in self.shape)

    def __str__(self) -> str:
        kind = "string" if self.labels else self.dtype
        return f"{kind}[{'...' if self.shape is None else ', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class NodeInfo:
    """An operator as the model has it, for reports."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # This says when the results are known. It is None if no output of the model needs them.
    stage: Stage | None = Stage.RUN
    on_host: bool = False
    parent: str = ""  # This names the loop or branch that the operator is in.


@dataclass(frozen=True)
class Variables:
    """What a model keeps from one call to the next."""

    source: "Source"  # This is the same model, with each variable as one more input and one more output.
    pairs: Mapping[str, str]  # Each of those inputs has the output that replaces it.
    initial: Mapping[str, Array]  # The keys are those inputs.


class Source(ABC):
    """A model that can be traced into a graph, again for each new variant of its input sizes."""

    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    paths: tuple[Path, ...] = ()  # The model is read from these files.
    weights: Collection[str] = ()  # These inputs are the model's parameters.
    digest: str  # This covers everything that `trace` depends on, and is the model's part of every cache key.
    names_bind = True  # If names bind, sizes of one name must be equal even where the graph would let them differ.
    read: Sequence[str] = ()  # `trace` is known to need the elements of these inputs. Any other costs one more trace.
    sizes_change = False  # If that is known, even the first call gets a plan with open sizes.
    typical: Mapping[str, int] = {}  # Estimates and the tuner take these open sizes to have these values.
    least_size = 0  # A call can give an open size nothing smaller.
    labels: Mapping[str, str] = {}  # For a piece of a model, these say what the model calls its outputs.
    input_labels: Mapping[str, str] = {}  # These do the same for its inputs.

    @abstractmethod
    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        """Return the outputs in order. Ask about sizes through `index.guards`, and read values with `graph.known`."""

    def steps(self, compile: "Callable[[Source], Run]", stops_loops: bool = False) -> Steps | None:
        """If the model is not one graph (it has loops, or sizes that depend on data), return a function that runs it,
        from a dict of arrays to a dict of arrays. `compile(source)` gives such a function for each of its pieces, on a
        device that `stops_loops` or not."""
        return None

    def is_one_graph(self, known: Collection[str]) -> bool:
        """Tell whether it needs no `steps`, if tracing may read the elements of these inputs."""
        return self.steps(lambda _: dict) is None

    def nodes(self) -> list[NodeInfo]:
        """Return all of the model's operators, if it lists them."""
        return []

    def cut_by(self) -> str | None:
        """If the model has `steps`, name the operator that is to blame."""
        return None

    def bounded(self) -> "tuple[Source, Trims] | None":
        """If the model is one graph but for the sizes of its outputs, return that graph and how to make the model's
        outputs of its own. Those have room for the most that there could be, and include the counts."""
        return None

    def variables(self) -> Variables | None:
        """Return the variables, if the model's file has any. `trace` gives them their initial values in every run."""
        return None

    def serialised(self) -> dict[str, Array]:
        """Return the whole model as arrays of bytes, in a form that every later release will read."""
        raise UnsupportedError("this kind of model cannot be saved; export it to ONNX and load that")
