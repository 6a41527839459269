"""Sums that stay in vector registers: M0 rows by N0 columns, to which each depth adds an outer product."""

from collections.abc import Callable, Sequence
from itertools import chain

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

    def add(self, other: "RegisterTile") -> None:
        for total, more in zip(chain(*self.sums), chain(*other.sums)):
            self.k.assign(total, math.call(self.k, Fn.ADD, self.k.read(total), self.k.read(more)))
