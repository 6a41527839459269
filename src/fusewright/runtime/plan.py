"""A compiled variant as plain data: all that a warm start needs, with sizes still symbolic."""

import json
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import starmap
from typing import Any, NamedTuple

from fusewright.devices.base import Role, Spec
from fusewright.dtypes import DType, as_dtype
from fusewright.index import Expr, Index, Shape, volume
from fusewright.index.expr import from_json, to_json
from fusewright.index.tensor_map import TensorMap, TensorMaps
from fusewright.runtime.signature import Signature, Sizes, value_of

_type_named = cache(partial(as_dtype, internal=True))


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str

    @property
    def element(self) -> DType:
        return _type_named(self.dtype)

    @property
    def nbytes(self) -> Index:
        return volume(self.shape) * self.element.itemsize

    def spec(self, sizes: Sizes) -> Spec:
        return Spec(tuple([value_of(extent, sizes) for extent in self.shape]), self.element)


class Around(NamedTuple):
    """A loop around a step."""

    number: int  # This tells the loop from the next one.
    iteration: str  # This names the size that counts the iterations.
    trips: Index
    stops: bool  # A loop that stops may end before its last trip.
    flags: int | None  # The step that decides whether to stop has a boolean for each iteration in this buffer.


@dataclass(frozen=True)
class Step:
    """A step is one launch. It is skipped where it has no workgroups, which is how sizes choose among alternatives."""

    kernel: str
    workgroups: Index
    threads: int
    shared_bytes: Index
    buffers: tuple[tuple[Role, int], ...]  # Each is numbered among the plan's tensors of its role.
    sizes: tuple[str, ...]
    origins: tuple[tuple[str, str], ...]  # Each source operator has its type and name here.
    reason: str  # This says why the step is not part of an earlier kernel.
    flops: Index
    bytes: Index
    images: tuple[tuple[int, str, int], ...] = ()  # `Launch` describes these.
    loops: tuple[Around, ...] = ()  # The outermost loop comes first.
    labels: tuple[str, ...] = ()  # These are the model's names for the buffers.
    weight_bytes: tuple[int, ...] = ()  # There is one for each weight among the buffers.
    tensor_maps: TensorMaps = ()


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    inputs: tuple[TensorType, ...]
    outputs: dict[str, TensorType]
    auxiliary: tuple[TensorType, ...]
    weights: tuple[str, ...]  # These are cache keys.
    modules: dict[str, list[str]]  # Each cache key lists the kernels of its module.
    sources: dict[str, str]  # The keys are the kernels' names.
    faults: dict[int, str]  # This has a message for each number that a kernel may report.
    signature: Signature = Signature(())  # noqa: RUF009 (it is immutable)
    guards: tuple[Index, ...] = ()
    tuning: dict[str, str | None] = field(default_factory=dict)  # Each cache key has the winner that was compiled in.

    def serves(self, sizes: Sizes) -> bool:
        return all(value_of(guard, sizes) >= 0 for guard in self.guards)

    def encode(self) -> bytes:
        """Layers have most of their expressions in common, so each is spelled out only where it first comes."""
        numbers: dict[Expr, int] = {}

        def plain(x: Any) -> Any:
            if not isinstance(x, Expr):
                return x.to_json() if isinstance(x, Signature) else vars(x)
            is_new = x not in numbers
            return {"@": [numbers.setdefault(x, len(numbers)), is_new and to_json(x)]}

        return json.dumps(self, default=plain).encode()

    @staticmethod
    def decode(data: bytes) -> "Plan":
        def tensor(fields: dict[str, Any]) -> TensorType:
            return TensorType(tuple(fields["shape"]), fields["dtype"])

        def step(fields: dict[str, Any]) -> Step:
            buffers = tuple((Role(role), number) for role, number in fields["buffers"])
            fields |= {"buffers": buffers, "origins": tuple(map(tuple, fields["origins"]))}
            fields |= {"images": tuple(map(tuple, fields["images"])), "loops": tuple(starmap(Around, fields["loops"]))}
            fields |= {name: tuple(fields[name]) for name in ("labels", "weight_bytes")}
            fields["tensor_maps"] = tuple((i, TensorMap(*map(tuple, x))) for i, x in fields["tensor_maps"])
            return Step(**fields)

        def expression(fields: dict[str, Any]) -> Any:
            if not isinstance(entry := fields.get("@"), list):
                return fields
            expressions.extend([from_json(entry[1])] if entry[1] else [])
            return expressions[entry[0]]

        expressions: list[Index] = []
        plan = json.loads(data, object_hook=expression)
        return Plan(
            tuple(map(step, plan["steps"])),
            tuple(map(tensor, plan["inputs"])),
            {name: tensor(fields) for name, fields in plan["outputs"].items()},
            tuple(map(tensor, plan["auxiliary"])),
            tuple(plan["weights"]),
            plan["modules"],
            plan["sources"],
            {int(code): message for code, message in plan["faults"].items()},
            Signature.from_json(plan["signature"]),
            tuple(plan["guards"]),
            plan["tuning"],
        )
