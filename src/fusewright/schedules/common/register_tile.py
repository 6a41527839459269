"""Accumulators that stay in vector registers: M0 rows by N0 columns, to which each step adds an outer product."""

from collections.abc import Callable, Sequence

from fusewright.functions import Fn
from fusewright.kernel import math
from fusewright.kernel.builder import Builder
from fusewright.kernel.dots import dot
from fusewright.kernel.ir import Reg, Variable
from fusewright.machines.instructions import Instruction
from fusewright.schedules.common.gemm import Gemm


class RegisterTile:
    def __init__(
        self, k: Builder, gemm: Gemm, rows: int, vectors: int, lanes: int, instruction: Instruction | None = None
    ) -> None:
        self.dot, zero = instruction or gemm.dot, k.const(0, gemm.accumulator_type, lanes)
        self.accumulators = [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def read(self) -> list[Reg]:
        return [total.value for row in self.accumulators for total in row]

    def add_outer_product(self, column: Callable[[int], Reg], row: Sequence[Reg], height: int | None = None) -> None:
        """Add column(i) * row[j] to accumulator i, j. Asking for the column as it is needed takes just one register."""
        for i, accumulators in enumerate(self.accumulators[:height]):
            a = column(i)
            for total, b in zip(accumulators, row):
                if self.dot:
                    total.value = dot(self.dot, a.splat(total.lanes), b.splat(total.lanes), total.value)
                else:
                    total.value = math.call(Fn.FMA, a, b, total.value)

    def add(self, other: "RegisterTile", scales: Sequence[Reg] = ()) -> None:
        """Add another tile, with each vector of columns times its scale if there are any."""
        for own, others in zip(self.accumulators, other.accumulators):
            for j, (total, more) in enumerate(zip(own, others)):
                if scales:
                    total.value = math.call(Fn.FMA, more.value, scales[j], total.value)
                else:
                    total.value = math.call(Fn.ADD, total.value, more.value)
