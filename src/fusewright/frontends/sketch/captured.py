"""What a traced function reads from outside its arguments, so that a trace is not used once any of that has changed.

The search starts at the function's closure, globals and other arguments. It goes on through containers, through the
functions that it finds, and through those attributes of objects that any of their code names.
"""

import dis
import functools
import inspect
import itertools
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from fusewright.devices import dlpack
from fusewright.dtypes import Array
from fusewright.errors import ModelError
from fusewright.frontends.sketch.tensor import Tensor

ALWAYS_HASHED_BYTES = 65536  # So few take about a microsecond.
DRAWS = (
    "the function draws random numbers, which every later call would repeat; draw them outside, and pass them as an "
    "argument"
)

_PLAIN = bool, int, float, complex, str, bytes, np.generic, np.dtype, type(None)
_MISSING = object()
_Key = tuple[int, str]  # A variable or attribute is known by the identity of what holds it, and its name.


class Captured:
    """The state that a function can reach, as it is now."""

    def __init__(self, function: Callable[..., Any], arguments: Iterable[Any]) -> None:
        self._home = str(getattr(function, "__module__", "")).partition(".")[0]
        self._names = {"__call__", "__getitem__", "__wrapped__"}
        self._consulted: set[str] = set()
        self._variables: dict[_Key, tuple[Callable[[], Any], Any]] = {}  # Each has its reader, and what it held.
        # This does the same for the elements of arrays.
        self._contents: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._containers: dict[Hashable, tuple[Any, list[Any]]] = {}
        self._generators: dict[int, tuple[Any, bytes]] = {}
        self._tensors: list[Tensor] = []
        roots, count = [function, *arguments], 0
        while count < len(self._names):  # A function found late may name more attributes of an object found early.
            count, pending, seen = len(self._names), list(roots), dict[int, Any]()
            while pending:
                if not isinstance(x := pending.pop(), _PLAIN) and id(x) not in seen:
                    seen[id(x)] = x
                    pending += self._visit(x)

    @property
    def may_make_generators(self) -> bool:
        return not self._names.isdisjoint({"default_rng", "RandomState", "Random"})

    def is_unchanged(self) -> bool:
        """Every call asks, so these are plain loops: generators would take twice as long."""
        for read, then in self._variables.values():
            if (now := read()) is not then and not _is_equal(now, then):
                return False
        for read, then in self._contents.values():
            if read() != then:
                return False
        return all(itertools.starmap(_holds, self._containers.values()))

    def settle(self, before: "Captured", sketch: object) -> None:
        """Compare with the state before the trace."""
        if any(x.term.owner is sketch for x in self._tensors):
            raise ModelError(
                "the function keeps a value in an attribute, a container or a variable outside it, which later calls "
                "would not update; return the value, and pass it to the next call"
            )
        if any(_random_state(source) != then for source, then in before._generators.values()):
            raise ModelError(DRAWS)
        # State that tracing has changed keeps its old value here, so that the next call traces again with the new one.
        self._contents |= {key: entry for key, entry in before._contents.items() if key in self._contents}
        for key, (read, then) in before._variables.items():
            if key[1] in self._consulted:
                self._variables[key] = read, then
            elif read() is not then:
                self._variables.pop(key, None)  # A counter of traces would make each one outdate the others.
        held = [(id(then), name in self._consulted) for (_, name), (_, then) in before._variables.items()]
        logs = {identity for identity, _ in held} - {identity for identity, is_consulted in held if is_consulted}
        for identity, entry in before._containers.items():
            if identity in logs and not _holds(*entry):
                self._containers.pop(identity, None)  # So would a log.
            elif identity in self._containers:
                self._containers[identity] = entry

    def _variable(self, key: _Key, read: Callable[[], Any]) -> Iterator[Any]:
        if not (isinstance(x := read(), ModuleType) and self._is_library(x.__name__)):
            self._variables[key] = read, x
        yield x

    def _visit(self, x: Any) -> Iterator[Any]:
        """Note the state that an object has itself, and give the objects that it leads to."""
        if isinstance(x, list | dict | set | deque):
            self._containers[id(x)] = x, _items(x)
            yield from _items(x)
        elif isinstance(x, tuple):
            yield from x
        elif isinstance(x, FunctionType):
            yield from self._visit_function(x)
        elif isinstance(x, MethodType):
            yield from (x.__self__, x.__func__)
        elif isinstance(x, functools.partial):
            yield from (x.func, x.args, x.keywords)
        elif isinstance(x, np.ndarray):
            if not x.dtype.hasobject:
                self._watch(x, functools.partial(_array_state, x))
        elif isinstance(x, Tensor):
            self._tensors.append(x)
            self._watch(x, lambda: x.term)
        elif hasattr(type(x), "__dlpack_device__"):
            if x.__dlpack_device__()[0] == dlpack.CPU:
                self._watch(x, functools.partial(_tensor_state, x))
        elif type(x).__module__.startswith("numpy.random") or (x is np and "random" in self._names):
            source = x.random.get_bit_generator() if isinstance(x, ModuleType) else getattr(x, "_bit_generator", x)
            self._generators[id(source)] = source, _random_state(source)
        elif x is random or type(x) is random.Random:
            self._generators[id(x)] = x, _random_state(x)
        elif not (isinstance(x, ModuleType | type) and self._is_library(getattr(x, "__module__", x.__name__))):
            yield from self._visit_attributes(x)

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        yield getattr(function, "__wrapped__", None)
        if self._is_library(function.__globals__.get("__name__", "")):
            return
        variables, attributes = _names_in(function.__code__)
        self._names |= attributes
        self._consulted |= (consulted := _consulted_in(function.__code__))
        scope, cells = function.__globals__, zip(function.__code__.co_freevars, function.__closure__ or ())
        readers = {(id(cell), name): functools.partial(_content, cell) for name, cell in cells}
        readers |= {
            (id(scope), name): functools.partial(scope.get, name, _MISSING) for name in variables & scope.keys()
        }
        for key, read in readers.items():
            if key[1] in consulted or not isinstance(read(), list):  # A log is no state.
                yield from self._variable(key, read)
        yield from (function.__defaults__, function.__kwdefaults__)

    def _visit_attributes(self, x: Any) -> Iterator[Any]:
        if type(x).__module__.startswith("fusewright"):  # It may be another compiled function.
            yield getattr(x, "__wrapped__", None)
            return
        own = getattr(x, "__dict__", {})
        # PyTorch's modules keep their parameters and children in tables, behind `__getattr__`.
        yield from (own.get("_parameters"), own.get("_buffers"), own.get("_modules"))
        for name in [*self._names, *(own if "getattr" in self._names else ())]:
            found = inspect.getattr_static(x, name, _MISSING)
            if isinstance(found, property):
                yield found.fget
            elif name in own or inspect.ismemberdescriptor(found) or not hasattr(found, "__get__"):
                if found is not _MISSING:
                    yield from self._variable((id(x), name), functools.partial(getattr, x, name, _MISSING))
            else:
                yield getattr(found, "__func__", found)

    def _watch(self, x: Any, read: Callable[[], Any]) -> None:
        self._contents[id(x)] = read, read()

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        installed = package in sys.stdlib_module_names or package == "fusewright" or "-packages" in path
        return installed and (package != self._home or package in ("fusewright", "numpy", "functools"))


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that code uses, and what it may read as attributes, with those of the functions inside it."""
    variables = {step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname}
    inner = [_names_in(part) for part in code.co_consts if isinstance(part, CodeType)]
    return frozenset(variables).union(*(a for a, _ in inner)), frozenset(code.co_names).union(*(b for _, b in inner))


@functools.lru_cache(maxsize=1024)
def _consulted_in(code: CodeType) -> frozenset[str]:
    """Return the names that code reads for more than `name.append(...)` or `name += 1`."""
    steps = list(dis.get_instructions(code))
    names = {
        step.argval
        for step, second, third in itertools.zip_longest(steps, steps[1:], steps[2:], fillvalue=steps[-1])
        if "LOAD" in step.opname and isinstance(step.argval, str)
        if second.argval != "append" and not ("LOAD" in second.opname and third.argrepr == "+=")
    }
    return frozenset(names).union(*(_consulted_in(part) for part in code.co_consts if isinstance(part, CodeType)))


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_equal(now: Any, then: Any) -> bool:
    return type(now) is type(then) and isinstance(now, _PLAIN) and repr(now) == repr(then)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _holds(container: Any, items: list[Any]) -> bool:
    return len(now := _items(container)) == len(items) and all(map(operator.is_, now, items))


def _fingerprint(array: Array) -> Hashable:
    return array.shape, array.dtype, array.strides, xxhash.xxh3_64_intdigest(array.ravel("K").view(np.uint8).data)


def _array_state(array: Array) -> Hashable:
    """Making an array read-only is how a user says that it is constant, which spares each call a pass over it."""
    owner = array
    while not owner.flags.writeable and isinstance(owner.base, np.ndarray):
        owner = owner.base
    is_constant = array.nbytes > ALWAYS_HASHED_BYTES and not owner.flags.writeable
    return array.shape if is_constant else _fingerprint(array)


def _tensor_state(tensor: Any) -> Hashable:
    return _fingerprint(dlpack.host_array(tensor.detach() if hasattr(tensor, "detach") else tensor))


def _random_state(source: Any) -> bytes:
    return pickle.dumps(source.getstate() if hasattr(source, "getstate") else getattr(source, "state", None))
