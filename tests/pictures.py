"""Inputs for vision models."""

import numpy as np


def figure():
    """A drawing of a person, near enough to one for the network to be sure of it."""
    y, x = np.mgrid[:192, :192]
    image = np.full((192, 192, 3), (205, 215, 220), np.uint8)
    skin, shirt, trousers, dark = (215, 160, 130), (170, 40, 40), (40, 50, 110), (40, 30, 25)
    strokes = [
        ((88, 105), (78, 175), 8, trousers),
        ((104, 105), (116, 175), 8, trousers),
        ((96, 62), (96, 96), 17, shirt),
    ]
    strokes += [((80, 54), (60, 80), 6, shirt), ((60, 80), (52, 106), 4, skin), ((112, 54), (136, 70), 6, shirt)]
    strokes += [((136, 70), (150, 46), 4, skin), ((96, 22), (96, 24), 12, dark), ((96, 28), (96, 34), 10, skin)]
    strokes += [((91, 28), (92, 28), 1.5, dark), ((100, 28), (101, 28), 1.5, dark), ((93, 38), (99, 38), 1, shirt)]
    for (x0, y0), (x1, y1), radius, colour in strokes:
        along = np.clip(((x - x0) * (x1 - x0) + (y - y0) * (y1 - y0)) / ((x1 - x0) ** 2 + (y1 - y0) ** 2), 0, 1)
        image[np.hypot(x - x0 - along * (x1 - x0), y - y0 - along * (y1 - y0)) <= radius] = colour
    return image[None]
