"""onnxruntime's quantizers. Each rewrites a file, given a sample of its inputs."""

from pathlib import Path

import onnx
from onnxruntime import quantization

from benchmarks.decoders import Inputs


def static(path: Path, sample: Inputs) -> None:
    class Reader(quantization.CalibrationDataReader):
        samples = iter([sample])

        def get_next(self) -> Inputs | None:
            return next(self.samples, None)

    quantization.quantize_static(path, path, Reader(), per_channel=True)


def dynamic(path: Path, _: Inputs) -> None:
    quantization.quantize_dynamic(path, path)


def four_bits(path: Path, _: Inputs) -> None:
    """At onnxruntime's fastest level of accuracy, where it also rounds the activations to 8 bits."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
