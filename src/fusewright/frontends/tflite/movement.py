"""TFLite operators that select and rearrange elements."""

from functools import partial
from typing import Any

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.tflite.registry import Options, Reads, builtin, integers
from fusewright.graph import Value, broadcast_to, known_sizes, views
from fusewright.graph.views import normalize_axis
from fusewright.index import Index, at_most, equal, volume
from fusewright.operators import indexing

moving = partial(builtin, reads=Reads.MATCHED)


@moving()
def reshape(options: Options, x: Value, shape: Value | None = None) -> Value:
    given = known_sizes(shape) if shape is not None and shape.rank == 1 else options["NewShape"] or ()
    return views.reshape(x, () if given == (0,) and volume(x.shape) == 1 else given)  # [0] once meant a scalar


@moving()
def squeeze(options: Options, x: Value) -> Value:
    listed = sorted({normalize_axis(axis, x.rank) for axis in options["SqueezeDims"] or ()})
    return views.squeeze(x, listed or [axis for axis, n in enumerate(x.shape) if equal(n, 1)])


@moving()
def expand_dims(_: Options, x: Value, axis: Value) -> Value:
    return views.expand_dims(x, integers(axis))


@moving()
def transpose(_: Options, x: Value, order: Value) -> Value:
    return views.permute(x, integers(order))


@moving()
def reverse_v2(_: Options, x: Value, axes: Value) -> Value:
    return indexing.flip(x, integers(axes))


@moving()
def tile(_: Options, x: Value, counts: Value) -> Value:
    return indexing.tile(x, known_sizes(counts))


@moving("BROADCAST_TO")
def broadcast(_: Options, x: Value, shape: Value) -> Value:
    if not all(at_most(0, size) for size in known_sizes(shape)):
        raise ModelError(f"the shape {list(known_sizes(shape))} has a negative size")
    return broadcast_to(x, known_sizes(shape))


@moving()
def fill(options: Options, shape: Value, number: Value) -> Value:
    return broadcast(options, number, shape)


@builtin(reads=Reads.STORED)
def shape(_: Options, x: Value) -> Value:
    return indexing.vector_of(x.shape)


@moving()
def concatenation(options: Options, *parts: Value) -> Value:
    if options["FusedActivationFunction"]:
        raise UnsupportedError("a fused activation is not implemented here, as it is not in LiteRT")
    return views.concat(parts, options["Axis"])


@moving()
def pack(options: Options, *parts: Value) -> Value:
    return views.stack(parts, options["Axis"])


@moving()
def unpack(options: Options, x: Value) -> list[Value]:
    axis = normalize_axis(options["Axis"], x.rank)
    if not equal(x.shape[axis], options["Num"]):
        raise ModelError(f"axis {axis} of {x} does not hold {options['Num']} parts")
    return [indexing.select(x, axis, position) for position in range(options["Num"])]


@moving()
def split(options: Options, axis: Value, x: Value) -> list[Value]:
    along, count = normalize_axis(integers(axis)[0], x.rank), options["NumSplits"]
    if not at_most(count, x.shape[along]):
        raise ModelError(f"axis {along} of {x} does not hold {count} parts")
    return views.split(x, along, [x.shape[along] // count] * count)


@moving()
def split_v(_: Options, x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, given = normalize_axis(integers(axis)[0], x.rank), known_sizes(sizes)
    return views.split(x, along, [x.shape[along] - sum(given) - 1 if size == -1 else size for size in given])


@moving()
def slice_(_: Options, x: Value, begin: Value, size: Value) -> Value:
    for axis, (extent, start, count) in enumerate(zip(x.shape, known_sizes(begin), known_sizes(size), strict=True)):
        count = extent - start if count == -1 else count
        x = views.split(x, axis, [start, count, extent - start - count])[1]
    return x


@moving()
def strided_slice(options: Options, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    def item(place: int, start: Index, stop: Index, step: int) -> Any:
        def marked(mask: str) -> bool:
            return bool(options[f"{mask}Mask"] >> place & 1)

        if marked("Ellipsis") or marked("NewAxis"):
            return ... if marked("Ellipsis") else None
        if marked("ShrinkAxis"):
            return 0 if marked("Begin") else start
        to_the_end = marked("End")
        if options["Offset"]:  # the stop counts from the start, and changes its sign where it leaves the axis
            stop += start
            to_the_end |= at_most(0, start) != at_most(0, stop)
        return slice(None if marked("Begin") else start, None if to_the_end else stop, step)

    ranges = zip(known_sizes(begin), known_sizes(end), integers(strides), strict=True)
    return indexing.subscript(x, tuple(item(place, *ends) for place, ends in enumerate(ranges)))


def _pairs(widths: Value) -> list[tuple[Index, Index]]:
    flat = known_sizes(widths)
    return list(zip(flat[::2], flat[1::2], strict=True))


@builtin("PAD", "PADV2")
def pad(_: Options, x: Value, widths: Value, number: Value | None = None) -> Value:
    """It works on real numbers, since their zero is what it pads with."""
    return indexing.pad(x, _pairs(widths), fill=0 if number is None else views.reshape(number, ()))


@moving()
def mirror_pad(options: Options, x: Value, widths: Value) -> Value:
    return indexing.pad(x, _pairs(widths), "symmetric" if options["Mode"] else "reflect")


@moving()
def gather(options: Options, x: Value, indices: Value) -> Value:
    axis, batch = normalize_axis(options["Axis"], x.rank), options["BatchDims"]
    return indexing.take(x, indices, axis, batch + indices.rank if batch < 0 else batch)


@moving()
def gather_nd(_: Options, x: Value, indices: Value) -> Value:
    return indexing.gather_nd(x, indices)


def _shuffle(x: Value, split: list[Index], order: list[int], merged: list[Index]) -> Value:
    """Reshape to `split`, put the axes in `order`, and reshape to `merged`."""
    return views.reshape(views.permute(views.reshape(x, split), order), merged)


@moving()
def depth_to_space(options: Options, x: Value) -> Value:
    (n, h, w, c), b = x.shape, options["BlockSize"]
    return _shuffle(x, [n, h, w, b, b, c // (b * b)], [0, 1, 3, 2, 4, 5], [n, h * b, w * b, c // (b * b)])


@moving()
def space_to_depth(options: Options, x: Value) -> Value:
    (n, h, w, c), b = x.shape, options["BlockSize"]
    return _shuffle(x, [n, h // b, b, w // b, b, c], [0, 1, 3, 2, 4, 5], [n, h // b, w // b, b * b * c])


@builtin()
def space_to_batch_nd(_: Options, x: Value, block: Value, widths: Value) -> Value:
    padded = views.pad(x, [(0, 0), *_pairs(widths), (0, 0)])
    (n, *extents, c), sizes = padded.shape, integers(block)
    coarse = [extent // size for extent, size in zip(extents, sizes, strict=True)]
    last = 2 * len(sizes) + 1
    split = [n, *(part for pair in zip(coarse, sizes) for part in pair), c]
    return _shuffle(padded, split, [*range(2, last, 2), 0, *range(1, last, 2), last], [n * volume(sizes), *coarse, c])


@moving()
def batch_to_space_nd(_: Options, x: Value, block: Value, crops: Value) -> Value:
    (batch, *coarse, c), sizes = x.shape, integers(block)
    n, count = batch // volume(sizes), len(sizes)
    order = [count, *(axis for k in range(count) for axis in (count + 1 + k, k)), 2 * count + 1]
    whole = _shuffle(x, [*sizes, n, *coarse, c], order, [n, *(a * b for a, b in zip(coarse, sizes, strict=True)), c])
    return views.pad(whole, [(0, 0), *((-before, -after) for before, after in _pairs(crops)), (0, 0)])
