"""Classify a camera frame with pre- and post-processing fused into the network, and measure what that saves.

The network is any ONNX image classifier that takes float32[1, 3, 224, 224], normalised as for ImageNet. The comparison
is the same steps in NumPy around onnxruntime.

python examples/classify.py MODEL.onnx [--image PHOTO]
"""

import argparse
import time
from statistics import median

import numpy as np
import onnxruntime

import fusewright as fw

SIDE = 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]) * 255, np.float32([0.229, 0.224, 0.225]) * 255


def fused(path, input_name, **options):
    """Bytes in, a class and its probability out, in one compiled model."""

    @fw.jit(**options)
    def classify(frame):
        pixels = fw.resize(fw.astype(frame, "float32")[None], (SIDE, SIDE))
        image = fw.permute_dims((pixels - MEAN) / DEVIATION, (0, 3, 1, 2))
        (logits,) = fw.call(path, {input_name: image}).values()
        return fw.argmax(logits, axis=1), fw.max(fw.softmax(logits), axis=1)

    return classify


def in_numpy(network):
    """The same steps around a function that runs the network."""

    def classify(frame):
        pixels = resized(resized(frame, 0), 1)
        logits = network(np.ascontiguousarray(((pixels - MEAN) / DEVIATION).transpose(2, 0, 1))[None])
        return logits.argmax(axis=1), 1 / np.exp(logits - logits.max()).sum(axis=1)

    return classify


def resized(image, axis):
    """Linear interpolation to SIDE pixels. It converts only the pixels that it needs."""
    last = image.shape[axis] - 1
    places = np.clip((np.arange(SIDE) + 0.5) * (last + 1) / SIDE - 0.5, 0, last)
    before = places.astype(int)
    low, high = (image.take(np.minimum(n, last), axis).astype(np.float32, copy=False) for n in (before, before + 1))
    return low + (high - low) * (places - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))


def contestants(path, device):
    session, model = onnxruntime.InferenceSession(path), fw.load(path, device=device)
    (name,), (result,) = model.inputs, model.outputs
    return {
        "NumPy and onnxruntime": in_numpy(lambda image: session.run(None, {name: image})[0]),
        "NumPy and Fusewright": in_numpy(lambda image: model.run({name: image})[result]),
        "all fused": fused(path, name, device=device),
    }


def race(functions, frame, rounds):
    """Median seconds. The contestants take turns, with pauses in which the last one's threads stop spinning."""
    samples = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(0.3)
            for _ in range(10):
                start = time.perf_counter()
                function(frame)
                samples[name].append(time.perf_counter() - start)
    return {name: median(own) for name, own in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--image", help="without one, a random frame of 1280 x 720")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.image:
        from PIL import Image, ImageOps

        frame = np.asarray(ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB"))
    else:
        frame = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8)

    functions = contestants(arguments.model, arguments.device)
    answers = {name: function(frame) for name, function in functions.items()}
    for name, seconds in race(functions, frame, arguments.rounds).items():
        (label,), (probability,) = answers[name]
        print(f"{name:24}{seconds * 1e3:8.2f} ms   class {label} with probability {probability:.4f}")


if __name__ == "__main__":
    main()
