"""Definitions of operators by simpler ones, where PyTorch has none. It traces these as it does its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.frontends.torch.internals import assert_elements
from fusewright.frontends.torch.registry import F, Implementation

DEFINITIONS: dict[Any, Implementation] = {}
_SEGMENT_TOTALS = {
    "sum": ("sum", 0), "mean": ("sum", 0), "prod": ("prod", 1), "max": ("amax", -math.inf), "min": ("amin", math.inf)
}  # fmt: skip
_SUM = 0  # This is the first of a bag's modes.


def _defines(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        for packet, _, overload in (name.partition(".") for name in names):
            DEFINITIONS[getattr(getattr(torch.ops.aten, packet), overload or "default")] = function
        return function

    return register


@_defines("addbmm")
def sum_of_products(c: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    return torch.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@_defines("_cdist_forward")
def distances(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if differences.numel() else differences.sum(-1)


@_defines("_pdist_forward")
def distances_of_pairs(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return distances(x[first, None], x[second, None], p, None).flatten()


def _owners(starts: Tensor, count: int) -> Tensor:
    """Find for each of `count` places the number of the last run that starts at or before it."""
    places = torch.arange(count, device=starts.device).expand(*starts.shape[:-1], count)
    return torch.searchsorted(starts, places, right=True) - 1


@_defines("repeat_interleave.Tensor")
def repeated_numbers(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        return NotImplemented
    assert_elements(repeats.sum() == output_size, "the repeats do not add up to output_size")
    return _owners(repeats.cumsum(0) - repeats, output_size).to(repeats.dtype)


@_defines("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_gradient: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    gains: Tensor | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    """What belongs to no bag goes to one more, which is dropped. The other results are for the gradient."""
    count = offsets.shape[0] - has_end
    bags = torch.where(indices == padding, count, _owners(offsets, indices.shape[0]))
    rows = torch.embedding(table, indices).to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if gains is None else rows * gains[:, None]
    room, how = rows.new_zeros(count + 1, table.shape[1]), ("sum", "mean", "amax")[mode]
    totals = room.scatter_reduce(0, bags[:, None].expand_as(rows), rows, how, include_self=mode == _SUM)
    return totals[:count].to(table.dtype, copy=True), *(offsets.new_zeros(0) for _ in range(3))


@_defines("segment_reduce")
def segment_totals(
    x: Tensor,
    how: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
    **_: Any,
) -> Tensor:
    offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0)) if lengths is not None else offsets
    assert offsets is not None
    count, trailing = offsets.shape[-1] - 1, (..., *[None] * (x.ndim - offsets.ndim))
    segments = _owners(offsets, x.shape[axis]).remainder(count + 1)[trailing].expand_as(x)
    combination, neutral = _SEGMENT_TOTALS[how]
    room = x.new_full((*x.shape[:axis], count + 1, *x.shape[axis + 1 :]), neutral if initial is None else initial)
    totals, sizes = room.scatter_reduce(axis, segments, x, combination).narrow(axis, 0, count), offsets.diff()[trailing]
    return totals / (sizes if initial is None else sizes.clamp(min=1)) if how == "mean" else totals.contiguous()


@_defines("_trilinear")
def triple_product(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """Each operand lacks some of the axes, and some are summed."""
    (*lacking, summed), every = axes[:4], range(a.ndim + len(axes[0]))
    own = [[axis for axis in every if axis not in absent] for absent in (*lacking, summed)]
    return torch.einsum(a, own[0], b, own[1], c, own[2], own[3])


@_defines("embedding_renorm")
def renormalized(table: Tensor, indices: Tensor, most: float, p: float) -> Tensor:
    used = table.new_zeros(table.shape[0], 1, dtype=torch.bool).index_fill(0, indices.flatten().long(), True)
    norms = torch.linalg.vector_norm(table, p, 1, keepdim=True)
    return torch.where(used & (norms > most), table * (most / (norms + 1e-7)), table)


def _range_of(x: Tensor, given: Sequence[float] | None) -> tuple[Tensor, Tensor]:
    if given is None and x.numel():
        low, high = x.min(), x.max()
        assert_elements(low.isfinite() & high.isfinite(), "the range of a histogram is not finite")
        return low, high
    first, last = given or (0, 1)
    return x.new_full((), first), x.new_full((), last)


def _counts(bins: Tensor, inside: Tensor, weights: Tensor, count: int) -> Tensor:
    """The last bin holds its upper edge too."""
    places = torch.where(inside, bins.clamp(max=count - 1), count).flatten()
    return weights.new_zeros(count + 1).scatter_add(0, places, weights.flatten())[:count].clone()


@_defines("histc")
def counts_in_even_bins(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
    low, high = _range_of(wide, None if min == max else (min, max))
    low, high = low - (low == high).int(), high + (low == high).int()
    places = ((wide - low) * bins / (high - low)).long()
    return _counts(places, (wide >= low) & (wide <= high), torch.ones_like(wide), bins).to(x.dtype)


@_defines("histogram.bins_tensor")
def histogram(x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False) -> tuple[Tensor, ...]:
    bins, inside = torch.searchsorted(edges, x, right=True) - 1, (x >= edges[0]) & (x <= edges[-1])
    counts = _counts(bins, inside, torch.ones_like(x) if weight is None else weight, edges.shape[0] - 1)
    return counts / counts.sum() / edges.diff() if density else counts, edges.clone()


@_defines("histogram.bin_ct")
def even_histogram(x: Tensor, bins: int = 100, *, range: Sequence[float] | None = None, **options: Any) -> Any:
    low, high = _range_of(x, range)
    low, high = low - (low == high) / 2, high + (low == high) / 2
    return histogram(x, torch.lerp(low, high, torch.arange(bins + 1, dtype=x.dtype, device=x.device) / bins), **options)
