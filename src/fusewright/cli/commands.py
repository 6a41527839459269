"""The short commands."""

import logging
from argparse import Namespace

import numpy as np

import fusewright
from fusewright.api.model import Model
from fusewright.cli.arrays import write_arrays
from fusewright.cli.request import model_and_inputs, protect, read_model
from fusewright.cli.text import Outcome, counted, size, table, typed
from fusewright.devices import all_devices, open_device
from fusewright.devices.cache import KINDS, Cache
from fusewright.devices.opencl.profiles import PROFILES
from fusewright.dtypes import Array
from fusewright.errors import InputError

log = logging.getLogger(__name__)

SHOWN_ELEMENTS = 6


def run(arguments: Namespace) -> Outcome:
    """Run a model once, and print or save its outputs."""
    model, inputs = model_and_inputs(arguments)
    log.info("running")
    outputs = model.run(inputs)
    text = table([(name, typed(x.dtype, x.shape), _glimpse(x)) for name, x in outputs.items()], "<<<")
    if arguments.output:
        write_arrays(arguments.output, outputs)
        text += f"\nwrote {arguments.output}"
    return Outcome(text)


def _glimpse(array: Array) -> str:
    first = [f"{x:.5g}" if isinstance(x, float) else str(x) for x in array.flat[:SHOWN_ELEMENTS].tolist()]
    if array.size <= SHOWN_ELEMENTS or array.dtype.kind == "U":
        return " ".join(first) + " ..." * (array.size > SHOWN_ELEMENTS)
    wide = array.astype(np.float64)
    with np.errstate(all="ignore"):
        return f"{' '.join(first)} ...  (min {wide.min():.5g}, mean {wide.mean():.5g}, max {wide.max():.5g})"


def compile_model(arguments: Namespace) -> Outcome:
    """Compile a model for its input shapes, and save it as one .fw file."""
    model, inputs = model_and_inputs(arguments)
    kernels = counted(len(model.plan(inputs=inputs).kernels), "kernel")
    log.info("saving")
    model.save(arguments.output)
    return Outcome(f"wrote {arguments.output} ({size(arguments.output.stat().st_size)}): {kernels} for {model.device}")


def export(arguments: Namespace) -> Outcome:
    """Write a C library that runs a model without Python: a header, an object file and the weights."""
    from fusewright.export import SUFFIXES  # It brings LLVM's compiler and much else.

    opened, options = read_model(arguments)
    protect([arguments.output / (arguments.name + suffix) for suffix in SUFFIXES], opened.files)
    model = Model(opened.source, options, cache=opened.cache)
    log.info("exporting")
    paths = model.export(arguments.output, arguments.name, state=dict(arguments.state), host=arguments.host)
    return Outcome("\n".join(f"wrote {path} ({size(path.stat().st_size)})" for path in paths))


def devices(_: Namespace) -> Outcome:
    """List the devices of this machine, and what the missing kinds need."""
    (found, problems), default = all_devices(), open_device("auto").name
    rows = [(device.name, device.description + " (default)" * (device.name == default)) for device in found]
    notes = [*(f"not available: {problem}" for problem in problems), f"profiles: {', '.join(PROFILES)}"]
    return Outcome("\n".join([table(rows, "<<"), *notes]))


def cache(arguments: Namespace) -> Outcome:
    """Show or clear the cache of compiled kernels, plans, tuning and packed weights."""
    disk = Cache()
    try:
        if arguments.action == "clear":
            disk.clear()
        entries = disk.entries()
    except OSError as error:
        raise InputError(f"cannot {arguments.action} the cache in {disk.folder}: {error}") from None
    sizes = {kind: [entry.size for entry in entries if entry.kind == kind] for kind in KINDS}
    rows = [(kind, counted(len(own), "file"), size(sum(own))) for kind, own in sizes.items()]
    return Outcome(
        f"{disk.folder}\n{table(rows, '<>>')}\nkept below {size(disk.limit)}; FUSEWRIGHT_CACHE_BYTES changes that"
    )


def version(_: Namespace) -> Outcome:
    return Outcome(f"fusewright {fusewright.__version__}")
