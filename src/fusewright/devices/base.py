"""The interface between the runtime and a device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from fusewright.dtypes import Array, DType
from fusewright.errors import DeviceError, InputError
from fusewright.index import Strides
from fusewright.machines.hardware import Hardware

if TYPE_CHECKING:
    from fusewright.index.tensor_map import TensorMaps
    from fusewright.kernel.ir import Kernel

# Keeping this much beyond the latest run's need spares runs of mixed sizes most waits for fresh memory.
KEPT_BYTES = 32 << 20
SMALL_RUNS = 8


class Role(StrEnum):
    INPUT = auto()
    OUTPUT = auto()
    WEIGHT = auto()
    WORKSPACE = auto()
    FAULTS = auto()


class Operand(NamedTuple):
    role: Role
    where: Any = None  # This is the number of an input or output, an uploaded weight, or an offset in the workspace.
    size: int = 0  # A piece of the workspace has this many bytes.


class Repetition(NamedTuple):
    """A loop around some neighbouring launches."""

    number: int  # This tells the loop from the next one.
    trips: int
    place: int | None  # The iteration has this position among the launch's sizes.
    flags: int | None  # On a device that `stops_loops`, this buffer says after each iteration whether to go on.


@dataclass(slots=True)  # It is not frozen only because that makes it several times slower to build.
class Launch:
    function: Any  # This comes from `Device.load`.
    workgroups: int
    threads: int
    shared_bytes: int
    buffers: tuple[Operand, ...]
    sizes: tuple[int, ...]
    # Each buffer that is read as an image has its position, element type and width here.
    images: Sequence[tuple[int, str, int]] = ()
    loops: tuple[Repetition, ...] = ()  # The outermost loop comes first.
    tensor_maps: TensorMaps = ()  # These are further arguments, after the sizes.

    def loop_at(self, depth: int) -> tuple[int, int] | None:
        """Return the number and the trips of the loop within so many others."""
        return self.loops[depth][:2] if depth < len(self.loops) else None


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def fault_error(number: int, messages: Mapping[int, str]) -> InputError:
    """On a GPU, the report may come from an earlier run than the messages do."""
    return InputError(messages.get(number, "an earlier run had an index out of range, or overflowed float16"))


@dataclass(frozen=True)
class Job:
    """All of one run, for fixed sizes."""

    launches: tuple[Launch, ...]
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    workspace_bytes: int
    faults: dict[int, str]  # This has a message for each number that a kernel may report. Without any, none counts.
    brief: bool = False  # No kernel has enough work to pay for handing some to another core.

    @property
    def total_bytes(self) -> int:
        return self.workspace_bytes + sum([spec.nbytes for spec in self.outputs])

    def resembles(self, other: Job) -> bool:
        """Tell whether the two have the same kernels on the same buffers, so that only sizes and counts differ."""
        mine, theirs = self.launches, other.launches
        return len(mine) == len(theirs) and all(a.buffers is b.buffers for a, b in zip(mine, theirs))


def launch_order(launches: Sequence[Launch]) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Yield the launches' numbers in a run's order, each with the positions and values of its iteration arguments."""

    def walk(numbers: Iterable[int], iterations: tuple[int, ...]) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        for loop, members in groupby(numbers, lambda number: launches[number].loop_at(len(iterations))):
            body = list(members)
            for iteration in range(loop[1]) if loop else ():
                yield from walk(body, (*iterations, iteration))
            for number in () if loop else body:
                first, loops = len(launches[number].buffers), launches[number].loops
                yield number, [(first + x.place, i) for x, i in zip(loops, iterations) if x.place is not None]

    return walk(range(len(launches)), ())


class DeviceArray(NamedTuple):
    """A caller's array on a GPU."""

    shape: tuple[int, ...]
    dtype: DType
    strides: Strides | None
    memory: Any  # A kernel is given this.
    # This names an allocation, and the first byte and the end of what the array covers there.
    span: tuple[int, int, int]
    home: Device
    original: Any
    keep: Any = None  # This keeps the memory alive.


Argument: TypeAlias = Array | DeviceArray
Program: TypeAlias = Callable[[Sequence[Any], Sequence[Any] | None, Any, Any], Sequence[Any]]
"""(inputs, the caller's outputs with None for those to allocate, workspace, stream) -> outputs."""


def on_host(array: Argument, stream: Any) -> Array:
    return array.home.download(array, stream) if isinstance(array, DeviceArray) else array


def strides_of(shape: Sequence[int], steps: Sequence[int], offset: int) -> tuple[Strides | None, int, int]:
    """Return an array's strides, None if it is packed, and the first and the end element of the memory it covers."""
    if 0 in shape:
        return None, offset, offset
    reach = [step * (extent - 1) for step, extent in zip(steps, shape)]
    packed = all(n == 1 or step == math.prod(shape[i + 1 :]) for i, (step, n) in enumerate(zip(steps, shape)))
    first, last = offset + sum(r for r in reach if r < 0), offset + sum(r for r in reach if r > 0)
    return None if packed and not offset else Strides(offset, tuple(steps)), first, last + 1


class Device(ABC):
    name: str  # `open_device` takes this name.
    description: str
    fingerprint: str  # This covers all that compiled code depends on, besides its source.
    hardware: Hardware
    is_gpu: bool
    alignment: int  # A caller's workspace must start at a multiple of this many bytes.
    prelude = ""  # This goes before the kernels of a module.
    kernels_per_module = 1
    stops_loops = False  # This says whether a kernel can end a loop without Python.

    @abstractmethod
    def print(self, kernel: Kernel) -> str: ...

    @abstractmethod
    def compile(self, sources: Sequence[str]) -> bytes:
        """Compile one module of machine code."""

    @abstractmethod
    def load(self, code: bytes, names: Sequence[str]) -> list[Any]:
        """Return a module's kernels, which stay loaded while they are referred to."""

    @abstractmethod
    def upload(self, array: Array) -> Any:
        """Hold a weight."""

    def weight_of(self, memory: Any) -> Array:
        """Return what `upload` was given."""
        return np.asarray(memory)

    @abstractmethod
    def executor(self) -> Executor: ...

    def most_threads(self, function: Any) -> int:
        """Return the largest workgroup of a loaded kernel, which its registers can keep below the device's."""
        return self.hardware.max_threads

    def fast_path_key(self, arrays: Sequence[Any], stream: Any, located: bool) -> tuple[object, Sequence[Any]] | None:
        """This shortcut serves calls like an earlier one. It returns all that there is to check about these arrays, as
        a key, and the arrays as a program takes them. It returns None if that would be slow. With `located`, the key
        also says where they are, and so whether they overlap."""
        if stream is not None:
            return None
        key: list[object] = []
        for array in arrays:
            if type(array) is not np.ndarray:
                return None
            key += array.shape, array.strides, array.dtype
        if located:  # Asking for addresses is slow, but different arrays that own their memory cannot overlap.
            plain = all((flags := array.flags).owndata and flags.carray for array in arrays)
            return (tuple(key), arrays) if plain and len({*map(id, arrays)}) == len(arrays) else None
        return tuple(key), arrays

    def arrays_at(self, addresses: Iterable[int]) -> list[Any]:
        """Wrap arrays in the device's memory as a program takes them, for a caller who has checked and holds them."""
        raise NotImplementedError

    def adopt(self, array: Any, stream: Any) -> DeviceArray:
        """Describe an array that is not in host memory."""
        raise InputError(f"it is on a GPU, but the model runs on {self.name}; copy it to the host")

    def send(self, array: Array, stream: Any) -> Any:
        """Return a copy on the GPU, of the kind that a run's results are."""
        raise NotImplementedError

    def download(self, array: DeviceArray, stream: Any) -> Array:
        raise NotImplementedError

    def home_of(self, stream: Any) -> Device:
        """This device, as seen by the context that a stream belongs to."""
        return self


class Executor(ABC):
    """The memory that the programs of one model share."""

    moves_tensors = False  # `prepare_like` then takes any job with the same steps, wherever its tensors lie.
    in_pieces = False  # A run of the model is then several programs, and only its end tells how much memory it needed.
    held = 0  # The most bytes that a run has needed since memory was last given back.
    _small_runs = 0

    def need(self, size: int) -> None:
        """Give back what only much larger runs needed. Getting it again takes little beside their own time."""
        if self.held > 4 * size + KEPT_BYTES:
            self.held = 0
            self.give_back()
        self.held = max(self.held, size)

    def begin(self, total_bytes: int) -> None:
        """A program on a GPU says so before it runs, holding none of this executor's locks. A small one may be only a
        part of a call, as a copy or a sampler is, so it takes a few in a row to give memory back."""
        self._small_runs = self._small_runs + 1 if self.held > 4 * total_bytes + KEPT_BYTES else 0
        if total_bytes > self.held or (self._small_runs >= SMALL_RUNS and not self.in_pieces):
            self.need(total_bytes)

    def give_back(self) -> None:  # noqa: B027 (a device that runs nothing has nothing)
        """Let go of the workspace and of the room for inputs and results. Runs under way keep theirs."""

    @abstractmethod
    def prepare(self, job: Job) -> Program: ...

    def prepare_like(self, job: Job, earlier: Program) -> Program:
        """This is `prepare`, but quicker where a device can start from the program of a job that this `resembles`."""
        return self.prepare(job)

    @abstractmethod
    def time(self, job: Job, inputs: Sequence[Array]) -> list[float]:
        """Return the seconds that each launch takes. In a loop, that is for one iteration."""

    def compare(self, jobs: Sequence[Job], inputs: Sequence[Array]) -> list[float]:
        """Time some jobs that share most of their launches. Only the differences mean anything."""
        shared = set.intersection(*(set(map(id, job.launches)) for job in jobs))  # Their times would only add noise.
        timed = (zip(job.launches, self.time(job, inputs)) for job in jobs)
        return [sum(seconds for launch, seconds in own if id(launch) not in shared) for own in timed]

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all runs, and raise what their kernels recorded."""

    def raise_fault(self) -> None:  # noqa: B027 (a device that cannot tell without waiting does nothing)
        """Raise what the kernels of finished runs have recorded."""

    def download_later(self, array: DeviceArray) -> Callable[[], Array]:
        """Give a function that returns what the runs so far leave in a packed array on a GPU, or raises their faults.
        Nothing waits until it is called, and then not for the runs that were started since."""
        raise NotImplementedError


class Refusing(Executor):
    """A device that is only described has this executor."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *_: object) -> NoReturn:
        raise DeviceError(self.reason)

    def prepare(self, job: Job) -> Program:
        return self.refuse

    def time(self, job: Job, inputs: Sequence[Array]) -> list[float]:
        self.refuse()

    def synchronize(self) -> None:
        """Nothing ever runs."""
