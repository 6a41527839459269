"""The TFLite front end."""

from pathlib import Path

import numpy as np

from fusewright.dtypes import U8
from fusewright.errors import ModelError
from fusewright.frontends.tflite.source import TfliteSource


def read(model: Path | bytes) -> TfliteSource:
    try:
        return TfliteSource(np.frombuffer(model, U8) if isinstance(model, bytes) else np.fromfile(model, U8))
    except OSError as error:
        raise ModelError(f"cannot read {model!s}: {error.strerror}") from None
