"""A target is the hardware and the options that a graph is compiled for."""

from dataclasses import dataclass

from fusewright.dtypes import F32, U8, DType
from fusewright.graph import Stage, Value, known
from fusewright.machines.hardware import Hardware


@dataclass(frozen=True)
class Target:
    hardware: Hardware
    precision: DType | None = None
    fuse: bool = True
    weight_precision: DType | None = None  # Without a `precision`, the weights of large matrices may still take this.
    float8: bool = False  # Large GEMMs with weights take 8-bit floats.

    @staticmethod
    def of(hardware: Hardware, precision: DType | None, fuse: bool, float8: bool = False) -> "Target":
        """A CPU that cannot multiply a 16-bit type loses more by converting activations than their size gains it, and
        would have to do without Winograd's method. Its GEMVs still gain, since they wait for their weights."""
        if precision and not hardware.simt and not hardware.instruction(precision, precision):
            return Target(hardware, None, fuse, precision)
        return Target(hardware, precision, fuse, float8=float8)

    def operand_type(self, value: Value) -> DType:
        """Return the type that a GEMM rounds this operand to."""
        return self.precision if self.precision and value.dtype == F32 else value.dtype


def suits_small_byte_dot(weights: Value, hardware: Hardware) -> bool:
    """Tell whether the device has a saturating dot product, and no pair of these weights times 255 leaves 16 bits."""
    dot = hardware.instruction(U8, weights.dtype)
    if not (dot and dot.saturates):
        return False
    return weights.stage is Stage.CONSTANT and bool(((known(weights) >= -64) & (known(weights) <= 64)).all())
