"""Winograd's F(m, r) gives m results of a filter of r taps from m + r - 1 products.

It is Toom and Cook's multiplication of polynomials, transposed: evaluate at that many points, one of them infinity,
multiply, and interpolate.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from fusewright.dtypes import Array

Matrix = tuple[tuple[float, ...], ...]

POINTS = 0, 1, -1, 2, -2, 0.5, -0.5  # These have few bits, so that only the filters' matrix is rounded.
MOST_WHOLE_POINTS = 6  # This counts the integers among them, and infinity.
CLOSER_POINTS = 0, 0.625, -0.625, 1.5, -1.5  # For as many floats, these quarter the error at the same cost.


class Transforms(NamedTuple):
    of_patches: Matrix
    of_filters: Matrix
    of_results: Matrix
    gain: int = 1  # The results are this many times too large.


@cache
def minimal_filter(m: int, r: int, stride: int, whole: bool = False) -> Transforms:
    """With `whole`, which allows `MOST_WHOLE_POINTS`, all matrices are integers."""
    patches, filters, results, divisors = _with_stride_two(m) if (r, stride) == (3, 2) else _toom_cook(m, r, whole)
    if not whole:
        return Transforms(_rows(patches), _rows(filters / divisors[:, None]), _rows(results))
    gain = int(np.lcm.reduce(divisors.astype(int)))
    return Transforms(_rows(patches), _rows(filters), _rows(results * (gain // divisors)), gain)


def _rows(matrix: Array) -> Matrix:
    return tuple(map(tuple, matrix.tolist()))


def _toom_cook(m: int, r: int, whole: bool = True) -> tuple[Array, ...]:
    """Return the three matrices, and what each product has to be divided by."""
    count = m + r - 2
    points = np.array(CLOSER_POINTS if count == len(CLOSER_POINTS) and not whole else POINTS[:count], float)

    def evaluating(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    others = [np.delete(points, number) for number in range(len(points))]
    patches = np.array([*(np.append(polyfromroots(own), 0) for own in others), polyfromroots(points)])
    divisors = [*(np.prod(point - own) for point, own in zip(points, others)), 1]
    return patches, evaluating(r), evaluating(m).T, np.array(divisors)


def _with_stride_two(m: int) -> tuple[Array, ...]:
    """The outer taps make a filter of two over the even pixels. The middle one just multiplies the odd ones."""
    of_patches, of_filters, of_results, divisors = _toom_cook(m, 2)
    pixels, taps = np.eye(2 * m + 1), np.eye(3)
    return (
        np.vstack([of_patches @ pixels[::2], pixels[1::2]]),
        np.vstack([of_filters @ taps[::2], *[taps[1]] * m]),
        np.hstack([of_results, np.eye(m)]),
        np.append(divisors, np.ones(m)),
    )
