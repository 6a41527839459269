"""onnxruntime's kinds of exception. Each is also the kind that Fusewright would have raised."""

import re

from fusewright.errors import DeviceError, Error, InputError, ModelError, UnsupportedError


class Fail(Error):
    pass


class RuntimeException(Error):
    pass


class InvalidArgument(InputError):
    pass


class NoSuchFile(ModelError):
    pass


class InvalidProtobuf(ModelError):
    pass


class InvalidGraph(ModelError):
    pass


class NotImplemented(UnsupportedError):
    pass


class EPFail(DeviceError):
    pass


def translated(error: Error, running: bool = False) -> Error:
    """Return the exception of onnxruntime's for one of ours, while a model loads or while it runs."""
    if type(error).__module__ == __name__:
        return error
    if isinstance(error, ModelError):
        unreadable = re.search(r"the file is (truncated|empty|damaged)|not the model", str(error))
        return (Fail if running else InvalidProtobuf if unreadable else InvalidGraph)(*error.args)
    kinds = {InputError: InvalidArgument, UnsupportedError: NotImplemented, DeviceError: EPFail}
    return next((theirs for ours, theirs in kinds.items() if isinstance(error, ours)), Fail)(*error.args)
