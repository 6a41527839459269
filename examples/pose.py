"""Draw a person's pose on a picture, with MoveNet SinglePose as a .tflite file.

python examples/pose.py movenet_lightning_int8.tflite person.jpg [-o pose.png]
"""

import argparse
import itertools
import time

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import fusewright as fw

PAIRED = ["eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"]
JOINTS = ["nose", *(f"{side} {part}" for part in PAIRED for side in ("left", "right"))]
LIMBS = [["nose", "eye", "ear"], ["wrist", "elbow", "shoulder", "hip", "knee", "ankle"]]
CONFIDENT = 0.3


def find_pose(model, picture):
    """Each joint that the network is confident of, with its (x, y) in the picture's pixels."""
    ((name, info),) = model.inputs.items()
    square = ImageOps.pad(picture, info.shape[2:0:-1], centering=(0, 0))
    (points,) = model.run({name: np.asarray(square, info.dtype)[None]}).values()
    side = max(picture.size)
    return {joint: (x * side, y * side) for joint, (y, x, score) in zip(JOINTS, points[0, 0]) if score >= CONFIDENT}


def bones():
    yield from ((f"left {part}", f"right {part}", "white") for part in ("shoulder", "hip"))
    for side, colour in (("left", "cyan"), ("right", "orange")):
        for limb in LIMBS:
            joints = [part if part == "nose" else f"{side} {part}" for part in limb]
            yield from ((start, end, colour) for start, end in itertools.pairwise(joints))


def draw(picture, pose):
    pen, width = ImageDraw.Draw(picture), max(2, max(picture.size) // 200)
    for start, end, colour in bones():
        if start in pose and end in pose:
            pen.line([pose[start], pose[end]], colour, width)
    for point in pose.values():
        pen.circle(point, 1.5 * width, "red")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("picture")
    parser.add_argument("-o", "--output", default="pose.png")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    model = fw.load(arguments.model, device=arguments.device)
    picture = ImageOps.exif_transpose(Image.open(arguments.picture)).convert("RGB")
    start = time.perf_counter()
    pose = find_pose(model, picture)
    milliseconds = (time.perf_counter() - start) * 1e3
    draw(picture, pose)
    picture.save(arguments.output)
    print(f"{len(pose)} of {len(JOINTS)} joints in {milliseconds:.0f} ms on {model.device}; see {arguments.output}")


if __name__ == "__main__":
    main()
