"""The `fusewright` command."""

import errno
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext

from fusewright.cli.parser import parse
from fusewright.cli.progress import reporting
from fusewright.cli.text import complain, say
from fusewright.errors import DeviceError, Error, InputError

BAD_REQUEST, DEVICE_FAILED, OWN_FAULT, INTERRUPTED, BROKEN_PIPE = 2, 3, 70, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status. Besides those above it is 0 for success, and 1 only where `check` finds a difference."""
    # Where a standard stream is closed, Python has None, and the next file to be opened would take its descriptor.
    has_stdout = sys.stdout is not None
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (it stays open)
    arguments = parse(argv)
    try:
        with reporting(arguments.verbose) if arguments.shows_progress else nullcontext():
            outcome = arguments.command(arguments)
        if not has_stdout:
            raise InputError("cannot write to standard output: it is closed")
        if text := "\n".join([*arguments.notes, outcome.text]):
            say(text)
        return int(outcome.status)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        return BROKEN_PIPE
    except Exception as error:
        status, message = _explained(error)
        where = traceback.format_exception(error) if arguments.verbose else []
        complain("\n".join([*arguments.notes, *where, message]))
        return status


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, Error):
        return DEVICE_FAILED if isinstance(error, DeviceError) else BAD_REQUEST, f"error: {error}"
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return DEVICE_FAILED, f"error: the host is out of memory; use smaller sizes. {error}".rstrip()
    return OWN_FAULT, f"error: {type(error).__name__}: {error}\nPlease report this, with the output of --verbose."
