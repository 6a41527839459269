"""For a driver that builds one program at a time in each process: further processes, while there is a backlog.

They run this file by itself, so that they start without importing the compiler.
"""

import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

MOST_PROCESSES = 6  # each holds a context's worth of the GPU's memory
IDLE_SECONDS = 3
KERNELS_PER_BUILD = 4


class Builders:
    def __init__(self, build_here: Callable[[str], bytes], device: Any, options: Sequence[str]) -> None:
        self.build_here = build_here
        self.arguments = device.platform.name, str(device.platform.get_devices().index(device)), *options
        self.permits = threading.Semaphore(MOST_PROCESSES)
        self.idle: SimpleQueue[Connection | None] = SimpleQueue()
        self.idle.put(None)  # this process
        self.expected = 0  # kernels written since the last build

    def expect_kernel(self) -> None:
        """A process takes a second to start, so it does that while the rest of a long model is being written."""
        self.expected += 1
        if self.expected > KERNELS_PER_BUILD and self.expected % KERNELS_PER_BUILD == 0:
            self._add_process()

    def __call__(self, source: str) -> bytes:
        self.expected = 0
        if self.idle.empty():
            self._add_process()
        if (builder := self.idle.get()) is None:
            try:
                return self.build_here(source)
            finally:
                self.idle.put(None)
        try:
            builder.send_bytes(source.encode())
            binary = builder.recv_bytes()
        except (EOFError, OSError):  # it has left, or failed: then building here says why
            return self(source)
        self.idle.put(builder)
        return binary

    def _add_process(self) -> None:
        if self.permits.acquire(blocking=False):
            threading.Thread(target=self._run_process, daemon=True).start()

    def _run_process(self) -> None:
        """It takes work only once it is ready. One that never is keeps its permit, so that no others are tried."""
        (ours, theirs), nowhere = Pipe(), subprocess.DEVNULL
        command = sys.executable, "-P", __file__, str(theirs.fileno()), *self.arguments
        with suppress(EOFError, OSError):
            with subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, pass_fds=[theirs.fileno()]):
                theirs.close()
                ours.recv_bytes()
                self.idle.put(ours)
            self.permits.release()


def _serve(descriptor: str, platform: str, number: str, *options: str) -> None:
    import pyopencl as cl

    device = next(p for p in cl.get_platforms() if p.name == platform).get_devices()[int(number)]
    context, requests = cl.Context([device]), Connection(int(descriptor))
    requests.send_bytes(b"ready")
    while requests.poll(IDLE_SECONDS):
        program = cl.Program(context, requests.recv_bytes().decode()).build(options, cache_dir=False)
        requests.send_bytes(program.binaries[0])


if __name__ == "__main__":
    _serve(*sys.argv[1:])
