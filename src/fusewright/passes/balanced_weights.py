"""Preparing weights for `schedules.paired`, which adds them to activations and so needs both to be of like size.

Each column is divided by a power of two and its results are multiplied by it, which changes no digit. The error of a
paired product is then relative to the largest element of a row times the largest weight of a column. That is no worse
than usual as long as nearly every weight matters, so matrices with faint rows, blocks of zeros and the like stay with
the plain product.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusewright.dtypes import F32, Array
from fusewright.fusion.goal import Goal
from fusewright.graph import Stage, Value, constant, rewrite
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import evaluate
from fusewright.index import example, fixed, volume

LEAST_DEPTH, LEAST_COLUMNS, LEAST_ROWS = 64, 96, 16  # smaller products cannot make up for scaling the rows
FAINT = 2.0**-9  # of the largest weight in a column
FAINT_IN_ROW, FAINT_IN_COLUMN = 1 / 4, 3 / 4  # at most; trained columns often have one weight far above the rest
LARGEST = 2.0**60  # weight; larger ones, infinities and NaNs among them, are left alone


def balance_weights(outputs: Sequence[Value], goal: Goal) -> Sequence[Value]:
    return rewrite(outputs, _rule) if goal.hardware.spare_adders and goal.fuse and not goal.precision else outputs


def _rule(value: Value) -> Value | None:
    if not isinstance(op := value.op, p.Contract) or op.batch or value.stage is not Stage.RUN or value.origin.demands:
        return None
    lhs, rhs = value.operands
    if rhs.stage is not Stage.CONSTANT or {value.dtype, lhs.dtype, rhs.dtype} != {F32} or not op.depth:
        return None
    depth, columns = fixed(volume(rhs.shape[: op.depth])), rhs.shape[op.depth :]
    if depth < LEAST_DEPTH or rhs.shape[op.depth - 1] % 8 or fixed(volume(columns)) < LEAST_COLUMNS:
        return None
    sizes = np.abs(evaluate([rhs])[0]).reshape(depth, -1)
    largest = sizes.max(axis=0)
    if not largest.max() < LARGEST:
        return None
    exponents = np.frexp(largest)[1].clip(-120).reshape(tuple(map(fixed, columns)))
    # The weights do not depend on the number of rows, so all of a model's variants share them.
    dense = example(volume(lhs.shape[: op.rows])) >= LEAST_ROWS and _is_dense(sizes, largest)
    balanced = rhs * constant(np.ldexp(F32.type(1), -exponents))
    scales = np.ldexp((largest > 0).astype(F32).reshape(exponents.shape), exponents)  # zeros stay exact
    return Value(replace(op, balanced=dense), (lhs, balanced), value.shape, value.dtype) * constant(scales)


def _is_dense(sizes: Array, largest: Array) -> bool:
    faint = (sizes < largest * FAINT).view(np.uint8)
    in_column, in_row = (faint.sum(axis, np.int32).max() for axis in (0, 1))
    return bool(in_column <= FAINT_IN_COLUMN * len(sizes) and in_row <= FAINT_IN_ROW * np.count_nonzero(largest))
