"""onnxruntime's Python interface on Fusewright's compiler, as far as libraries use it. `install` puts it in that
package's place, so that they run unmodified. Nothing here needs onnxruntime, or hands work to it."""

from fusewright.onnxruntime.binding import IOBinding
from fusewright.onnxruntime.errors import (
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from fusewright.onnxruntime.installing import install
from fusewright.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from fusewright.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from fusewright.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg
from fusewright.onnxruntime.values import OrtValue

__all__ = [
    "EPFail", "ExecutionMode", "ExecutionOrder", "Fail", "GraphOptimizationLevel", "IOBinding", "InferenceSession",
    "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelMetadata", "NoSuchFile", "NodeArg", "NotImplemented",
    "OrtValue", "RunOptions", "RuntimeException", "SessionOptions", "disable_telemetry_events",
    "enable_telemetry_events", "get_all_providers", "get_available_providers", "get_device", "install", "preload_dlls",
    "set_default_logger_severity", "set_default_logger_verbosity",
]  # fmt: skip

__version__ = "1.23.0"  # Libraries compare this version of the interface with the oldest that they accept.


def _without_effect(*_: object, **__: object) -> None:
    """Fusewright sends no telemetry, loads its own libraries, and logs through Python's `logging`."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _without_effect
set_default_logger_severity = set_default_logger_verbosity = _without_effect
