"""Why a region is not part of an earlier one, in words that name the user's operators."""

from collections.abc import Sequence

from fusewright.fusion.region import Region
from fusewright.graph import Value, topological
from fusewright.graph import primitives as p

UNFUSED = "fusion is turned off, so {} has kernels of its own"

_ACTIONS = {
    p.Scan: "keeps a running total of",
    p.Sort: "sorts whole rows of",
    p.Scatter: "writes at places that depend on data, and needs all of",
    p.Compact: "moves elements to places that depend on all of",
    p.Suppress: "compares each box with those before it in",
}


def _slides(value: Value) -> bool:
    views = topological(
        value.operands[:1], lambda x: isinstance(x.op, p.View | p.Elementwise) and x.origin == value.origin
    )
    return any(isinstance(x.op, p.Windows) for x in views)


def _action_of(anchor: Value) -> str:
    if isinstance(anchor.op, p.Transform) or _slides(anchor):
        return "reads a window of pixels, or all channels of one, from"
    if isinstance(anchor.op, p.Contract):
        return "is a GEMM over whole rows of"
    if isinstance(anchor.op, p.Reduce):
        return f"reduces {'axes' if len(anchor.op.axes) > 1 else 'axis'} {', '.join(map(str, anchor.op.axes))} of"
    return _ACTIONS.get(type(anchor.op), "needs many elements at once of")


def why_anchored(anchor: Value, read: Value | None, producer: Region | None) -> str:
    """`read` is what the anchor takes from the latest region that it depends on, which is `producer`."""
    start = f"{anchor.origin} {_action_of(anchor)}"
    if read is None or producer is None:
        return f"{start} what is in memory from the start, so there is no earlier kernel for it to continue"
    start += " an earlier step of its own" if read.origin == anchor.origin else f" the result of {read.origin}"
    if not producer.anchors:
        return f"{start}, which an earlier kernel stores"
    first = producer.anchors[0]
    if isinstance(first.op, p.Reduce):
        how = "over other axes or sizes" if isinstance(anchor.op, p.Reduce) else "first"
        return f"{start}, for which {first.origin} has to finish a reduction {how}"
    if isinstance(first.op, p.Contract | p.Transform):
        kernel = "its kernel" if first.origin == read.origin else f"the kernel of {first.origin}"
        return f"{start}, which {kernel} computes only a tile at a time"
    return f"{start}, which is complete only when {first.origin} has ended"


def why_not_chained(is_legal: bool) -> str:
    """This follows the reason of a region that reads just the same rows as an earlier one."""
    if is_legal:
        return "; taking blocks of rows through both in one kernel is estimated to be slower"
    return "; blocks of rows cannot pass through both in one kernel, as they are too long or are needed elsewhere"


def why_not_repeated(value: Value, reader: Value, times: int) -> str:
    return (
        f"{reader.origin} reads each element of {value.origin} about {times} times, so storing it beats recomputing it"
    )


def why_stored(value: Value, users: Sequence[Value], producer: Region | None, fuse: bool) -> str:
    if not fuse:
        return UNFUSED.format(value.origin)
    need = f"{users[0].origin} needs it in memory" if users else "it is returned to the host"
    if producer is None:
        return f"{value.origin} depends on no earlier kernel, and {need}"
    maker = (producer.anchors or list(producer.places))[0].origin
    return f"the elements of {value.origin} do not line up with those that the kernel of {maker} computes, and {need}"
