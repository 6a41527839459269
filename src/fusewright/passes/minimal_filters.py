"""The matrices of Winograd's F(m, r), which gives m results of a filter of r taps from m + r - 1 products.

It is Toom and Cook's multiplication of polynomials, transposed: evaluate at that many points, one of them infinity,
multiply, and interpolate.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

Matrix = tuple[tuple[float, ...], ...]

POINTS = 0, 1, -1, 2, -2, 0.5, -0.5  # powers of two, so that only the filters' matrix is rounded


class Transforms(NamedTuple):
    of_patches: Matrix
    of_filters: Matrix
    of_results: Matrix


@cache
def minimal_filter(m: int, r: int, stride: int) -> Transforms:
    patches, filters, results = _with_stride_two(m) if (r, stride) == (3, 2) else _toom_cook(m, r)
    return Transforms(*(tuple(map(tuple, matrix.tolist())) for matrix in (patches, filters, results)))


def _toom_cook(m: int, r: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    points = np.array(POINTS[: m + r - 2], float)

    def evaluating(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    others = [np.delete(points, number) for number in range(len(points))]
    patches = np.array([*(np.append(polyfromroots(own), 0) for own in others), polyfromroots(points)])
    divisors = [*(np.prod(point - own) for point, own in zip(points, others)), 1]
    return patches, evaluating(r) / np.array(divisors)[:, None], evaluating(m).T


def _with_stride_two(m: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The outer taps make a filter of two over the even pixels. The middle one just multiplies the odd ones."""
    of_patches, of_filters, of_results = _toom_cook(m, 2)
    pixels, taps = np.eye(2 * m + 1), np.eye(3)
    return (
        np.vstack([of_patches @ pixels[::2], pixels[1::2]]),
        np.vstack([of_filters @ taps[::2], *[taps[1]] * m]),
        np.hstack([of_results, np.eye(m)]),
    )
