"""Everything Fusewright raises on purpose. Any other exception is a bug in it."""


class Error(Exception):
    """Base of all Fusewright errors."""


class ModelError(Error):
    """The file or graph is invalid."""


class InputError(Error):
    """The arguments of a call do not fit."""


class UnsupportedError(Error):
    """The model is valid, but something in it is not implemented here."""


class DeviceError(Error):
    """The device is missing, full or failed."""
