"""Work on a frame of bytes with three channels, written as NumPy code, against OpenCV's own functions.

python -m benchmarks.frames [grey blur ...] [--frame 1080 1920] [--device cpu@haswell]
"""

import argparse
from functools import partial

import cv2
import numpy as np

import fusewright as fw
from benchmarks.timing import medians

LUMA = np.float32([0.299, 0.587, 0.114])
FROM_YUV = np.float32([[1.164, 1.164, 1.164], [0, -0.391, 2.018], [1.596, -0.813, 0]])  # BT.601, with a row for each
GAUSSIAN = np.float32([1, 4, 6, 4, 1]) / 16
TURN = np.float32([[0.95, 0.17, -40], [-0.17, 0.95, 190]])  # from each pixel of the result to its place in the frame
SMALL = 450, 800


def to_bytes(x):
    return fw.astype(np.rint(x), np.uint8)


def grey(frame):
    return to_bytes(frame.astype(np.float32) @ LUMA)


def blur(frame):
    filters = np.outer(GAUSSIAN, GAUSSIAN)[..., None].repeat(3, axis=2)
    return to_bytes(fw.depthwise_conv2d(frame[None].astype(np.float32), filters, padding="same")[0])


def from_nv12(planes):
    """The rows of luma come first, and then half as many in which each 2 x 2 pixels have one U and one V."""
    height = len(planes) * 2 // 3
    y = np.maximum(planes[:height, :, None].astype(np.float32) - 16, 0)
    uv = planes[height:].reshape(height // 2, -1, 2).repeat(2, axis=0).repeat(2, axis=1).astype(np.float32) - 128
    return to_bytes(y * FROM_YUV[0] + uv[..., :1] * FROM_YUV[1] + uv[..., 1:] * FROM_YUV[2])


def resize(frame):
    return fw.resize(frame, SMALL)


def warp(frame):
    height, width = frame.shape[:2]
    y, x = fw.arange(height, dtype=np.float32)[:, None], fw.arange(width, dtype=np.float32)
    places = [(a * x + b * y + c) * (2 / (side - 1)) - 1 for (a, b, c), side in zip(TURN.tolist(), (width, height))]
    return fw.grid_sample(frame, np.stack(places, axis=-1), align_corners=True)


def their_warp(frame):
    return cv2.warpAffine(frame, TURN, frame.shape[1::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


STEPS = {
    "nv12": (from_nv12, partial(cv2.cvtColor, code=cv2.COLOR_YUV2RGB_NV12)),
    "resize": (resize, partial(cv2.resize, dsize=SMALL[::-1])),
    "warp": (warp, their_warp),
    "blur": (blur, partial(cv2.GaussianBlur, ksize=(5, 5), sigmaX=0, borderType=cv2.BORDER_CONSTANT)),
    "grey": (grey, partial(cv2.cvtColor, code=cv2.COLOR_RGB2GRAY)),
}


def chained(steps):
    def run(frame):
        for step in steps:
            frame = step(frame)
        return frame

    return run


CASES = STEPS | {"chain": tuple(map(chained, zip(*STEPS.values())))}


def input_of(case, height, width):
    blobs = np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8)
    frame = cv2.resize(blobs, (width, height), interpolation=cv2.INTER_CUBIC)
    return np.vstack([frame[..., 0], frame[::2, :, 1]]) if case in ("nv12", "chain") else frame


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--frame", type=int, nargs=2, default=(1080, 1920))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contestant")
    options = parser.parse_args()

    cv2.setNumThreads(options.threads)
    for case in options.cases:
        frame, (sketch, usual) = input_of(case, *options.frame), CASES[case]
        compiled = fw.jit(sketch, device=options.device, threads=options.threads)
        # OpenCV computes in fixed point, so each step may be off by one.
        if (error := np.abs(compiled(frame) - usual(frame).astype(int)).max()) > 1 + (case == "chain"):
            raise SystemExit(f"{case}: the results differ by {error}")
        theirs, ours = medians({run: partial(run, frame) for run in (usual, compiled)}, options.seconds, 0).values()
        print(f"{case:8}OpenCV {theirs * 1e3:6.3f} ms   Fusewright {ours * 1e3:6.3f} ms   {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
