"""Limits on what a file may ask for: far above real models, they keep a bad file from exhausting the machine."""

from fusewright.errors import ModelError

RANK = 32
NODES = 2_000_000  # after local functions have been inlined
NESTING = 32  # of subgraphs and function calls
ELEMENTS = 1 << 40  # of one tensor
FOLDED_ELEMENTS = 1 << 32  # of a constant that is computed from others
PARTS = 1 << 16  # steps of an unrolled recurrence, tensors in a sequence, and numbers read while tracing


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise ModelError(f"{what} is {found:,}, which is too large: the limit is {limit:,}")
