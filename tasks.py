"""Try, test or lint Fusewright. Each task first installs what it needs into .venv, so Python is all it takes."""

import argparse
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def run(program, *arguments, **options):
    return subprocess.run([PROGRAMS / program, *arguments], cwd=ROOT, **options).returncode


def pip_install(*requirements):
    if not shutil.which("pip", path=PROGRAMS):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    print(f"Installing {requirements[-1]} into {ENVIRONMENT}", file=sys.stderr)
    if status := run("python", "-m", "pip", "install", "-qq", "--disable-pip-version-check", *requirements):
        sys.exit(status)


def demo(arguments):
    """Rank a few sentences against a query with MiniLM, on the CPU."""
    pip_install("--editable", ".[examples]")
    return run("python", "examples/search.py", *arguments)


def test(arguments):
    """Run the tests. Further arguments go to pytest."""
    pip_install("--editable", ".[test]")
    if run("python", "-c", "import pyopencl; pyopencl.get_platforms()[0].get_devices()[0]", capture_output=True):
        pip_install("pyopencl[pocl]")  # the machine has no OpenCL driver, so bring one for its CPU
    return run("pytest", "--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal", *arguments)


def lint(_):
    """Check style, formatting, types and the direction of imports."""
    pip_install("--editable", ".[test,lint]")
    return max(run(*check) for check in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]))


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (any Python may be asked to run this file)
        sys.exit("Fusewright needs Python 3.11 or later")
    tasks = {task.__name__: task for task in (demo, test, lint)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks, help=" ".join(f"{name}: {task.__doc__}" for name, task in tasks.items()))
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    chosen = parser.parse_args()
    sys.exit(tasks[chosen.task](chosen.arguments))
