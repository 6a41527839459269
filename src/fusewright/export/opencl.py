"""Exporting for OpenCL. The driver's steps call the functions of opencl.ll, which enqueue the kernels."""

from collections.abc import Hashable

import numpy as np

from fusewright.devices.base import Launch, Role
from fusewright.devices.opencl.traits import Traits
from fusewright.dtypes import F16, U8, as_dtype
from fusewright.export.contents import Contents
from fusewright.export.module import Module, Number, greatest, least, listed
from fusewright.export.tables import Base, Place, Table, call, words_of
from fusewright.export.weights import WeightsFile
from fusewright.kernel.ops import PIXEL
from fusewright.runtime.plan import Plan, Step
from fusewright.runtime.workspace import CACHED_BYTES

CL_HALF_FLOAT, CL_FLOAT = 0x10DD, 0x10DE
CL_DEVICE_TYPE_CPU, CL_DEVICE_TYPE_GPU = 2, 4
DEVICE = Place(Base.DEVICE)


class OpenCLProgram:
    """What the plans of one model share on the device: kernels, slots, and the steps that upload the weights."""

    def __init__(self, contents: Contents, weights: WeightsFile, traits: Traits) -> None:
        self.traits = traits
        self.sources = {name: text for variant in contents.variants for name, text in variant.plan.sources.items()}
        # The source can be megabytes long and is needed only while opening, so it goes with the weights.
        text = "\n".join([contents.device.prelude, *self.sources.values(), "\0"])
        self._source_offset = weights.add(np.frombuffer(text.encode(), U8))
        self.kernels = {name: number for number, name in enumerate(self.sources)}
        self.setup: dict[int, Launch] = {}  # The key is the slot that a launch fills.
        self._slots: dict[Hashable, int] = {}

    def slot(self, *purpose: Hashable) -> int:
        return self._slots.setdefault(purpose, len(self._slots))

    def add_to(self, module: Module) -> None:
        setup = words_of(list(self.setup.values()), Base.FIRST_ARRAY)
        module.include(
            "opencl.ll",
            slot_count=len(self._slots),
            kernel_count=len(self.kernels),
            kernel_names=", ".join(f"ptr {module.string(name)}" for name in self.kernels),
            source_offset=self._source_offset,
            setup_words=len(setup),
            setup=listed(setup),
            options=module.string(" ".join(self.traits.build_options)),
            needs_later_language=int(self.traits.needs_later_language),
            device_type=CL_DEVICE_TYPE_CPU if self.traits.core_vector_bytes else CL_DEVICE_TYPE_GPU,
        )


class OpenCLTable(Table):
    def __init__(self, program: OpenCLProgram, name: str, contents: Contents, weights: WeightsFile, plan: Plan) -> None:
        super().__init__(name, contents, weights, plan)
        self._program = program
        self._bytes = {Role.WORKSPACE: self.auxiliary_bytes(), Role.INPUT: list(map(self.bytes_of, plan.inputs))}
        self._bytes[Role.OUTPUT] = list(map(self.bytes_of, self.result_types))
        self._images: dict[int, Launch] = {}  # These lie over buffers that a run may replace. The keys are slots.
        # Tensors that take turns in a buffer all start it, however large they are: an image lies over a whole buffer.
        self._sharers = [slot.tensors for slot in self.slots(CACHED_BYTES)]
        self._homes = {tensor: number for number, tensors in enumerate(self._sharers) for tensor in tensors}

    def steps(self) -> list[Launch]:
        slot, plan = self._program.slot, self.plan
        inputs = [(slot(Role.INPUT, n), self._bytes[Role.INPUT][n], x) for n, x in enumerate(self.inputs)]
        results = [(slot(Role.OUTPUT, n), self._bytes[Role.OUTPUT][n], x) for n, x in enumerate(self.results)]
        if any((Role.FAULTS, 0) in step.buffers for step in plan.steps):  # The driver has cleared the host's word.
            inputs.append(faults := (slot(Role.FAULTS, 0), 4, Place(Base.FAULTS)))
            results.append(faults)
        rooms = {number: size for number, size, _ in results}
        for number, tensors in enumerate(self._sharers):
            rooms[slot(Role.WORKSPACE, number)] = greatest(*(self._bytes[Role.WORKSPACE][x] for x in tensors))
        if spilled := [self.value(x.workgroups) * self.value(x.shared_bytes) for x in plan.steps if self._spills(x)]:
            rooms[slot("spilled")] = greatest(*spilled)
        launches = list(map(self._launch, plan.steps))
        return [
            *(call("upload", DEVICE, *transfer) for transfer in inputs),
            *(call("provide", DEVICE, *room) for room in rooms.items()),
            *self._images.values(),
            *launches,
            *(call("download", DEVICE, *transfer) for transfer in results),
        ]

    def _spills(self, step: Step) -> bool:
        return self._program.traits.spills(step.shared_bytes)

    def _launch(self, step: Step) -> Launch:
        images = {position: (dtype, width) for position, dtype, width in step.images}
        slots = [self._memory(*buffer, images.get(position)) for position, buffer in enumerate(step.buffers)]
        spill = [self._program.slot("spilled"), self.value(step.shared_bytes)] if self._spills(step) else []
        workgroups, count = self.value(step.workgroups), len(slots) + len(step.sizes) + len(spill)
        head = self._program.kernels[step.kernel], workgroups * step.threads, step.threads, len(slots), len(step.sizes)
        others = self.sizes_and_loops(step, *spill)
        return call("launch", DEVICE, *head, count, *slots, tasks=least(workgroups, 1), **others)

    def _memory(self, role: Role, number: int, image: tuple[str, int] | None) -> int:
        """Return the slot of a kernel's argument."""
        program, size = self._program, 0
        if role is Role.WEIGHT:
            offset, size = self.weights.places[key := self.plan.weights[number]]
            if image and image[1]:  # Only weights come in rows.
                picture = program.slot(key, image)
                program.setup[picture] = _image(picture, *image, size, 0, Place(Base.WEIGHTS, offset))
                return picture
            buffer = program.slot(key)
            program.setup[buffer] = call("upload", DEVICE, buffer, size, Place(Base.WEIGHTS, offset))
        else:
            buffer = program.slot(role, self._homes[number] if role is Role.WORKSPACE else number)
        if not image:
            return buffer
        line = program.slot(buffer, number, image)
        self._images[line] = _image(line, *image, size or self._bytes[role][number], buffer, 0)
        return line


def _image(slot: int, dtype: str, width: int, size: Number, buffer: int, host: Place | int) -> Launch:
    pixels = greatest(1, size // (PIXEL * as_dtype(dtype).itemsize))
    channel = CL_HALF_FLOAT if as_dtype(dtype) == F16 else CL_FLOAT
    return call("image", DEVICE, slot, channel, *((width, pixels // width) if width else (pixels, 0)), buffer, host)
