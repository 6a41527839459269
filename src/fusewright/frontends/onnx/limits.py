"""Limits on what a file may ask for: far above real models, they keep a bad file from exhausting the machine."""

from fusewright.errors import ModelError

RANK = 32
NODES = 2_000_000  # Nodes are counted after local functions have been inlined.
NESTING = 32  # Subgraphs and function calls both count.
ELEMENTS = 1 << 40  # This limits one tensor.
FOLDED_ELEMENTS = 1 << 32  # This limits a constant that is computed from others.
# This limits the steps of an unrolled recurrence, a sequence's tensors, and numbers read while tracing.
PARTS = 1 << 16


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise ModelError(f"{what} is {found:,}, which is too large: the limit is {limit:,}")
