"""Fusewright: a fusing compiler and runtime for neural-network inference."""

from fusewright.api.load import load
from fusewright.api.model import Model
from fusewright.errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from fusewright.runtime.source import TensorInfo

__all__ = ["DeviceError", "Error", "InputError", "Model", "ModelError", "TensorInfo", "UnsupportedError", "load"]
