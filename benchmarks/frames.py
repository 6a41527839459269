"""Work on a frame of bytes with three channels, written as NumPy code, against OpenCV's own functions.

python -m benchmarks.frames [grey blur ...] [--frame 1080 1920] [--device cpu@haswell]
"""

import argparse
from functools import partial, reduce

import cv2
import numpy as np

import fusewright as fw
from benchmarks.timing import medians

LUMA = np.float32([0.299, 0.587, 0.114])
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


def from_nv12(rows):
    """The rows of luma come first, and then half as many in which each 2 x 2 pixels have one U and one V."""
    height = len(rows) * 2 // 3
    y = np.maximum(rows[:height].astype(np.float32) - 16, 0) * 1.164
    uv = rows[height:].reshape(height // 2, -1, 2).repeat(2, axis=0).repeat(2, axis=1).astype(np.float32) - 128
    u, v = uv[..., 0], uv[..., 1]
    return to_bytes(np.stack([y + 1.596 * v, y - (0.391 * u + 0.813 * v), y + 2.018 * u], axis=-1))


def resize(frame):
    return fw.resize(frame, SMALL)


def warp(frame, turn):
    height, width = frame.shape[:2]
    y, x = fw.arange(height, dtype=np.float32)[:, None], fw.arange(width, dtype=np.float32)
    lines = turn * np.float32([[2 / (width - 1)], [2 / (height - 1)]])
    grid = np.stack([a * x + (b * y + c - 1) for a, b, c in lines], axis=-1)
    return fw.grid_sample(frame, grid, align_corners=True)


def planes(frame):
    return (frame.astype(np.float32) * (1 / 255)).transpose(2, 0, 1)[None]


USUAL = {
    grey: partial(cv2.cvtColor, code=cv2.COLOR_RGB2GRAY),
    blur: partial(cv2.GaussianBlur, ksize=(5, 5), sigmaX=0, borderType=cv2.BORDER_CONSTANT),
    from_nv12: partial(cv2.cvtColor, code=cv2.COLOR_YUV2RGB_NV12),
    resize: partial(cv2.resize, dsize=SMALL[::-1]),
    warp: lambda frame: cv2.warpAffine(frame, TURN, frame.shape[1::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP),
    planes: partial(cv2.dnn.blobFromImage, scalefactor=1 / 255),
}
CASES = {step.__name__: [step] for step in (grey, blur, from_nv12, resize, warp)} | {
    "to_network": [from_nv12, resize, planes],
    "all_five": [from_nv12, resize, warp, blur, grey],
}


def contestants(steps, frame, **options):
    def usual():
        return reduce(lambda image, step: USUAL[step](image), steps, frame)

    @fw.jit(**options)
    def compiled(frame, turn):
        return reduce(lambda image, step: warp(image, turn) if step is warp else step(image), steps, frame)

    return usual, partial(compiled, frame, TURN)


def input_of(step, height, width):
    blobs = np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8)
    frame = cv2.resize(blobs, (width, height), interpolation=cv2.INTER_CUBIC)
    return np.vstack([frame[..., 0], frame[::2, :, 1]]) if step is from_nv12 else frame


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
        steps = CASES[case]
        frame = input_of(steps[0], *options.frame)
        usual, compiled = contestants(steps, frame, device=options.device, threads=options.threads)
        # OpenCV computes in fixed point, so each step may be off by one.
        if (error := np.abs(compiled() - usual().astype(float)).max()) > len(steps) / (255 if planes in steps else 1):
            raise SystemExit(f"{case}: the results differ by {error}")
        theirs, ours = medians({run: run for run in (usual, compiled)}, options.seconds, 0).values()
        print(f"{case:12}OpenCV {theirs * 1e3:6.3f} ms   Fusewright {ours * 1e3:6.3f} ms   {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
