"""The C header of an exported library."""

import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from string import Template

from fusewright.errors import InputError
from fusewright.export.contents import Contents
from fusewright.runtime.source import TensorInfo

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int linux long main mutable namespace new noexcept
    not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return
    short signed sizeof static static_assert static_cast std struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq
"""


def check_name(name: object) -> None:
    """Names that start with an underscore or end in _t belong to the system."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*(?<!_t)", name, re.ASCII)) or name in _KEYWORDS.split():
        raise InputError(f"the name {name!r} is not an identifier that is free in C and C++; use one like 'net'")


def header(name: str, contents: Contents, target: str, libraries: str) -> str:
    sizes = [f"{_literal(size)}, {least}, {greatest}" for size, (least, greatest) in contents.sizes.items()]
    return Template(files(__package__).joinpath("header.h").read_text()).substitute(
        name=name,
        target=re.sub(r"[^\w (),@-]", "", target, flags=re.ASCII),
        libraries=libraries,
        size_count=len(sizes),
        input_count=len(contents.inputs),
        output_count=len(contents.outputs),
        most_axes=contents.most_axes,
        sizes=_rows(sizes, 3),
        labels="".join(
            f"\nstatic const char *const {name}_labels{number}[] = {{{', '.join(map(_literal, info.labels))}, 0}};\n"
            for number, info in enumerate(contents.outputs.values())
            if info.labels
        ),
        inputs=_tensors(name, contents.inputs),
        outputs=_tensors(name, contents.outputs),
    )


def _tensors(library: str, tensors: Mapping[str, TensorInfo]) -> str:
    def row(number: int, name: str, info: TensorInfo) -> str:
        assert info.shape is not None
        texts = name, info.dtype.name, f"[{', '.join(map(str, info.shape))}]"
        scale, zero_point = (info.quantization.scale, info.quantization.zero_point) if info.quantization else (0, 0)
        labels = f"{library}_labels{number}" if info.labels else 0
        numbers = info.dtype.itemsize, len(info.shape), scale, zero_point
        return ", ".join(map(str, [*map(_literal, texts), *numbers, labels]))

    return _rows([row(number, *item) for number, item in enumerate(tensors.items())], 8)


def _rows(rows: Iterable[str], fields: int) -> str:
    return "\n".join(f"    {{{row}}}," for row in [*rows, ", ".join("0" * fields)])


def _literal(text: str) -> str:
    """A question mark is escaped too, since two of them can start a trigraph."""
    data = text.encode("utf-8", "backslashreplace")
    return '"' + "".join(chr(x) if 32 <= x < 127 and chr(x) not in '"\\?' else f"\\{x:03o}" for x in data) + '"'
