"""For a compiler that builds one program at a time in each process, as LLVM and NVIDIA's OpenCL driver do: further
processes, while there is a backlog.

They run this file and the compiler's by themselves, so that they start without importing the rest of the package.
"""

import os
import pickle
import runpy
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import IO, Any

IDLE_SECONDS = 3
PATIENCE = 0.04  # Seconds that a source waits before a process is started for it, which takes longer than that.


class Builders:
    def __init__(self, here: Callable[[Any], bytes] | None, script: str, arguments: Sequence[str], most: int) -> None:
        """The file `script` has a function `builder`, which makes the like of `here` of the arguments."""
        self.build_here, self.arguments = here, (script, *arguments)
        # Where Python is frozen or embedded, sys.executable is some other program.
        is_python = os.path.basename(sys.executable or "").lower().startswith("python") and not hasattr(sys, "frozen")
        self.most = most * is_python
        self.forget()

    def forget(self) -> None:
        """A forked child must leave its parent's processes alone."""
        self.permits, self._busy_here = threading.Semaphore(self.most), threading.Lock()
        self._ready: set[object] = set()
        self.idle: SimpleQueue[Callable[[Any], bytes]] = SimpleQueue()

    @property
    def ready(self) -> int:
        return len(self._ready)

    def __call__(self, source: str) -> bytes:
        """This process builds only while no other is there, since it would keep waiting for Python's lock."""
        assert self.build_here
        while not self._ready:
            if self._busy_here.acquire(timeout=PATIENCE):
                try:
                    return self.build_here(source)
                finally:
                    self._busy_here.release()
            self.add_process()
        if (binary := self.ask(source)) is not None:
            return binary
        with self._busy_here:  # If it has failed there, building here says why.
            return self.build_here(source)

    def ask(self, request: str | bytes) -> bytes | None:
        """Return the answer of another process. There is none if all have left, or if it fails."""
        while self._ready:
            try:
                builder = self.idle.get(timeout=PATIENCE)
            except Empty:
                self.add_process()
                continue
            if builder in self._ready:
                try:
                    answer = builder(request)
                except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                    return None
                self.idle.put(builder)
                return answer
        return None

    def add_process(self) -> None:
        if self.permits.acquire(blocking=False):
            threading.Thread(target=self._run_process, daemon=True).start()

    def _run_process(self) -> None:
        """It takes work only once it is ready. One that never is keeps its permit, so that no others are tried."""
        command, pipe = (sys.executable, "-P", __file__, *self.arguments), subprocess.PIPE
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # NumPy would start a busy thread on every core.
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            with subprocess.Popen(command, -1, None, pipe, pipe, subprocess.DEVNULL, env=environment) as process:
                assert process.stdin and process.stdout
                pickle.load(process.stdout)
                self._ready.add(builder := partial(_ask, process.stdin, process.stdout))
                self.idle.put(builder)
                process.wait()
                self._ready.remove(builder)
            self.permits.release()


def _send(stream: IO[bytes], message: str | bytes) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _ask(requests: IO[bytes], answers: IO[bytes], source: str | bytes) -> bytes:
    _send(requests, source)
    return bytes(pickle.load(answers))


def _serve(script: str, *arguments: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the compiler prints must not be taken for an answer.
    build = runpy.run_path(script)["builder"](*arguments)
    _send(answers, "ready")
    while True:
        (leave := threading.Timer(IDLE_SECONDS, os._exit, [0])).start()
        source = pickle.load(sys.stdin.buffer)
        leave.cancel()
        _send(answers, build(source))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
