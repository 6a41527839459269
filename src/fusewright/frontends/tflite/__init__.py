"""The TFLite front end. `parsing` reads a file, `lowering` makes a graph of it, and its operators are in `ops`."""

import numpy as np

from fusewright.dtypes import U8
from fusewright.frontends.onnx.custom import CustomOperators
from fusewright.frontends.snapshot import Snapshot
from fusewright.frontends.tflite.source import Choices, TfliteSource

__all__ = ["Choices", "TfliteSource", "read"]


def read(model: Snapshot | bytes, choices: Choices, custom: CustomOperators) -> TfliteSource:
    snapshot = Snapshot(np.frombuffer(model, U8)) if isinstance(model, bytes) else model
    return TfliteSource(snapshot, choices, custom)
