"""What PyTorch is to trace in place of the operators that the table lacks."""

from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn import functional

from fusewright.frontends.torch.definitions import DEFINITIONS
from fusewright.frontends.torch.internals import (
    TRANSFORMS,
    OpOverload,
    definitions,
    hint_of,
    is_impure,
    native_pad,
    tree_leaves,
    tree_map_only,
    untraced,
)
from fusewright.frontends.torch.registry import COMPLEX_OPERATORS, Implementation, implementation_of
from fusewright.frontends.torch.tensors import hints, packed_strides, stride_order

aten = torch.ops.aten
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
# The table has these, but PyTorch's fake tensors get other strides from them than its real ones do.
_MISLAID = (
    *(
        getattr(aten, name).default
        for name in ("floor_divide", "logaddexp", "logical_and", "logical_or", "logical_xor")
    ),
    aten.copysign.Tensor,
    aten.div.Tensor_mode,
    *TRANSFORMS,
)
_kept: ContextVar[OpOverload | None] = ContextVar("kept", default=None)


def decompositions() -> dict[Any, Implementation]:
    known = {target: function for target, function in definitions().items() if not _is_implemented(target)}
    lacking = known | DEFINITIONS | {target: partial(_itself, target) for target in _MISLAID}
    return {
        target: partial(_laid_out_as_in_eager, target, function) if _makes_tensors(target) else function
        for target, function in lacking.items()
    }


def keep_eager_memory(module: GraphModule) -> None:
    """PyTorch applies a few definitions before it consults ours, and they treat memory or masks otherwise than its
    kernels do. So their functions are replaced in the graph of Dynamo's."""
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.target = _REPLACEMENTS.get(node.target, node.target)
    module.recompile()


def _interpolate(*arguments: Any, **keywords: Any) -> Any:
    return _laid_out_as_in_eager(functional.interpolate, functional.interpolate, *arguments, **keywords)


def _pad(*arguments: Any, **keywords: Any) -> Any:
    return _laid_out_as_in_eager(functional.pad, functional.pad, *arguments, **keywords)


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """Where it drops nothing, it returns its argument and no copy."""
    return functional.dropout(input, p, training, inplace) if training and p else input


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, *rest: Any, **keywords: Any
) -> Any:
    """For cuDNN, PyTorch 2.11 turns False into -65504. Only minus infinity lets a kernel leave those keys out."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    return functional.scaled_dot_product_attention(query, key, value, attn_mask, *rest, **keywords)


_REPLACEMENTS = {
    functional.interpolate: _interpolate,
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
    functional.pad: _pad,
    native_pad: _pad,
}


def _itself(target: OpOverload, *arguments: Any, **keywords: Any) -> Any:
    """This definition is the operator itself. PyTorch asks for that one's definition in turn, and is refused."""
    if _kept.get() is target:
        return NotImplemented
    token = _kept.set(target)
    try:
        return target(*arguments, **keywords)
    finally:
        _kept.reset(token)


def _is_implemented(target: Any) -> bool:
    return bool(implementation_of(target) or implementation_of(target, COMPLEX_OPERATORS))


def _makes_tensors(target: Any) -> bool:
    return isinstance(target, OpOverload) and not target.is_view and not is_impure(target)


def _laid_out_as_in_eager(target: Implementation, definition: Implementation, *arguments: Any, **keywords: Any) -> Any:
    """A definition gives an operator's values, but not always its strides, on which `view`, `contiguous` and
    `as_strided` depend. Wherever a tensor may not be row-major, the operator's own kernel is asked for them."""
    results = definition(*arguments, **keywords)
    tensors = _tensors_in((arguments, keywords, results))
    is_plain = target not in TRANSFORMS and all(map(_is_row_major, tensors))
    has_no_choice = all(x.ndim < 2 and _is_row_major(x) for x in _tensors_in(results))
    if is_plain or has_no_choice or any(0 in hints(x.shape) for x in tensors):
        return results
    expected = iter(_tensors_in(_on_zeros(target, arguments, keywords)))
    return tree_map_only(torch.Tensor, lambda x: _laid_out_like(x, next(expected, x)), results)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _is_row_major(x: torch.Tensor) -> bool:
    return tuple(hints(x.stride())) == packed_strides(hints(x.shape), range(x.ndim))


def _on_zeros(target: Implementation, arguments: Any, keywords: Any) -> Any:
    """Return the results for zeros with the sizes and strides that are being traced, or None if it refuses zeros."""

    def real(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return hint_of(x)
        shape, strides, like = hints(x.shape), hints(x.stride()), {"dtype": x.dtype, "device": x.device}
        with untraced():
            span = 1 + sum(stride * (extent - 1) for stride, extent in zip(strides, shape))
            return torch.zeros(span, **like).as_strided(shape, strides)

    arguments, keywords = tree_map_only((torch.Tensor, *_SYMBOLS), real, (arguments, keywords))
    with untraced(), suppress(RuntimeError, TypeError):
        return target(*arguments, **keywords)
    return None


def _laid_out_like(x: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if hints(x.stride()) == hints(expected.stride()) or x.ndim != expected.ndim:
        return x
    room = torch.empty_permuted(x.shape, stride_order(expected), dtype=x.dtype, device=x.device)
    return aten.copy.default(room, x)
