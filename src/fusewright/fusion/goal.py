"""What a graph is being prepared for."""

from dataclasses import dataclass

from fusewright.dtypes import F32, DType
from fusewright.graph import Value
from fusewright.hardware import Hardware


@dataclass(frozen=True)
class Goal:
    hardware: Hardware
    precision: DType | None = None
    fuse: bool = True

    def operand_type(self, value: Value) -> DType:
        """The type that a contraction rounds this operand to."""
        return self.precision if self.precision and value.dtype == F32 else value.dtype
