"""ONNX's operators, by family. One that is not here is expanded into the function body that ONNX gives it, if any."""

from fusewright.frontends.onnx.ops import arithmetic, linear, normalization, pooling, reductions, shapes

__all__ = ["arithmetic", "linear", "normalization", "pooling", "reductions", "shapes"]
