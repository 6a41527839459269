"""The passes are listed in order, each with the targets that it is for."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import NamedTuple

from fusewright.dtypes import F16
from fusewright.fusion.target import Target
from fusewright.graph import Value, rewrite
from fusewright.passes.conv.batch_norms import fold_batch_norms
from fusewright.passes.conv.filters import repack_filters
from fusewright.passes.conv.image_filters import unroll_image_filters
from fusewright.passes.conv.narrow_convolutions import slide_narrow_convolutions
from fusewright.passes.conv.parallel_branches import merge_parallel_branches
from fusewright.passes.conv.phases import convolve_by_phases
from fusewright.passes.conv.upsampling import fold_upsampling
from fusewright.passes.conv.winograd import use_winograd
from fusewright.passes.legalize.compaction import compact_by_scanning
from fusewright.passes.legalize.empty import drop_empty
from fusewright.passes.legalize.exact_products import keep_products_exact
from fusewright.passes.legalize.large_weights import split_large_weights
from fusewright.passes.legalize.long_sorts import narrow_sorts
from fusewright.passes.legalize.merge_sort import sort_by_merging
from fusewright.passes.legalize.ordered_products import multiply_in_order
from fusewright.passes.legalize.small_products import keep_small_products
from fusewright.passes.legalize.wide_concats import nest_concats
from fusewright.passes.quantize.float8 import use_float8
from fusewright.passes.quantize.integers import use_integers
from fusewright.passes.simplify.broadcast_masks import broadcast_masks_late
from fusewright.passes.simplify.columns import merge_columns
from fusewright.passes.simplify.common_subexpressions import eliminate_common_subexpressions
from fusewright.passes.simplify.concat_parts import read_concat_parts
from fusewright.passes.simplify.gates import split_gates
from fusewright.passes.simplify.group_norms import unflatten_group_norms
from fusewright.passes.simplify.late_division import divide_late
from fusewright.passes.simplify.operands import arrange_operands
from fusewright.passes.simplify.partial_sorts import shorten_sorts
from fusewright.passes.simplify.reciprocals import use_reciprocals
from fusewright.passes.simplify.shifted_rows import read_diagonals
from fusewright.passes.simplify.siblings import merge_siblings
from fusewright.passes.simplify.widened_products import narrow_widened_products
from fusewright.passes.split.banded_pools import pool_in_bands
from fusewright.passes.split.batch_slices import slice_batches
from fusewright.passes.split.long_caches import split_long_caches
from fusewright.passes.split.long_products import split_long_products
from fusewright.passes.split.long_rows import split_long_rows
from fusewright.passes.split.moments import take_moments_in_pieces
from fusewright.passes.split.split_k import split_deep_products, split_k

Rewrite = Callable[[Sequence[Value], Target], Sequence[Value]]


class Pass(NamedTuple):
    rewrite: Rewrite
    when: bool = True


def each_value(rule: Callable[[Value, Target], Value | None]) -> Rewrite:
    """Make a pass of a rule that needs to see only one value, and gives its replacement or None."""
    return wraps(rule)(lambda outputs, target: rewrite(outputs, lambda value: rule(value, target)))


def passes_for(target: Target) -> list[Pass]:
    hardware, fusing, full_precision = target.hardware, target.fuse, not target.precision
    gpu, cpu = hardware.simt, not hardware.simt
    return [
        # This comes first, since it can leave the others a thousandth of the graph.
        Pass(each_value(merge_columns), when=fusing),
        Pass(drop_empty),
        Pass(each_value(multiply_in_order)),
        # This comes early, while the graph still has the form that the quantization operators gave it.
        Pass(each_value(use_integers)),
        Pass(keep_products_exact, when=not full_precision),
        Pass(keep_small_products, when=target.precision == F16),
        Pass(fold_batch_norms, when=fusing),
        Pass(each_value(fold_upsampling), when=gpu and fusing),
        Pass(unflatten_group_norms),
        Pass(shorten_sorts),
        Pass(each_value(narrow_sorts)),
        Pass(each_value(sort_by_merging)),
        Pass(each_value(compact_by_scanning), when=gpu),
        Pass(each_value(read_concat_parts), when=fusing),
        Pass(use_reciprocals),
        Pass(eliminate_common_subexpressions),
        # Branches and siblings are recognised by their common operand, which is one value by now.
        Pass(merge_parallel_branches, when=fusing),
        Pass(merge_siblings, when=fusing),
        Pass(each_value(read_diagonals), when=fusing),
        Pass(broadcast_masks_late, when=fusing),
        Pass(narrow_widened_products, when=gpu and fusing),
        Pass(each_value(divide_late), when=fusing),
        Pass(split_long_caches, when=gpu and hardware.has_shared_memory and fusing),
        Pass(split_gates, when=gpu and fusing),
        Pass(use_float8, when=target.float8),
        Pass(split_k, when=gpu and hardware.has_shared_memory and fusing),
        Pass(each_value(unroll_image_filters), when=cpu and full_precision and fusing),
        # Rounding to 16 bits would ruin the transforms, and a GPU gains less than two further launches cost.
        Pass(each_value(convolve_by_phases), when=cpu and full_precision and fusing),
        Pass(each_value(use_winograd), when=cpu and full_precision and fusing),
        Pass(slide_narrow_convolutions, when=(gpu or full_precision) and fusing),
        # Winograd's transforms read their input only once, so they need no copy of it.
        Pass(arrange_operands, when=fusing),
        Pass(repack_filters, when=fusing),
        Pass(each_value(split_deep_products), when=hardware.warp_specialization and fusing),
        Pass(each_value(split_long_products)),
        # The slices share the weights that earlier passes have derived.
        Pass(slice_batches, when=cpu and fusing),
        Pass(pool_in_bands, when=cpu and full_precision and fusing),
        Pass(take_moments_in_pieces, when=gpu and fusing),
        Pass(split_long_rows, when=fusing),
        # Earlier passes merge weights and enlarge them.
        Pass(each_value(split_large_weights), when=hardware.max_allocation > 0),
        Pass(each_value(nest_concats)),
    ]


def optimize(
    outputs: Sequence[Value], target: Target, changed: Callable[[str, Sequence[Value]], None] = lambda *_: None
) -> Sequence[Value]:
    """Run the passes. After each one that changes the graph, `changed` is given its name and the new outputs."""
    for run, wanted in passes_for(target):
        if wanted and list(new := run(outputs, target)) != list(outputs):
            changed(run.__name__, outputs := new)
    return outputs
