"""The weights file: a line that names the export, the first state, the packed weights, and any source for OpenCL.
Each starts on a cache line.
"""

from collections.abc import Iterator

import numpy as np

from fusewright.devices.cache import key_of
from fusewright.devices.memory import as_bytes
from fusewright.dtypes import U8, U64, Array
from fusewright.export.contents import Contents
from fusewright.machines.hardware import CACHE_LINE


class WeightsFile:
    def __init__(self, contents: Contents) -> None:
        self.size, self._parts = 0, list[Array]()
        # With this line, the checksum also tells apart two exports that have the same weights, or none.
        identity = key_of([(variant.plan.sources, variant.plan.weights) for variant in contents.variants])
        self.add(np.frombuffer(f"Fusewright weights {identity}\n".encode(), U8))
        self.state = {name: self.add(array) - CACHE_LINE for name, array in contents.first_state.items()}
        self.state_bytes = self.size - CACHE_LINE
        held = {key: x for variant in contents.variants for key, x in zip(variant.plan.weights, variant.weights)}
        arrays = {key: contents.device.weight_of(weight.memory) for key, weight in held.items()}
        self.places = {key: (self.add(array), array.nbytes) for key, array in arrays.items()}

    def add(self, array: Array) -> int:
        """Return the offset at which the array will lie."""
        self._parts.append(data := as_bytes(array))
        start, self.size = self.size, self.size + data.size + -data.size % CACHE_LINE
        return start

    def __iter__(self) -> Iterator[memoryview]:
        return (np.pad(part, (0, -part.size % CACHE_LINE)).data for part in self._parts)

    def checksum(self) -> tuple[int, int]:
        """Return the two sums of `@read_weights` in library.ll."""
        plain = weighted = 0
        for part in self:
            if (running := np.cumsum(np.frombuffer(part, U64), dtype=U64)).size:
                weighted += plain * running.size + int(running.sum(dtype=U64))
                plain += int(running[-1])
        return plain % 2**64, weighted % 2**64
