"""The library's log, as the command line shows it."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fusewright.cli.text import complain, printable

PATIENCE = 1.0  # Progress is shown after this many seconds.
REFRESH = 0.1


@contextmanager
def reporting(verbose: bool) -> Iterator[None]:
    """Warnings go to standard error. So does progress: as lines if asked for, else only on a terminal."""
    logger = logging.getLogger("fusewright")
    handlers: list[logging.Handler] = [_Lines(logging.DEBUG if verbose else logging.WARNING)]
    if sys.stderr.isatty() and not verbose:
        handlers.append(_Bar())
    level = logger.level
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(level)
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


class _Bar(logging.Handler):
    """The latest message, with a bar that fills if the record has `progress`: a count done and a total."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._latest: logging.LogRecord | None = None
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            self._latest = record

    def close(self) -> None:
        self._finished.set()
        self._thread.join()
        super().close()

    def _show(self) -> None:
        if self._finished.wait(PATIENCE):
            return
        from rich import console, progress, table  # A quick command should not pay for this import.

        words = table.Column(no_wrap=True, max_width=50)
        columns = progress.TextColumn("{task.description}", markup=False, table_column=words), progress.BarColumn()
        screen = console.Console(stderr=True)
        with progress.Progress(*columns, console=screen, transient=True, auto_refresh=False) as bar:
            while not self._finished.is_set():
                record = self._latest
                done, total = getattr(record, "progress", (0, None))
                text = printable(record.getMessage()) if record else "working"
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(text, total=total, completed=done)
                self._finished.wait(REFRESH)
