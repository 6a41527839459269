"""onnxruntime's rotary position embeddings. ONNX's own RotaryEmbedding is expanded from its function body."""

from fusewright.dtypes import F32, F64
from fusewright.errors import ModelError
from fusewright.frontends.onnx.registry import Ints, moot, operator
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant, iota
from fusewright.graph import views as v
from fusewright.index import Index, at_most, axes_of, specialise
from fusewright.operators.attention import join_heads, split_heads
from fusewright.operators.indexing import positions, take

_PACKED = "it only lets the input be longer than the tables"


def rotated(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Rotate pairs of each head's leading channels by their token's angles, which are given as [batch, time, pairs]."""
    cos, sin, half = v.expand_dims(cos, 1), v.expand_dims(sin, 1), cos.shape[2]
    if not at_most(2 * half, x.shape[3]):
        raise ModelError(f"heads of {x.shape[3]} channels cannot be rotated in {half} pairs")
    a, b = (v.section(x, 3, side, half, 2) if interleaved else v.section(x, 3, side * half, half) for side in range(2))
    pairs = cast(v.stack([a * cos - b * sin, b * cos + a * sin], 4 if interleaved else 3), x.dtype)
    return v.concat([v.reshape(pairs, (*x.shape[:3], 2 * half)), v.section(x, 3, 2 * half, x.shape[3] - 2 * half)], 3)


def rotated_from(x: Value, first: Index, channels: Index) -> Value:
    """GPT-NeoX's rotation of tokens that follow `first` others, with angles that are computed and not looked up."""
    pairs = cast(iota((channels // 2,), axes_of((channels // 2,))[0]), F64)
    frequencies = cast(apply(Fn.POW, 10000.0, pairs * -2 / specialise(channels)), F32)
    angles = cast(v.reshape(positions(x, 2) + first, (1, x.shape[2], 1)), F32) * frequencies
    return rotated(x, apply(Fn.COS, angles), apply(Fn.SIN, angles), interleaved=False)


def _heads_and_tables(x: Value, tables: list[Value], count: int, channels: int) -> tuple[Value, list[Value]]:
    """A table may be as wide as whole heads need, though fewer channels are rotated. onnxruntime then reads its numbers
    in their order, as rows of the narrower width."""
    pairs = channels // 2 or tables[0].shape[1]
    if not all(at_most(pairs, table.shape[1]) for table in tables):
        raise ModelError(f"its tables {tables} are too narrow for rotary_embedding_dim {channels}")
    heads = x if x.rank == 4 else split_heads(x, count or x.shape[2] // (2 * pairs))
    return heads, [v.reshape(v.section(v.flattened(t), 0, 0, t.shape[0] * pairs), (-1, pairs)) for t in tables]


@operator("com.microsoft.RotaryEmbedding")
@moot(is_packed_batching=_PACKED, scale="onnxruntime scales only tables that it extends itself, which it never does")
def rotary_embedding(
    x: Value,
    places: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads, tables = _heads_and_tables(x, [cosines, sines], num_heads, rotary_embedding_dim)
    if places.rank < 2:  # Only the place of the first token is given.
        places = places + v.reshape(positions(heads, 2), (1, heads.shape[2]))
    cos, sin = (take(table, places) for table in tables)
    embedded = rotated(heads, cos, sin, interleaved)
    return embedded if x.rank == 4 else join_heads(embedded)


@operator("com.microsoft.MRotaryEmbedding")
@moot(is_packed_batching=_PACKED)
def multimodal_rotary_embedding(
    x: Value,
    places: Value,
    cosines: Value,
    sines: Value,
    *,
    mrope_section: Ints,
    mrope_layout: bool = False,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a place in time, in height and in width. Each pair of channels is rotated by one of the three."""
    heads, tables = _heads_and_tables(x, [cosines, sines], num_heads, rotary_embedding_dim)
    if len(mrope_section) != 3 or sum(mrope_section) != (pairs := specialise(tables[0].shape[1])):
        raise ModelError(f"its mrope_section {list(mrope_section)} must be three parts of {tables[0].shape[1]} pairs")
    if mrope_layout:
        streams = [pair % 3 if pair < 3 * mrope_section[pair % 3] else 0 for pair in range(pairs)]
    else:
        streams = [stream for stream, count in enumerate(mrope_section) for _ in range(count)]
    chosen = take(v.move_axis(places, 0, 2), constant(streams), 2)
    cos, sin = (v.gather(table, chosen.shape, lambda p: (chosen, p[2])) * scale for table in tables)
    embedded = rotated(heads, cos, sin, interleaved)
    return embedded if x.rank == 4 else join_heads(embedded)
