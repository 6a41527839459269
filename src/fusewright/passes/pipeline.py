"""The passes, in order."""

from collections.abc import Callable, Sequence

from fusewright.fusion.goal import Goal
from fusewright.graph import Value
from fusewright.passes.banded_pools import pool_in_bands
from fusewright.passes.batch_slices import slice_batches
from fusewright.passes.compaction import compact_by_scanning
from fusewright.passes.deep_products import split_deep_products
from fusewright.passes.empty import drop_empty
from fusewright.passes.large_weights import split_large_weights
from fusewright.passes.late_division import divide_late
from fusewright.passes.long_rows import split_long_rows
from fusewright.passes.merge_sort import sort_by_merging
from fusewright.passes.narrow_convolutions import slide_narrow_convolutions
from fusewright.passes.narrow_sums import widen_narrow_sums
from fusewright.passes.operands import arrange_operands
from fusewright.passes.quantized import use_integers
from fusewright.passes.reciprocals import use_reciprocals
from fusewright.passes.repeats import share_repeats
from fusewright.passes.shifted_rows import read_diagonals
from fusewright.passes.siblings import merge_siblings
from fusewright.passes.wide import nest_concats
from fusewright.passes.winograd import use_winograd

Pass = Callable[[Sequence[Value], Goal], Sequence[Value]]

PASSES: tuple[Pass, ...] = (
    drop_empty,
    use_integers,  # early, while the graph still has the form that the quantization operators gave it
    sort_by_merging,
    compact_by_scanning,
    use_reciprocals,
    share_repeats,
    merge_siblings,  # after share_repeats, which makes their common operand one value
    read_diagonals,
    divide_late,
    split_deep_products,
    use_winograd,
    slide_narrow_convolutions,
    arrange_operands,  # after use_winograd, whose transforms read their input only once
    slice_batches,  # after the passes that derive weights, so that all slices share them
    pool_in_bands,
    widen_narrow_sums,
    split_long_rows,
    split_large_weights,  # after the passes that merge weights or enlarge them
    nest_concats,
)


def optimize(outputs: Sequence[Value], goal: Goal) -> Sequence[Value]:
    for improve in PASSES:
        outputs = improve(outputs, goal)
    return outputs
