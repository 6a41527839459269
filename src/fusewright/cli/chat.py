"""A conversation in the terminal."""

import sys
from argparse import Namespace
from collections.abc import Iterator

from fusewright.cli.progress import reporting
from fusewright.cli.request import given_options
from fusewright.cli.text import Outcome, complain, say
from fusewright.errors import InputError

SETTINGS = "max_tokens", "temperature", "top_k", "top_p", "seed"


def chat(arguments: Namespace) -> Outcome:
    """Talk to a language model: each line of standard input is a message."""
    from fusewright.api.generation.generator import Generator  # It brings the operators.

    with reporting(arguments.verbose):
        generator = Generator(arguments.model, capacity=arguments.capacity, **given_options(arguments))
    settings = {name: getattr(arguments, name) for name in SETTINGS if name in arguments}
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    for line in _lines():
        question, answer = {"role": "user", "content": line}, ""
        try:
            pieces = generator.chat([*messages, question], **settings)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            complain(f"error: {error}")
            continue
        for piece in pieces:
            say(piece.expandtabs(4), end="")
            answer += piece
        say("")
        messages += question, {"role": "assistant", "content": answer}
    return Outcome("")


def _lines() -> Iterator[str]:
    while sys.stdin:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line:
            yield line
