"""Limits on what a file may ask for: far above real models, they keep a bad file from exhausting the machine."""

from fusewright.errors import ModelError

RANK = 32
NODES = 2_000_000  # after local functions have been inlined
NESTING = 32  # of subgraphs and function calls
ELEMENTS = 1 << 40  # of one tensor
PARTS = 1 << 16  # steps of an unrolled recurrence, and tensors in a sequence


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise ModelError(f"{what} is {found:,}, which is over the limit of {limit:,}")
