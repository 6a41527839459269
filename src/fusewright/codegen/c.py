"""Kernel IR as C. OpenCL C and CUDA C are two `Dialect` tables over this printer.

A vector is held as one C expression per lane. Where the dialect has vector types, arithmetic uses them.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from fusewright.dtypes import BOOL, F16, F32, F64, I32, U8, U16, U32, U64, DType, is_float
from fusewright.functions import COMPARISONS, Fn
from fusewright.kernel import ops
from fusewright.kernel.ir import Kernel, Reg, Scope
from fusewright.kernel.ops import Address, Buffer, Op

OPERATORS = {
    Fn.ADD: "+", Fn.SUB: "-", Fn.MUL: "*", Fn.DIV: "/", Fn.REM: "%", Fn.AND: "&", Fn.OR: "|", Fn.XOR: "^",
    Fn.SHL: "<<", Fn.SHR: ">>", Fn.LT: "<", Fn.LE: "<=", Fn.EQ: "==", Fn.NE: "!=",
}  # fmt: skip
LIBRARY_NAMES = {Fn.ABS: "fabs", Fn.REM: "fmod", Fn.MAX: "greater", Fn.MIN: "lesser"}
LONG_BODY = 40  # Unrolling a loop of this many instructions gains little, and then misses the instruction cache.
VECTOR_WIDTHS = (2, 4, 8, 16)
# These stay scalar, since PoCL's vector forms go wrong on huge arguments.
SCALAR_CALLS = {*product((Fn.SIN, Fn.COS, Fn.TAN), (F32, F64)), (Fn.POW, F64)}
BY_LANE = ops.Dot, ops.Shuffle, Op.UNIFORM, Op.EXP2, Op.RECIPROCAL, Op.HALF_FMA, Op.POPCOUNT, Op.TRAILING_ZEROS


@dataclass(frozen=True)
class Dialect:
    """Templates are for `str.format`. The prelude must define `from_half` and `to_half`, over 16-bit integers."""

    prelude: str
    types: Mapping[DType | str, str]
    header: str  # It takes {name}, {threads}, {occupancy}, {cluster} and {parameters}.
    shared_memory: str  # It declares {size} bytes, called `shared`.
    spaces: tuple[str, str]  # These qualify pointers to global and to shared memory.
    read_only: str  # It qualifies a pointer whose memory nothing writes while the kernel runs.
    float_suffix: str  # Math functions on float32 end in it.
    reinterpret: Callable[[str, DType, DType], str]  # It goes between a float and an integer of one size.
    statements: Mapping[ops.Kind, str]  # Each takes the operands by position, and its attributes from {op}.
    native_vectors: bool
    cluster: str = ""  # The header says this of a cluster of {0} workgroups.
    loose_vectors: bool = False  # The prelude has types such as `loose_float8`, which need no alignment.
    images: tuple[str, str] = ("", "")  # Images of one and of two dimensions have these types.
    tensor_copy: Callable[[ops.TensorCopy, str, str, str, list[str]], str] | None = None
    wgmma: Callable[[ops.Wgmma | ops.WgmmaWait, DType, Sequence[list[str]]], str] | None = None


def print_kernel(kernel: Kernel, dialect: Dialect) -> str:
    return _Printer(kernel, dialect).text()


class _Printer:
    def __init__(self, kernel: Kernel, dialect: Dialect) -> None:
        self.kernel, self.dialect = kernel, dialect
        self.lines: list[str] = []
        self.declarations: set[int] = set()  # A variable is named after the number of its line.
        self.depth = 1
        self.lanes: dict[Reg, list[str]] = {}
        self.vectors: dict[Reg, str] = {}  # These values exist as one variable of a vector type.
        self.words: dict[Reg, list[str]] = {}  # These narrow values exist packed in 32-bit words.

    def text(self) -> str:
        kernel, dialect = self.kernel, self.dialect
        if kernel.shared_bytes:
            self.line(dialect.shared_memory.format(size=kernel.shared_bytes))
        self.scope(kernel.body)
        parameters = [
            f"{self.pointer_type(b, b.dtype)} {'' if b.written else dialect.read_only}p{i}"
            if b.image_width is None
            else f"{dialect.images[b.image_width > 0]} p{i}"
            for i, b in enumerate(kernel.buffers)
        ] + [f"{dialect.types[np.dtype('i8')]} n{i}" for i in range(len(kernel.sizes))]
        parameters += [f"const __grid_constant__ TensorMap m{i}" for i in range(len(kernel.tensor_maps))]
        header = dialect.header.format(
            name=kernel.name,
            threads=kernel.threads,
            occupancy=kernel.occupancy,
            cluster=dialect.cluster.format(kernel.cluster) * (kernel.cluster > 1),
            parameters=", ".join(parameters),
        )
        return "\n".join([header + " {", *self.needed_lines(), "}", ""])

    def needed_lines(self) -> list[str]:
        """Leave out the declarations of lanes that nothing reads, of which compilers would warn."""
        lines, read = [], set[str]()
        for number, line in reversed(list(enumerate(self.lines))):
            if number not in self.declarations or str(number) in read:
                lines.append(line)
                read.update(re.findall(r"\bv(\d+)", line))
        return lines[::-1]

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def declare(self, kind: str, value: str) -> str:
        name = f"v{len(self.lines)}"
        self.declarations.add(len(self.lines))
        self.line(f"{kind} {name} = {value};")
        return name

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return self.dialect.types[dtype] + (str(lanes) if lanes > 1 else "")

    def pointer_type(self, buffer: Buffer, dtype: DType, lanes: int = 1) -> str:
        space = self.dialect.spaces[buffer.shared_offset is not None]
        kind = "loose_" * (self.dialect.loose_vectors and lanes > 1) + self.type(U8 if dtype == BOOL else dtype, lanes)
        return f"{space}{'' if buffer.written else 'const '}{kind}*"

    def literal(self, number: float, dtype: DType) -> str:
        if dtype not in (F32, F64):
            suffix = "u" if dtype in (U32, U64) else ""
            text = f"({number + 1} - 1)" if number in (-(2**31), -(2**63)) else f"{int(number)}{suffix}"
            return f"({self.type(dtype)}){text}" if dtype.itemsize == 8 else f"({text})" if number < 0 else text
        with np.errstate(over="ignore"):
            rounded = dtype.type(number)
        if math.isfinite(rounded):
            return f"({rounded!s}{'f' * (dtype == F32)})"
        integer = U32 if dtype == F32 else U64
        return self.dialect.reinterpret(self.literal(int(rounded.view(integer)), integer), integer, dtype)

    # Vectors

    def is_native(self, reg: Reg) -> bool:
        return self.dialect.native_vectors and reg.lanes in VECTOR_WIDTHS

    def define_vector(self, reg: Reg, value: str) -> None:
        name = self.vectors[reg] = self.declare(self.type(reg.dtype, reg.lanes), value)
        self.lanes[reg] = [f"({name}.s{i:x} != 0)" if reg.dtype == BOOL else f"{name}.s{i:x}" for i in range(reg.lanes)]

    def define(self, reg: Reg, values: Sequence[str]) -> None:
        names = {value: self.declare(self.type(reg.dtype), value) for value in dict.fromkeys(values)}
        self.lanes[reg] = [names[value] for value in values]

    def vector(self, reg: Reg) -> str:
        """A true lane of a vector of booleans is -1."""
        lanes = [f"-{lane}" for lane in self.lanes[reg]] if reg.dtype == BOOL else self.lanes[reg]
        return self.vectors.get(reg) or self.pack(reg.dtype, lanes)

    def pack(self, dtype: DType, lanes: Sequence[str]) -> str:
        kind = self.type(dtype, len(lanes))
        if len(lanes) == 1:
            return lanes[0]
        if not self.dialect.native_vectors:
            return f"make_{kind}({', '.join(lanes)})"
        return f"({kind})({', '.join(lanes if len(set(lanes)) > 1 else lanes[:1])})"

    def as_words(self, reg: Reg) -> list[str]:
        if reg in self.words:
            return self.words[reg]
        if reg.dtype.itemsize == 4:
            return [self.reinterpret(lane, reg.dtype, U32) for lane in self.lanes[reg]]
        if reg in self.vectors and (words := reg.lanes * reg.dtype.itemsize // 4) in (1, *VECTOR_WIDTHS):
            whole = f"as_{self.type(U32, words)}({self.vectors[reg]})"
            return [f"{whole}.s{i:x}" for i in range(words)] if words > 1 else [whole]
        count, bits = 4 // reg.dtype.itemsize, 8 * reg.dtype.itemsize
        unsigned = self.type(U16 if bits == 16 else U8)
        fields = [f"(uint)({unsigned}){lane} << {i % count * bits}" for i, lane in enumerate(self.lanes[reg])]
        return [f"({' | '.join(fields[i : i + count])})" for i in range(0, reg.lanes, count)]

    def from_words(self, reg: Reg, words: list[str]) -> None:
        self.words[reg] = words
        if reg.dtype.itemsize == 4:
            self.lanes[reg] = [self.reinterpret(word, U32, reg.dtype) for word in words]
        else:
            shifts = range(0, 32, 8 * reg.dtype.itemsize)
            self.lanes[reg] = [f"({self.type(reg.dtype)})({word} >> {shift})" for word in words for shift in shifts]

    def reinterpret(self, value: str, source: DType, target: DType) -> str:
        if source == target:
            return value
        if F32 in (source, target) or F64 in (source, target):
            return self.dialect.reinterpret(value, source, target)
        return f"({self.type(target)}){value}"

    # Instructions

    def scope(self, scope: Scope) -> None:
        for reg in scope.code:
            if isinstance(reg.op, Fn):
                self.function(reg, reg.op)
            else:
                self.instruction(reg)

    def function(self, reg: Reg, fn: Fn) -> None:
        source = reg.args[-1].dtype
        scalar = (fn, source) in SCALAR_CALLS or (fn is Fn.CAST and F16 in (source, reg.dtype))
        if fn is Fn.BITCAST and source.itemsize != reg.dtype.itemsize:
            self.from_words(reg, self.as_words(reg.args[0]))
        elif self.is_native(reg) and not scalar:
            self.define_vector(reg, self.vector_expression(reg, fn, [self.vector(arg) for arg in reg.args]))
        else:
            self.define(reg, [self.expression(reg, fn, lanes) for lanes in zip(*(self.lanes[a] for a in reg.args))])

    def vector_expression(self, reg: Reg, fn: Fn, args: list[str]) -> str:
        """Vectors never convert implicitly, and the lanes of a mask are as wide as those it comes from or selects."""
        source, kind = reg.args[-1].dtype, self.type(reg.dtype, reg.lanes)
        odd_mask = source != BOOL and source.itemsize != 4
        if fn is Fn.BITCAST or (fn is Fn.CAST and {source, reg.dtype} == {I32, U32}):
            return f"as_{kind}({args[0]})"
        if fn is Fn.CAST:
            return f"convert_{kind}({'-' * (source == BOOL)}{args[0]})"
        if fn is Fn.WHERE and reg.args[0].op is Op.SPLAT:
            args[0] = self.lanes[reg.args[0]][0]
        elif fn is Fn.WHERE and odd_mask:
            args[0] = f"convert_{self.type(np.dtype(f'i{source.itemsize}'), reg.lanes)}({args[0]})"
        text = self.expression(reg, fn, args)
        return f"convert_{kind}({text})" if fn in COMPARISONS and odd_mask else text

    def expression(self, reg: Reg, fn: Fn, args: Sequence[str]) -> str:
        source = reg.args[-1].dtype
        match fn:
            case Fn.CAST if F16 in (source, reg.dtype):
                return f"{'from' if source == F16 else 'to'}_half({args[0]})"
            case Fn.CAST:
                return f"({self.type(reg.dtype)}){args[0]}"
            case Fn.BITCAST:
                return self.reinterpret(args[0], source, reg.dtype)
            case Fn.WHERE:
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case Fn.NEG:
                return f"-{args[0]}"
            case Fn.NOT:
                return f"{'!' if source == BOOL else '~'}{args[0]}"
            case Fn.FMA if self.dialect.native_vectors:  # Without the instruction, fma() is emulated slowly.
                return f"{args[0]} * {args[1]} + {args[2]}"
        if fn in OPERATORS and not (fn is Fn.REM and is_float(source)):
            if fn in COMPARISONS and args[0] == args[1]:  # Compilers warn about comparing a value with itself.
                return f"{args[0]} {OPERATORS[fn]} +{args[1]}"
            return f"{args[0]} {OPERATORS[fn]} {args[1]}"
        return f"{LIBRARY_NAMES.get(fn, fn.value)}{self.dialect.float_suffix * (source == F32)}({', '.join(args)})"

    def instruction(self, reg: Reg) -> None:
        op, args, statement = reg.op, reg.args, self.dialect.statements.get(reg.kind, "")
        match op:
            case ops.Const(number):
                self.lanes[reg] = [self.literal(number, reg.dtype)] * reg.lanes
            case ops.Size(name):
                self.define(reg, [f"n{self.kernel.sizes.index(name)}"])
            case Op.WORKGROUP | Op.THREAD:
                self.define(reg, [statement])
            case Op.SPLAT:
                self.lanes[reg] = self.lanes[args[0]] * reg.lanes
            case Op.JOIN:
                self.lanes[reg] = [lane for arg in args for lane in self.lanes[arg]]
                if all(arg in self.words for arg in args):
                    self.words[reg] = [word for arg in args for word in self.words[arg]]
            case ops.Slice(first):
                self.lanes[reg] = self.lanes[args[0]][first : first + reg.lanes]
            case ops.Permute(picks):
                both = [lane for arg in args for lane in self.lanes[arg]]
                self.lanes[reg] = [both[i] for i in picks]
            case Op.BITMASK:
                bits = (f"({self.type(reg.dtype)})({lane} != 0) << {i}" for i, lane in enumerate(self.lanes[args[0]]))
                self.define(reg, [" | ".join(bits)])
            case ops.Load(address):
                self.load(reg, address, *args)
            case ops.ReadImage(image):
                present, *position = (self.lanes[arg][0] for arg in args)
                pixel = statement.format(self.kernel.buffers.index(image), self.pack(I32, position))
                self.define_vector(reg, f"{present} ? {pixel} : {self.pack(F32, ['0'] * reg.lanes)}")
            case ops.Store(address):
                self.store(address, *args)
            case ops.Prefetch(address):
                self.line(statement.format(self.pointer(address, args[0])))
            case Op.VARIABLE | Op.READ if self.is_native(reg):
                self.define_vector(reg, self.vector(args[0]))
            case Op.VARIABLE | Op.READ:
                self.lanes[reg] = [self.declare(self.type(reg.dtype), lane) for lane in self.lanes[args[0]]]
            case Op.ASSIGN if args[0] in self.vectors:
                self.line(f"{self.vectors[args[0]]} = {self.vector(args[1])};")
            case Op.ASSIGN:
                self.line(" ".join(f"{a} = {b};" for a, b in zip(self.lanes[args[0]], self.lanes[args[1]])))
            case _ if reg.kind in BY_LANE:
                by_lane = zip(*(self.lanes[arg] for arg in args))
                self.define(reg, [self.dialect.statements[reg.kind].format(*lanes, op=op) for lanes in by_lane])
            case ops.Mma(instruction):
                self.lanes[reg] = [self.declare(self.type(reg.dtype), lane) for lane in self.lanes[args[2]]]
                operands = self.lanes[reg] + self.lanes[args[0]] + self.lanes[args[1]]
                self.line(f"{instruction.spelling}({', '.join(operands)});")
            case ops.AsyncCopy(target, source):
                last = self.lanes[args[2]][0] if args[2:] else "1"
                self.line(statement.format(self.pointer(target, args[0]), self.pointer(source, args[1]), last, op=op))
            case ops.TensorCopy(target, tensor, tensor_map) if self.dialect.tensor_copy:
                name, (mbarrier,) = f"m{self.kernel.tensor_maps.index((tensor, tensor_map))}", self.lanes[args[1]]
                to = self.pointer(target, args[0])
                self.line(self.dialect.tensor_copy(op, to, name, mbarrier, self.lanes[args[2]]))
            case Op.PACK:
                lanes, count = self.lanes[args[0]], 4 // reg.dtype.itemsize
                words = (", ".join(lanes[first : first + count]) for first in range(0, reg.lanes, count))
                self.from_words(reg, [self.declare(self.type(U32), statement.format(reg.dtype, x)) for x in words])
            case ops.Wgmma() | ops.WgmmaWait() if self.dialect.wgmma:
                self.line(self.dialect.wgmma(op, reg.args[0].dtype, [self.lanes[x] for x in args]))
            case ops.Loop():
                if statement and reg.body and reg.body.cost() > LONG_BODY:
                    self.line(statement)
                (i,) = self.lanes[reg] = [f"i{len(self.lines)}"]
                self.block(f"for ({self.type(reg.dtype)} {i} = 0; {i} < {self.extent(reg)}; {i}++)", reg)
            case Op.BREAK_IF:
                self.line(f"if ({self.lanes[args[0]][0]}) break;")
            case Op.IF:
                self.block(f"if ({' || '.join(self.lanes[args[0]])})", reg)
            case _:
                self.line(self.dialect.statements[reg.kind].format(*(", ".join(self.lanes[x]) for x in args), op=op))
                if reg.body:
                    self.scope(reg.body)

    def extent(self, loop: Reg) -> str:
        """Where a loop ends at some `n + 1` and branches on `i != k`, NVIDIA's compiler for GPUs up to Hopper inverts
        that condition for its other readers (seen in NVRTC 13.0 and 13.5). A clamp hides the sum from it."""
        assert loop.body
        (count,), (name,) = loop.args, self.lanes[loop.args[0]]
        compares = any(reg.op in COMPARISONS and not is_float(reg.args[0].dtype) for reg in loop.body.code)
        return f"({name} > 0 ? {name} : 0)" if compares and count.constant is None else name

    def block(self, head: str, reg: Reg) -> None:
        assert reg.body
        self.line(head + " {")
        self.depth += 1
        self.scope(reg.body)
        self.depth -= 1
        self.line("}")

    # Memory

    def pointer(self, address: Address, base: Reg, lane: int = 0) -> str:
        buffer = address.buffer
        if buffer.shared_offset is None:
            start = f"p{self.kernel.buffers.index(buffer)}"
        else:
            start = f"({self.pointer_type(buffer, buffer.dtype)})(shared + {buffer.shared_offset})"
        return f"({start} + {self.lanes[base][0]} + {address.offset + lane})"

    def piece(self, address: Address, lanes: int, predicate: Reg | None) -> int:
        """Return how many lanes one access can move."""
        if predicate is not None and predicate.lanes > 1:
            return 1
        if self.dialect.native_vectors:
            aligned = address.alignment * address.buffer.dtype.itemsize == 16 and not self.dialect.loose_vectors
            return math.gcd(lanes, address.alignment if aligned else 16)
        width = math.gcd(lanes, address.alignment)
        return width if address.buffer.dtype.itemsize <= 4 <= width * address.buffer.dtype.itemsize else 1

    def load(self, reg: Reg, address: Address, base: Reg, predicate: Reg | None = None) -> None:
        width, native = self.piece(address, reg.lanes, predicate), self.dialect.native_vectors
        dtype, count = (reg.dtype, width) if native or width == 1 else (U32, width * reg.dtype.itemsize // 4)
        parts = []
        for first in range(0, reg.lanes, width):
            pointer = self.pointer(address, base, first)
            value = f"*({self.pointer_type(address.buffer, dtype, count)}){pointer}"
            if address.alignment % width and not self.dialect.loose_vectors:
                value = f"vload{width}(0, {pointer})"
            if predicate is not None:
                value = (
                    f"{self.lanes[predicate][first % predicate.lanes]} ? {value} : {self.pack(dtype, ['0'] * count)}"
                )
            if native and width == reg.lanes > 1:
                return self.define_vector(reg, value)
            name = self.declare(self.type(dtype, count), value)
            parts += [name] if count == 1 else [f"{name}.{f's{i:x}' if native else 'xyzw'[i]}" for i in range(count)]
        if native or width == 1:
            self.lanes[reg] = parts
        else:
            self.from_words(reg, parts)

    def store(self, address: Address, base: Reg, value: Reg, predicate: Reg | None = None) -> None:
        width = self.piece(address, value.lanes, predicate)
        dtype, parts = value.dtype, self.lanes[value]
        if width > 1 and not self.dialect.native_vectors:
            dtype, parts = U32, self.as_words(value)
        count = len(parts) * width // value.lanes
        for first in range(0, value.lanes, width):
            pointer, start = self.pointer(address, base, first), first // width * count
            whole = width == value.lanes and value in self.vectors
            data = self.vectors[value] if whole else self.pack(dtype, parts[start : start + count])
            statement = f"*({self.pointer_type(address.buffer, dtype, count)}){pointer} = {data};"
            if address.alignment % width and not self.dialect.loose_vectors:
                statement = f"vstore{width}({data}, 0, {pointer});"
            guard = "" if predicate is None else f"if ({self.lanes[predicate][first % predicate.lanes]}) "
            self.line(guard + statement)
