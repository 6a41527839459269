"""A step of Silero's voice detector beside onnxruntime's: python -m benchmarks.silero silero_vad.onnx"""

import sys

import numpy as np
import onnxruntime as ort

import fusewright as fw
from benchmarks.timing import medians


def main() -> None:
    inputs = {"input": np.random.default_rng(0).normal(scale=0.1, size=(1, 576)).astype("f4"), "sr": np.array(16000)}
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1  # Silero's own package asks for this, which is onnxruntime's best.
    session, stream = ort.InferenceSession(sys.argv[1], settings), fw.load(sys.argv[1], device="cpu").stateful()
    state = {"state": np.zeros((2, 1, 128), np.float32)}

    def peer() -> np.ndarray:
        output, state["state"] = session.run(None, inputs | state)
        return output

    for _ in range(20):
        np.testing.assert_allclose(stream.run(inputs)["output"], peer(), atol=1e-5)
    times = medians({"fusewright": lambda: stream.run(inputs), "onnxruntime": peer}, seconds=2, pause=0.01)
    print(", ".join(f"{name} {1e6 * seconds:.1f} us" for name, seconds in times.items()))


if __name__ == "__main__":
    main()
