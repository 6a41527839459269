"""Which calls one compiled variant serves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from fusewright.dtypes import BOOL, I32, I64, Array, DType
from fusewright.index import Expr, Index, Shape, Strides, Var, fold, variable, variables
from fusewright.index.expr import from_json, to_json
from fusewright.index.guards import traced

LARGEST_SIZE = 2**31 - 1
MAX_SYMBOLIC_ELEMENTS = 16  # No shape has as many.

Sizes: TypeAlias = Mapping[str, int]
Elements: TypeAlias = tuple[Index, ...] | bytes


def value_of(x: Index, sizes: Sizes) -> int:
    return x if isinstance(x, int) else int(fold(x, lambda var: sizes[var.name]))


def holds_sizes(dtype: DType, count: Index) -> bool:
    """Tell whether the elements of such a tensor can be symbolic: they are few, and are counts, extents or flags."""
    return dtype in (I32, I64, BOOL) and count in range(1, MAX_SYMBOLIC_ELEMENTS + 1)


class SymbolicArray(NamedTuple):
    """All the arrays that an input or a result may be. The example of each variable is a typical value."""

    shape: Shape
    dtype: DType
    elements: tuple[Index, ...] | None = None  # This is None if no plan could serve all that they may be.

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Signature:
    """The inputs of a call. With variables among its numbers it stands for many calls; each is then some number on its
    own, which gives it its value."""

    shapes: tuple[Shape, ...]
    # The inputs' come first, then the outputs'. There are none if all are packed.
    strides: tuple[Strides | None, ...] = ()
    elements: tuple[tuple[int, Elements], ...] = ()  # Each input that tracing reads is here with its position.

    @staticmethod
    def of(shapes: Sequence[Shape], strides: Sequence[Strides | None], read: Mapping[int, Array]) -> "Signature":
        elements = [
            (n, tuple(map(int, x.flat)) if holds_sizes(x.dtype, x.size) else x.tobytes()) for n, x in read.items()
        ]
        return Signature(tuple(map(tuple, shapes)), tuple(strides) if any(strides) else (), tuple(elements))

    @property
    def numbers(self) -> Iterator[Index]:
        for numbers in (*self.shapes, *(x for _, x in self.elements if not isinstance(x, bytes))):
            yield from numbers

    @property
    def variables(self) -> list[Var]:
        return sorted(variables(*self.numbers), key=lambda var: (len(var.name), var.name))

    @property
    def form(self) -> "Signature":
        """What is left without the numbers."""
        return self.map(lambda _: 0)

    def map(self, function: Callable[[Index], Index]) -> "Signature":
        """Return the same with a function applied to each of `numbers`, in their order."""
        shapes = tuple(tuple(map(function, shape)) for shape in self.shapes)
        elements = tuple((n, x if isinstance(x, bytes) else tuple(map(function, x))) for n, x in self.elements)
        return Signature(shapes, self.strides, elements)

    def traced_at(self, sizes: Sizes) -> "Signature":
        """Return the same with these examples, which answer the questions that tracing asks."""
        return self.map(lambda x: fold(x, lambda var: variable(var.name, var.lo, var.hi, example=sizes[var.name])))

    def match(self, call: "Signature") -> dict[str, int] | None:
        """Return each variable's value, if the call is one of ours. It may tell more elements than we depend on."""
        if call.strides != self.strides:
            return None
        told, sizes, others = dict(call.elements), {}, []
        pairs: Any = *zip(self.shapes, call.shapes), *((x, told.get(n, b"")) for n, x in self.elements)
        for expected, found in dict.fromkeys(pairs):
            if expected == found:
                continue
            if len(expected) != len(found) or isinstance(expected, bytes):
                return None
            for x, number in dict.fromkeys(zip(expected, found)):
                var = x.atom if isinstance(x, Expr) else None
                if not isinstance(var, Var) or var.name in sizes:
                    others.append((x, number))
                elif var.lo <= number <= var.hi:
                    sizes[var.name] = number
                else:
                    return None
        return sizes if all(value_of(x, sizes) == number for x, number in others) else None

    def to_json(self) -> Any:
        elements = [[n, x.hex() if isinstance(x, bytes) else list(map(to_json, x))] for n, x in self.elements]
        return [[list(map(to_json, shape)) for shape in self.shapes], self.strides, elements]

    @staticmethod
    def from_json(data: Any) -> "Signature":
        shapes, strides, elements = data
        return Signature(
            tuple(tuple(map(from_json, shape)) for shape in shapes),
            tuple(own and Strides(own[0], tuple(own[1])) for own in strides),
            tuple((n, bytes.fromhex(x) if isinstance(x, str) else tuple(map(from_json, x))) for n, x in elements),
        )


class Request(NamedTuple):
    """What the compiler is asked for."""

    signature: Signature
    example: tuple[tuple[str, int], ...] = ()  # Each variable has a value here.
    whole: bool = False  # Unless the whole signature must be served, what the example's plan happens to serve will do.

    @staticmethod
    def of(signature: Signature, whole: bool) -> tuple["Request", dict[str, Index]]:
        """Return the request for a signature of any expressions with examples, and what each of its variables stands
        for. Those are named in order, so that kernels and cache keys do not depend on a file's names for sizes."""
        numbers = list(dict.fromkeys(x for x in signature.numbers if isinstance(x, Expr)))
        bare = {x.atom for x in numbers if isinstance(x.atom, Var)}
        meanings = [x for x in numbers if x.atom in bare or not x.variables <= bare]
        own = {x: variable(f"s{n}", *_range_of(x, signature)) for n, x in enumerate(meanings)}
        renamed = signature.map(lambda x: own.get(x) or fold(x, lambda var: own[Expr({(var,): 1})]))  # type: ignore[arg-type]
        example = tuple((str(v), min(max(traced(x), v.bounds[0]), v.bounds[1])) for x, v in own.items())
        return Request(renamed, example, whole and bool(own)), {str(v): x for x, v in own.items()}


def _range_of(x: Expr, signature: Signature) -> tuple[int, int]:
    least = 0 if any(x in shape for shape in signature.shapes) else -LARGEST_SIZE
    return max(x.bounds[0], least), min(x.bounds[1], LARGEST_SIZE)
