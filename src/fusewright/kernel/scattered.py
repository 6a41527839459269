"""How a CPU reads a vector whose lanes do not lie side by side, as one channel of a row of pixels does not.

    memory     r g b r g b r g b r g b     Lanes at known distances are picked from whole vectors. Those are the same
    lanes      r     r     r     r         vectors for each channel, so they are loaded once.

Lanes at any other places are gathered. Bytes come eight at a time, so the next channels and the next pixel are free.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import gcd
from operator import or_

from fusewright.dtypes import BOOL, I32, I64, U8, U32, U64, DType
from fusewright.functions import Fn
from fusewright.index import Index, Mask, at_most, bounds, common_factor, never_negative, substitute
from fusewright.index.expr import terms_of
from fusewright.kernel.builder import Builder, lane, lanes_of
from fusewright.kernel.ir import Reg, join, permute, select
from fusewright.kernel.ops import Address, Buffer, Load
from fusewright.machines.hardware import MOST_CHANNELS

SHUFFLED_BYTES = 16  # Every processor can rearrange this many bytes at will, in each such part of a vector.
LONGEST_TABLE = 256  # No more bytes than this are a lookup table, whose neighbouring entries are of no use.
WORD = U64.itemsize


def distances(address: Index) -> list[int] | None:
    """Say how far each lane lies from the first, if that is always the same."""
    first, found = substitute([address], {"@lane": 0})[0], [0]
    for number in range(1, lanes_of(address)):
        if not isinstance(distance := substitute([address], {"@lane": number})[0] - first, int):
            return None
        found.append(distance)
    return found


def picked(k: Builder, buffer: Buffer, first: Index, places: Sequence[int], load: Callable[[Index], Reg]) -> Reg | None:
    """Give the elements at these distances from `first`, if they are close together. `load` reads a whole vector."""
    width, least = len(places), min(places)
    channel, channels = _channel(buffer, first + least, gcd(*places))
    start, pixels = first + least - channel, [place - least for place in places]
    span = max(pixels) + channels  # This many elements from `start` on are sure to exist.

    def part(offset: int, size: int) -> Reg:
        return load(start + offset + lane(size))

    if span == 1:
        return part(0, 1).splat(width)
    of_bytes = buffer.dtype.itemsize == 1 and buffer.dtype != BOOL and width % 4 == 0
    if of_bytes and SHUFFLED_BYTES <= span <= 2 * SHUFFLED_BYTES * width:
        return _narrowed(_picked_bytes(pixels, channel, channels, part), buffer.dtype)
    if span > MOST_CHANNELS * width * (channels if k.hardware.lanes(buffer.dtype) >= 16 else 1):
        return None
    size = min(width, 1 << span.bit_length() - 1)
    offsets = [min((pixel + channel) // size * size, span - size) for pixel in pixels]

    def blended(earlier: Reg | None, offset: int) -> Reg:
        own = [pixel + channel - offset if other == offset else None for pixel, other in zip(pixels, offsets)]
        spread = permute(vector := part(offset, size), vector, (pick or 0 for pick in own))
        blend = (i if pick is None else width + i for i, pick in enumerate(own))
        return spread if earlier is None else permute(earlier, spread, blend)

    return reduce(blended, sorted(set(offsets)), None)


def _picked_bytes(pixels: Sequence[int], channel: int, channels: int, part: Callable[[int, int], Reg]) -> Reg:
    """Each four lanes get their own 16 bytes of memory, in as many rounds as it takes to cover their pixels."""
    last, missing, rounds = max(pixels) + channels - SHUFFLED_BYTES, dict(enumerate(pixels)), []
    while missing:
        quartets = ([missing.get(i + j, last) for j in range(4)] for i in range(0, len(pixels), 4))
        offsets, picks = [min(*quartet, last) for quartet in quartets], list[int | None]()
        for i, pixel in enumerate(pixels):
            covered = i in missing and pixel + channels <= offsets[i // 4] + SHUFFLED_BYTES
            picks.append(i // 4 * SHUFFLED_BYTES + missing.pop(i) - offsets[i // 4] + channel if covered else None)
        rounds.append(_bytes_of(join([part(offset, SHUFFLED_BYTES) for offset in offsets]), picks))
    return reduce(or_, rounds)


def _channel(buffer: Buffer, address: Index, step: int) -> tuple[int, int]:
    """Guess how many channels the pixels have that lie multiples of `step` apart, and give the address's channel and
    that number. Only speed rests on the guess: the buffer is a whole number of such pixels in any case."""
    for channels in (3, 4, 2):
        whole = step % channels == 0 and buffer.size != 0 and buffer.size % channels == 0
        if whole and isinstance(channel := address % channels, int):
            return channel, channels
    return 0, 1


def _bytes_of(vector: Reg, picks: Sequence[int | None]) -> Reg:
    """Bytes are mostly widened next, and the shuffle that picks them can do that as well. None gives 0."""
    data = vector.bitcast(U8)
    padded = [place for pick in picks for place in (data.lanes if pick is None else pick, *[data.lanes] * 3)]
    return permute(data, data.k.const(0, U8, data.lanes), padded).bitcast(U32)


def _narrowed(words: Reg, dtype: DType) -> Reg:
    narrow = words.cast(dtype)
    if dtype == U8:
        words.k.narrowed_from[narrow] = words.cast(I32)
    return narrow


def interleaved(planes: Sequence[Reg]) -> Reg:
    """Give the first lane of each vector, then the second of each, and so on."""
    count, width, dtype = len(planes), planes[0].lanes, planes[0].dtype
    if dtype.itemsize > 1 or dtype == BOOL or width % 4:
        return permute(whole := join(planes), whole, (i % count * width + i // count for i in range(count * width)))
    # Bytes mostly come from words. One shuffle takes each from there to its place among four pixels.
    zeros, places = planes[0].k.const(0, U8, 4 * width), [divmod(i % SHUFFLED_BYTES, count) for i in range(4 * width)]
    parts = []
    for number, plane in enumerate(planes):
        picks = [
            i // SHUFFLED_BYTES * SHUFFLED_BYTES + 4 * pixel if channel == number and pixel < 4 else 4 * width
            for i, (pixel, channel) in enumerate(places)
        ]
        words = plane.args[0] if plane.op is Fn.CAST and plane.args[0].dtype in (I32, U32) else plane.cast(U32)
        parts.append(permute(words.bitcast(U8), zeros, picks).bitcast(U32))
    words = reduce(or_, parts)
    return permute(words, words, (i for i in range(width) if i % 4 < count)).bitcast(dtype)


def gathered(k: Builder, buffer: Buffer, address: Index, mask: Mask) -> Reg:
    """Give the elements at any addresses, and 0 where the mask does not hold."""
    width, dtype = k.lanes(address, *mask), U8 if buffer.dtype == BOOL else buffer.dtype
    is_image = dtype.itemsize == 1 and not buffer.written and bounds(buffer.size)[1] > LONGEST_TABLE
    if not (is_image and at_most(WORD, buffer.size)):
        value = join(_in_each_lane(k, buffer, k.index(address).splat(width), mask, 1))
    else:
        words, byte = _words_around(k, buffer, address, mask)
        half = permute(words.bitcast(U32), words.bitcast(U32), range(byte // 4, 2 * width, 2))
        value = _narrowed(_bytes_of(half, range(byte % 4, 4 * width, 4)), dtype)
    return value != 0 if buffer.dtype == BOOL else value


def _words_around(k: Builder, buffer: Buffer, address: Index, mask: Mask) -> tuple[Reg, int]:
    """Give a word for each lane, and which of its bytes the address means. An earlier gather may have read them."""
    for byte in range(WORD):
        if (words := k.gathered.get((buffer, address - byte, mask))) is not None and k.in_reach(words):
            return words, byte
    byte = _channel(buffer, address, common_factor(address - terms_of(address).get((), 0)))[0]
    wanted = k.index(address - byte).splat(k.lanes(address, *mask))
    if never_negative(buffer.size - WORD - address + byte):
        words = _words(k, buffer, wanted, mask)
    else:  # A word that would leave the buffer is read from further back, and shifted.
        last = k.index(buffer.size - WORD)
        wanted = wanted if k.fits_int32(buffer.size) else wanted.cast(last.dtype)
        start = select(wanted < last.cast(wanted.dtype), wanted, last.cast(wanted.dtype))
        shift = ((wanted - start) << 3 & 63).cast(U32).cast(U64)
        words = _words(k, buffer, start, mask) >> shift
    k.gathered[buffer, address - byte, mask] = words
    return words, byte


def _words(k: Builder, buffer: Buffer, offsets: Reg, mask: Mask) -> Reg:
    return join([part.bitcast(U64) for part in _in_each_lane(k, buffer, offsets, mask, WORD)])


def _in_each_lane(k: Builder, buffer: Buffer, offsets: Reg, mask: Mask, count: int) -> list[Reg]:
    """Load so many elements at each offset. On most processors that is no slower than an instruction that gathers."""
    op, dtype, loaded = Load(Address(buffer, 0, 1)), U8 if buffer.dtype == BOOL else buffer.dtype, []
    for number in range(offsets.lanes):
        # An offset is negative only where it is masked, and an unsigned one takes no instruction to widen.
        offset = offsets.slice(number).cast(U32 if offsets.dtype == I32 else U64).cast(I64)
        args = [offset + k.index(buffer.start) if buffer.start != 0 else offset]
        args += [k.holds(mask).slice(number)] if mask else []
        loaded.append(
            k.here(op, args, dtype, count) if buffer.written else k.emit(op, args, dtype, count, k.scope.depth)
        )
    return loaded
