"""The commands and their flags."""

import math
import re
from argparse import (
    SUPPRESS,
    Action,
    ArgumentError,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
)
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fusewright.cli import commands
from fusewright.cli.bench import bench
from fusewright.cli.chat import chat
from fusewright.cli.check import check
from fusewright.cli.explain import explain
from fusewright.cli.text import Outcome
from fusewright.runtime.options import PRECISIONS


def parse(argv: Sequence[str] | None) -> Namespace:
    """The result's `notes` collect what a command had to assume."""
    root = _parser()
    arguments, rest = root.parse_known_args(argv, Namespace(notes=[], input=[], shape=[]))
    # Several values may follow one --input or --shape. Declared so, those flags would swallow a MODEL after them.
    if rest and (not (arguments.input or arguments.shape) or any(word.startswith("-") for word in rest)):
        root.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest and "=" in arguments.model and "=" not in rest[-1]:  # MODEL came last, and a value was taken for it.
        arguments.model, rest = rest[-1], [arguments.model, *rest[:-1]]
    (arguments.input or arguments.shape).extend(rest)
    return arguments


def _parser() -> ArgumentParser:
    root = ArgumentParser(prog="fusewright", description="Compile, run and inspect neural networks.")
    root.add_argument("--version", action="store_const", dest="command", const=commands.version, help="print it")
    root.set_defaults(command=lambda _: Outcome(root.format_help().rstrip()), verbose=False)
    root.set_defaults(shows_progress=True)  # A command that prints as it goes says when.
    subparsers = root.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, command: Callable[[Namespace], Outcome], takes_model: bool = True) -> ArgumentParser:
        purpose = (command.__doc__ or "").partition("\n")[0]
        own = subparsers.add_parser(name, help=purpose, description=purpose)
        own.set_defaults(command=command)
        if takes_model:
            _add_inputs(own)
            _add_model(own)
        return own

    own = add("run", commands.run)
    own.add_argument("-o", "--output", type=Path, metavar="FILE.npz", help="save the outputs")

    own = add("bench", bench)
    own.add_argument("--seconds", type=_amount, default=1.0, help="how long to time runs for (default: 1)")
    own.add_argument("--check", action="store_true", help="compare the results with the reference too")
    own.add_argument("--json", action="store_true", help="print JSON, with times in milliseconds")

    own = add("explain", explain)
    own.add_argument("--source", action="store_true", help="print each kernel's generated source too")
    own.add_argument("--ir", action="store_true", help="print the graph after each pass, and each kernel's IR")
    own.add_argument("--html", type=Path, metavar="FILE", help="time the kernels, and write a self-contained page")

    own = add("check", check)
    own.add_argument("--expected", type=Path, metavar="FILE.npz", help="compare with these outputs instead")
    own.add_argument("--tolerance", type=_amount, help="of the relative error (default: by the model's types)")

    own = add("compile", commands.compile_model)
    own.add_argument("-o", "--output", type=Path, metavar="FILE.fw", required=True)

    own = add("export", commands.export, takes_model=False)
    _add_model(own)
    own.set_defaults(device="cpu")
    own.add_argument("-o", "--output", type=Path, metavar="FOLDER", required=True)
    own.add_argument("--name", default="net", help="of the files, and the start of each C name (default: net)")
    state = "an input that the library keeps, and the output that replaces it after each run"
    own.add_argument("--state", nargs=2, action="append", default=[], metavar=("INPUT", "OUTPUT"), help=state)
    own.add_argument("--host", metavar="PROCESSOR", help="that will drive the OpenCL device (default: like this one)")

    own = add("chat", chat, takes_model=False)
    _add_options(own, "a folder that optimum or onnxruntime-genai has written, or hf://OWNER/REPO")
    own.set_defaults(shows_progress=False)
    own.add_argument("--system", metavar="TEXT", help="a first message that instructs the model")
    own.add_argument("--capacity", type=_whole, metavar="N", help="the most tokens that the conversation may have")
    group = own.add_argument_group("sampling", argument_default=SUPPRESS)
    group.add_argument("--max-tokens", type=_whole, metavar="N", help="in one answer")
    group.add_argument("--temperature", type=_amount, help="without it, the likeliest token is taken")
    group.add_argument("--top-k", type=_whole, metavar="K", help="draw from the K likeliest tokens")
    group.add_argument("--top-p", type=_amount, metavar="P", help="draw from the fewest that have this probability")
    group.add_argument("--seed", type=_whole, help="of the draws")

    add("devices", commands.devices, takes_model=False)

    own = add("cache", commands.cache, takes_model=False)
    own.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    return root


def _add_inputs(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("inputs", "Without files, the inputs are seeded random numbers.")
    group.add_argument("-i", "--input", action="append", default=[], metavar="NAME=FILE.npy")
    group.add_argument("--inputs", type=Path, metavar="FILE.npz", help="several inputs, by name")
    shapes = "the shape of a random input, or the value of a named size"
    group.add_argument("--shape", action="append", default=[], metavar="NAME=1x128", help=shapes)
    group.add_argument("--seed", type=_whole, default=0, help="of the random inputs")


def _add_options(parser: ArgumentParser, model: str) -> Any:
    parser.add_argument("model", metavar="MODEL", help=model)
    parser.add_argument("-v", "--verbose", action="store_true", help="log what the compiler does")

    # An option that is not given is left out, so that a .fw file can supply it.
    group = parser.add_argument_group("options", argument_default=SUPPRESS)
    group.add_argument("-d", "--device", help="auto, cpu[@PROCESSOR], opencl[:N][@PROFILE], cuda[:N] or PROFILE")
    group.add_argument("--precision", choices=list(filter(None, PRECISIONS)), help="of stored float32 tensors")
    group.add_argument("--fuse", action=BooleanOptionalAction, help="without it, each operator is a kernel")
    group.add_argument("--tune", action=BooleanOptionalAction, help="time schedules and remember the winners")
    group.add_argument("--threads", type=int, metavar="N", help="on the CPU (default: all usable cores)")
    return group


def _add_model(parser: ArgumentParser) -> None:
    group = _add_options(parser, "an ONNX, TFLite or .fw file, or hf://OWNER/REPO/PATH")
    group.add_argument("--signature", metavar="NAME", default=None, help="of a TFLite file (default: serving_default)")
    ranges = "compile ahead for all these values of an open size; `--size any` does for every size"
    group.add_argument("--size", action=_Sizes, dest="sizes", metavar="NAME=1..512", help=ranges)
    group.add_argument("--trusted", action="store_true", default=False, help="run the native code in a .fw file")


class _Sizes(Action):
    """Gathers each --size into the option `sizes`."""

    def __call__(self, parser: ArgumentParser, arguments: Namespace, text: Any, flag: str | None = None) -> None:
        arguments.sizes = getattr(arguments, "sizes", {})
        if match := re.fullmatch(r"(.+)=(\d+)(?:\.\.(\d+))?", text, re.DOTALL):
            arguments.sizes[match[1]] = int(match[2]), int(match[3] or match[2])
        elif text != "any":
            raise ArgumentError(self, f"{text!r} is none of NAME=1..512, NAME=8 and any")


def _whole(text: str) -> int:
    if not text.strip().isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _amount(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise ArgumentTypeError(f"{text!r} is not a finite number from 0 up")
