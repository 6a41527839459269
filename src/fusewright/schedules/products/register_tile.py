"""Sums that stay in vector registers: M0 rows by N0 columns, to which each depth adds an outer product."""

from collections.abc import Callable, Sequence

from fusewright.functions import Fn
from fusewright.kernel import math
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Op, Reg
from fusewright.schedules.products.contraction import Product


class RegisterTile:
    def __init__(self, k: Builder, product: Product, rows: int, widths: Sequence[int]) -> None:
        self.k, self.dot = k, product.dot
        self.sums = [[k.variable(k.const(0, product.sum_type, width)) for width in widths] for _ in range(rows)]

    def add_outer_product(self, column: Callable[[int], Reg], row: Sequence[Reg], height: int | None = None) -> None:
        """sums[i][j] += column(i) * row[j], for i < height. Asking for the column as needed takes one register."""
        k = self.k
        for i, sums in enumerate(self.sums[:height]):
            a = column(i)
            for total, b in zip(sums, row):
                if self.dot:
                    operands = k.splat(a, total.lanes), k.splat(b, total.lanes), k.read(total)
                    k.assign(total, k.emit(Op.DOT, operands, total.dtype, total.lanes, self.dot))
                else:
                    k.assign(total, math.call(k, Fn.FMA, a, b, k.read(total)))

    def add(self, other: "RegisterTile", scales: Sequence[Reg] = ()) -> None:
        """sums[i][j] += other.sums[i][j], times scales[j] if there are any."""
        k = self.k
        for own, others in zip(self.sums, other.sums):
            for j, (total, more) in enumerate(zip(own, others)):
                terms = (
                    (Fn.FMA, k.read(more), scales[j], k.read(total))
                    if scales
                    else (Fn.ADD, k.read(total), k.read(more))
                )
                k.assign(total, math.call(k, *terms))
