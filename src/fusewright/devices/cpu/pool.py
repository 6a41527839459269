"""The native driver and its threads. They are Python threads that enter native code once and never hold the GIL."""

import ctypes
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from string import Template

from fusewright import system
from fusewright.codegen.native import Library, Processor
from fusewright.devices.drivers import load_driver
from fusewright.devices.memory import aligned_bytes

MAX_ARGUMENTS = 1024
MAX_NESTING = 64  # Loops may nest this deeply.
SPINS = 8000  # An idle thread sleeps after this many pauses. Their few hundred microseconds bridge two runs.
METH_FASTCALL = 0x80  # Python passes a function with this flag an array of objects.
PAUSES = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.hint(i32 1)"}


def driver_source(processor: Processor) -> str:
    """It needs the few functions of a host beside it."""
    template = Template(files(__package__).joinpath("driver.ll").read_text())
    return template.substitute(pause=PAUSES.get(processor.architecture, ""), spins=SPINS, arguments=MAX_ARGUMENTS)


def source_for_python(processor: Processor) -> str:
    template = Template(files(__package__).joinpath("python.ll").read_text())
    # NumPy's C API puts the data pointer right after the object's header.
    return driver_source(processor) + template.substitute(
        beyond_arrays=1 + MAX_NESTING, data_field=object.__basicsize__
    )


@cache
def _library() -> Library:
    source = source_for_python(Processor.host())
    imports = {name: getattr(ctypes.pythonapi, name) for name in re.findall(r"declare \w+ @(Py\w+)", source)}
    return load_driver(source, "run", "help", "pool_bytes", "open_pool", imports=imports)


@cache
def driver() -> Callable[..., int]:
    """`run` of python.ll as a built-in function. Through ctypes, a call would take longer than a small model does."""
    name, word = ctypes.create_string_buffer(b"run"), ctypes.c_size_t
    method = (word * 4)(ctypes.addressof(name), _library().address("run"), METH_FASTCALL, 0)  # This is a PyMethodDef.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, method)))  # The function does not keep them alive.
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, word, word)(("PyCFunction_NewEx", ctypes.pythonapi))
    run: Callable[..., int] = new(method, 0, 0)
    return run


class Pool:
    """A process has one pool for each count of threads. All runs that are under way share it."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.forget()
        system.after_fork(self.forget)

    @staticmethod
    @cache
    def of(threads: int) -> "Pool":
        return Pool(threads)

    def forget(self) -> None:
        """A forked child has none of its parent's threads."""
        self._starting, self.address = threading.RLock(), 0

    def start(self) -> int:
        with self._starting:
            if not self.address:
                self._start(_library())
        return self.address

    def _start(self, library: Library) -> None:
        on_pool = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        pool_bytes = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("pool_bytes"))
        state = aligned_bytes(pool_bytes(self.threads))
        state[:] = 0
        on_pool(library.address("open_pool"))(state.ctypes.data, self.threads)
        # The threads outlive the interpreter's shutdown, so their code and state must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((state, library)))
        self.address, helper = state.ctypes.data, on_pool(library.address("help"))
        with suppress(RuntimeError):  # Where the system grants no more threads, those there are take all the tasks.
            for seat in range(1, self.threads):
                threading.Thread(
                    target=helper, args=(self.address, seat), name=f"fusewright-{seat}", daemon=True
                ).start()
