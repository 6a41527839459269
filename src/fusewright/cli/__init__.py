"""The `fusewright` command."""

import os
import sys
from collections.abc import Sequence

from fusewright.cli.parser import parse
from fusewright.cli.progress import reporting
from fusewright.cli.text import printable
from fusewright.errors import DeviceError, Error, InputError

BAD_REQUEST, DEVICE_FAILED, INTERRUPTED, BROKEN_PIPE = 2, 3, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status. Besides those above it is 0 for success, and 1 where `check` finds a difference."""
    arguments = parse(argv)
    try:
        with reporting(arguments.verbose):
            outcome = arguments.command(arguments)
        _print("\n".join([*arguments.notes, outcome.text]))
        return int(outcome.status)
    except Error as error:
        print(printable("\n".join([*arguments.notes, f"error: {error}"])), file=sys.stderr)
        return DEVICE_FAILED if isinstance(error, DeviceError) else BAD_REQUEST
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `head`
        return BROKEN_PIPE


def _print(text: str) -> None:
    try:
        print(printable(text), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again when it flushes at exit
        if isinstance(error, BrokenPipeError):
            raise
        raise InputError(f"cannot write to standard output: {error.strerror}") from None
