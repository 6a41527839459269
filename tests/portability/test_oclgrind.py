"""Every kind of schedule in a simulator that reports stray accesses, races and divergent barriers.

Run as a program, this file is what the simulator runs.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from portability.workloads import CASES, check, kinds

from fusewright.codegen.opencl import PLAIN_DOT
from fusewright.devices import open_device
from fusewright.devices.base import Operand, Role, Spec
from fusewright.dtypes import U8

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs oclgrind")


def simulate(task, log):
    """Oclgrind exits with 0 whatever it finds, so the log is the verdict."""
    options = "--data-races", "--uniform-writes", "--local-mem-size", str(256 * 1024), "--log", log
    options += "--build-options", "-cl-opt-disable"  # every access stays, and it misreads some optimised vector code
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = "oclgrind", *options, sys.executable, "-m", "portability.test_oclgrind", task
    finished = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-4000:]
    return log.read_text()


def test_every_schedule_is_clean(opencl, tmp_path):
    assert simulate("schedules", tmp_path / "log")[:4000] == ""


def test_a_write_past_an_intermediate_tensor_is_noticed(opencl, tmp_path):
    assert "Invalid write" in simulate("overrun", tmp_path / "log")


def apart(job, missing=0):
    """Each piece of the workspace as an output: the simulator knows the ends of buffers, but not of sub-buffers."""
    pieces = sorted({x for launch in job.launches for x in launch.buffers if x.role is Role.WORKSPACE})
    moved = {x: Operand(Role.OUTPUT, number) for number, x in enumerate(pieces, len(job.outputs))}
    launches = tuple(replace(x, buffers=tuple(moved.get(b, b) for b in x.buffers)) for x in job.launches)
    return replace(job, launches=launches, outputs=(*job.outputs, *(Spec((x.size - missing,), U8) for x in pieces)))


def schedules(device):
    seen, device.prelude = set(), device.prelude + PLAIN_DOT
    for name, target in CASES:
        check(name, device, target, seen, apart)
    seen |= {"PersistentGemm", "PersistentFlashAttention"}  # Mbarriers cannot be emulated, so see tests/cuda.
    seen.add("DotGemv")  # It rounds its input, which the bounds leave out, so test_block_quantized.py has its cases.
    seen |= {"MatrixGemm", "TileGemm"}  # No OpenCL device has their instructions, so see test_matrix_instructions.py.
    unseen = {kind for kind in kinds() - seen if not kind.startswith("_")}
    assert not unseen, f"no case in workloads.py leads to {unseen}"


def overrun(device):
    with pytest.raises(AssertionError, match="wrong"):
        check("rows", device, replace(CASES[0][1], fuse=False), adapt=lambda job: apart(job, missing=4))


if __name__ == "__main__":
    {"schedules": schedules, "overrun": overrun}[sys.argv[1]](open_device("opencl"))
