"""Kernels on the device with made-up inputs, for the tuner to time and to check."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fusewright.compiler.kernels import KernelSource, values_of
from fusewright.compiler.pipeline import assemble
from fusewright.devices.base import Executor, Job, Spec, strides_of
from fusewright.dtypes import Array, is_float
from fusewright.fusion.chains import Chain
from fusewright.graph import Value
from fusewright.graph.primitives import Copy, Input
from fusewright.index import variables
from fusewright.runtime.loader import Loader
from fusewright.runtime.signature import Sizes, value_of
from fusewright.schedules.common.arguments import Context


class Trial:
    """The kernels may be rivals for the same work, and are known by their positions. All share one set of tensors."""

    def __init__(
        self,
        kernels: Sequence[tuple[Chain, KernelSource]],
        outputs: Mapping[str, Value],
        context: Context,
        loader: Loader,
    ) -> None:
        chains = dict.fromkeys(chain for chain, _ in kernels)
        written = {value for chain in chains for value in chain.stored}
        read = (x for _, kernel in kernels for x in kernel.arguments if isinstance(x, Value) and x not in written)
        given = list(dict.fromkeys(read))
        loaded = loader.load(*assemble(kernels, given, outputs, context, loader.device))
        assert loaded
        values = (value for chain in chains for value in values_of(chain))
        symbols = variables(*(x for value in values for x in (*value.shape, *value.op.indices)))
        sizes = {var.name: var.example or 0 for var in symbols}
        job, oversized = loaded.job(sizes), loaded.oversized(loader.device)
        covering = partial(_covering, sizes)
        specs = tuple(map(covering, given, job.inputs)), tuple(map(covering, outputs.values(), job.outputs))
        self._job = replace(job, inputs=specs[0], outputs=specs[1], faults={})  # Made-up indices may be out of range.
        active = (n for n, (_, kernel) in enumerate(kernels) if kernel.arguments and value_of(kernel.workgroups, sizes))
        self.launches = {n: launch for n, launch in zip(active, job.launches) if kernels[n][1].name not in oversized}

    def job(self, positions: Iterable[int]) -> Job:
        return replace(self._job, launches=tuple(self.launches[n] for n in positions if n in self.launches))

    def inputs(self) -> list[Array]:
        random = np.random.default_rng(0)
        return [random.uniform(0.1, 1 if is_float(s.dtype) else 9, s.shape).astype(s.dtype) for s in self._job.inputs]

    def check_against(self, reference: int, executor: Executor) -> Callable[[int], bool]:
        """Make a test of whether a rival gives the values of the kernel at `reference`."""
        inputs, trusted = self.inputs(), executor.prepare(self.job([reference]))
        expected, others = trusted(inputs, None, None, None), [np.ones_like(x) for x in inputs]

        def agrees(position: int) -> bool:
            trusted(others, None, None, None)  # Otherwise a schedule that skips stores would find them done.
            return all(map(_close, executor.prepare(self.job([position]))(inputs, None, None, None), expected))

        return agrees


def _covering(sizes: Sizes, value: Value, spec: Spec) -> Spec:
    """Return an array that has room for a value, with the gaps that the caller's strides leave in it."""
    strides = value.op.strides if isinstance(value.op, Input | Copy) else None
    if not strides:
        return spec
    offset, *steps = (value_of(x, sizes) for x in (strides.offset, *strides.steps))
    return Spec((strides_of(spec.shape, steps, offset)[2],), spec.dtype)


def _close(found: Array, expected: Array) -> bool:
    if not is_float(found.dtype):
        return bool(np.abs(found.astype(np.float64) - expected).max(initial=0) <= 1)  # A rounding may go either way.
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (found, expected))
    return bool(np.linalg.norm(a - b) <= (1e-2 if found.dtype.itemsize == 2 else 2e-3) * np.linalg.norm(b))
