"""Single ONNX operators on the CPU beside onnxruntime, at small, large and awkward sizes, worst ratio first.

python -m benchmarks.operators [WORD ...]
"""

import os
import sys
import time
from collections.abc import Callable
from statistics import geometric_mean, median

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import fusewright as fw

random = np.random.default_rng(0)


def weights(*shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def case(op: str, *operands: tuple[int, ...] | np.ndarray | None, outputs: int = 1, **attributes: object) -> tuple:
    """A tuple among the operands is the shape of an input, and an array a constant."""
    return op, operands, outputs, attributes


def cases() -> list[tuple]:
    found, same, ints = [], {"pads": [1] * 4}, np.array
    for n, c, h, w in ((1, 16, 14, 14), (1, 64, 112, 112), (2, 37, 45, 51)):
        x = n, c, h, w
        found += [
            case("Conv", x, weights(c, c, 3, 3), **same),
            case("Conv", x, weights(2 * c, c, 1, 1)),
            case("Conv", x, weights(c, 1, 3, 3), group=c, **same),
            case("Conv", (n, c, h * w), weights(c, c, 5), dilations=[3]),
            case("ConvTranspose", x, weights(c, c // 2, 4, 4), strides=[2, 2], **same),
            case("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], **same),
            case("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]),
            case("GlobalAveragePool", x),
            case("BatchNormalization", x, *(abs(weights(c)) for _ in range(4))),
            case("InstanceNormalization", x, weights(c), weights(c)),
            case("Resize", x, None, np.float32([1, 1, 2, 2]), mode="nearest"),
            case("Resize", x, None, np.float32([1, 1, 2, 2]), mode="linear"),
            case("Pad", x, ints([0, 0, 1, 2] * 2), mode="reflect"),
            case("Transpose", x, perm=[0, 2, 3, 1]),
            case("Concat", x, x, x, axis=1),
            case("Slice", x, ints([0, 1]), ints([h, w]), ints([2, 3]), ints([2, 2])),
            case("Softmax", x, axis=1),
        ]
    for m, k in ((8, 64), (1024, 1024), (197, 333)):
        x = m, k
        found += [case(op, x) for op in ("Relu", "Sigmoid", "Tanh", "Gelu", "Sin", "Softplus", "Softmax", "LogSoftmax")]
        found += [
            case("MatMul", x, weights(k, k)),
            case("MatMul", x, (k, k)),
            case("MatMul", (1, k), weights(k, 4 * k)),
            case("MatMul", (1, k), (k, 4 * k)),
            case("Gemm", (1, k), (4 * k, k), transB=1),
            case("MatMul", x, (k, 1)),
            case("Add", x, (k,)),
            case("Pow", x, np.float32(3)),
            case("LayerNormalization", x, weights(k), weights(k)),
            case("ReduceSum", x, ints([0])),
            case("ReduceMax", x, ints([1])),
            case("ReduceMean", x),
            case("ArgMax", x, axis=1),
            case("CumSum", x, ints(1)),
            case("TopK", x, ints([5]), outputs=2),
            case("Gather", x, random.integers(0, m, 2 * m)),
            case("Gather", x, random.integers(0, k, k // 2), axis=1),
            case("Split", x, outputs=2, num_outputs=2, axis=1),
        ]
    return found


def build(op: str, operands: tuple, outputs: int, attributes: dict) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    inputs = {name: weights(*x) for name, x in zip(names, operands) if isinstance(x, tuple)}
    constants = [numpy_helper.from_array(np.asarray(x), n) for n, x in zip(names, operands) if n and n not in inputs]
    declared = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in inputs.items()]
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, **attributes)
    graph = helper.make_graph([node], op, declared, [onnx.ValueInfoProto(name=name) for name in results], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), inputs


def seconds(run: Callable[[], object]) -> float:
    samples, end = [], time.perf_counter() + 0.03
    while len(samples) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return median(samples)


def compare(entry: tuple) -> tuple[float, str]:
    model, inputs = build(*entry)
    ours = fw.load(model, device="cpu")
    own = seconds(lambda: ours.run(inputs))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    np.testing.assert_allclose(ours.run(inputs)["y0"], session.run(None, inputs)[0], rtol=1e-3, atol=1e-2)
    theirs = seconds(lambda: session.run(None, inputs))
    shapes = " ".join("x".join(map(str, getattr(x, "shape", x))) for x in entry[1][:2] if x is not None)
    return theirs / own, f"{own * 1e6:9.1f} us  {entry[0]} {shapes} {entry[3] or ''}"


if __name__ == "__main__":
    rows = sorted(compare(entry) for entry in cases() if entry[0] in sys.argv[1:] or not sys.argv[1:])
    for ratio, text in rows:
        print(f"{ratio:6.2f}x {text}")
    slow = sum(ratio < 0.8 for ratio, _ in rows)
    print(f"geometric mean {geometric_mean(ratio for ratio, _ in rows):.2f}x; {slow} of {len(rows)} under 0.8x")
