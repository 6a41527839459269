"""The TFLite front end."""

from pathlib import Path

import numpy as np

from fusewright.dtypes import U8
from fusewright.errors import ModelError
from fusewright.frontends.tflite.source import TfliteSource


def read(path: Path) -> TfliteSource:
    try:
        return TfliteSource(np.fromfile(path, U8))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
