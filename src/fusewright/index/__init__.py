"""Integer expressions for sizes, layouts and addresses."""

from fusewright.index.expr import (
    Expr,
    Index,
    Operation,
    Var,
    bounds,
    ceil_div,
    common_factor,
    counter,
    fold,
    maximum,
    minimum,
    never_negative,
    substitute,
    variable,
    variables,
)
from fusewright.index.guards import at_most, equal, expect_at_most, expect_equal, size_hint, specialise
from fusewright.index.shapes import (
    Mask,
    Point,
    Shape,
    Strides,
    Test,
    at,
    axes_in,
    axes_of,
    axis_of,
    flatten,
    impossible,
    inside,
    predicate,
    unflatten,
    unproven,
    volume,
    volume_hint,
)

__all__ = [
    "Expr", "Index", "Mask", "Operation", "Point", "Shape", "Strides", "Test", "Var", "at", "at_most", "axes_in",
    "axes_of", "axis_of", "bounds", "ceil_div", "common_factor", "counter", "equal", "expect_at_most", "expect_equal",
    "flatten", "fold", "impossible", "inside", "maximum", "minimum", "never_negative", "predicate", "size_hint",
    "specialise", "substitute", "unflatten", "unproven", "variable", "variables", "volume", "volume_hint",
]  # fmt: skip
