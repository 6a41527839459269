"""Kernel IR as LLVM IR. A kernel is `void kernel(ptr arguments, i64 workgroup, ptr shared_memory)`."""

import struct
from collections.abc import Sequence
from functools import cache

import numpy as np

from fusewright.dtypes import BF16, BOOL, F16, F32, F64, I16, I64, U8, DType, as_dtype, is_float
from fusewright.functions import TRANSCENDENTALS, Fn
from fusewright.kernel import ops
from fusewright.kernel.ir import Kernel, Reg, Scope
from fusewright.kernel.ops import Address, Op
from fusewright.machines.instructions import TILE, Instruction

# Each has an instruction for floats, for signed integers, and for unsigned integers and booleans.
INSTRUCTIONS = {
    Fn.ADD: ("fadd", "add", "add"),
    Fn.SUB: ("fsub", "sub", "sub"),
    Fn.MUL: ("fmul", "mul", "mul"),
    Fn.DIV: ("fdiv", "sdiv", "udiv"),
    Fn.REM: ("frem", "srem", "urem"),
    Fn.AND: ("", "and", "and"),
    Fn.OR: ("", "or", "or"),
    Fn.XOR: ("", "xor", "xor"),
    Fn.SHL: ("", "shl", "shl"),
    Fn.SHR: ("", "ashr", "lshr"),
    Fn.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Fn.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    Fn.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Fn.NE: ("fcmp une", "icmp ne", "icmp ne"),
    Fn.NEG: ("fneg", "", ""),
}
INTRINSICS = {Fn.FMA: "fmuladd", Fn.ABS: "fabs"} | {f: f.value for f in (Fn.SQRT, Fn.FLOOR, Fn.CEIL, Fn.TRUNC, Fn.RINT)}
INTRINSICS |= {Fn.MAX: "maximum", Fn.MIN: "minimum"}
FLOAT_TYPES = {F16: "half", F32: "float", F64: "double"}
# It has the palette's number, then each of eight registers' bytes in a row, as 16 bits, and then each one's rows.
TILE_SHAPES = f"[{', '.join(f'i8 {n}' for n in [1, *[0] * 15, *[4 * TILE, 0] * 8, *[0] * 16, *[TILE] * 8, *[0] * 8])}]"


def print_kernel(kernel: Kernel) -> str:
    return _Printer(kernel).text()


@cache
def _type(dtype: DType, lanes: int = 1) -> str:
    element = FLOAT_TYPES.get(dtype, "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def _mangled(dtype: DType, lanes: int) -> str:
    return f"{f'v{lanes}' if lanes > 1 else ''}{'f' if dtype in FLOAT_TYPES else 'i'}{8 * dtype.itemsize}"


def _literal(number: float, dtype: DType, lanes: int) -> str:
    if dtype in FLOAT_TYPES:
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", dtype.type(number)).hex().upper()
    else:
        bits = 1 if dtype == BOOL else 8 * dtype.itemsize
        text = str((int(number) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))
    return text if lanes == 1 else f"splat ({_type(dtype)} {text})"


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.names: dict[Reg, str] = {}
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.ends: list[str] = []  # These labels follow the open loops.
        self.declarations: dict[str, None] = {}

    def text(self) -> str:
        tiles = any(reg.kind is ops.TileDot for reg in self.kernel.body.walk())
        if tiles:  # Other code on this thread may shape the registers otherwise, so each task does it afresh.
            self.declarations[f"@tile_shapes = private constant [64 x i8] {TILE_SHAPES}, align 64"] = None
            self.do(self.call("void", "llvm.x86.ldtilecfg", ("ptr", "@tile_shapes")))
        self.scope(self.kernel.body)
        if tiles:
            self.do(self.call("void", "llvm.x86.tilerelease"))
        arguments = [(f"%p{i}", "ptr") for i in range(len(self.kernel.buffers))]
        arguments += [(f"%n{i}", "i64") for i in range(len(self.kernel.sizes))]
        head = [f"define void @{self.kernel.name}(ptr %arguments, i64 %workgroup, ptr %shared) nounwind #0 {{"]
        for i, (name, kind) in enumerate(arguments):
            head += [
                f"  {name}.at = getelementptr i64, ptr %arguments, i64 {i}",
                f"  {name} = load {kind}, ptr {name}.at",
            ]
        attributes = 'attributes #0 = { "prefer-vector-width"="512" "min-legal-vector-width"="512" }'
        return "\n".join([*head, *self.entry, *self.lines, "  ret void", "}", attributes, *self.declarations, ""])

    def value(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def typed(self, *regs: Reg) -> str:
        return ", ".join(f"{_type(reg.dtype, reg.lanes)} {self.names[reg]}" for reg in regs)

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        self.declarations[f"declare {result} @{function}({', '.join(kind for kind, _ in arguments)})"] = None
        return f"call {result} @{function}({', '.join(f'{kind} {name}' for kind, name in arguments)})"

    def scope(self, scope: Scope) -> None:
        for reg in scope.code:
            self.names[reg] = self.function(reg, reg.op) if isinstance(reg.op, Fn) else self.instruction(reg)

    def function(self, reg: Reg, fn: Fn) -> str:
        kind, first = _type(reg.dtype, reg.lanes), reg.args[0]
        if fn is Fn.CAST and reg.dtype == BF16:
            rounded = self.value(f"fptrunc {self.typed(first)} to <{reg.lanes} x bfloat>")
            return self.value(f"bitcast <{reg.lanes} x bfloat> {rounded} to {kind}")
        if fn is Fn.CAST:
            conversion = _conversion(first.dtype, reg.dtype)
            return self.value(f"{conversion} {self.typed(first)} to {kind}") if conversion else self.names[first]
        if fn is Fn.BITCAST:
            return self.value(f"bitcast {self.typed(first)} to {kind}")
        if fn is Fn.WHERE:
            chosen = self.value(f"select {self.typed(*reg.args)}")
            # LLVM would see a clamped index as a minimum, and work it out again inside the loops that use it.
            return self.value(f"freeze i64 {chosen}") if reg.dtype == I64 and reg.lanes == 1 else chosen
        if fn is Fn.NOT:
            return self.value(f"xor {self.typed(first)}, {_literal(-1, reg.dtype, reg.lanes)}")
        if fn in INTRINSICS:
            name = f"llvm.{INTRINSICS[fn]}.{_mangled(reg.dtype, reg.lanes)}"
            return self.value(self.call(kind, name, *((kind, self.names[arg]) for arg in reg.args)))
        if fn in TRANSCENDENTALS:  # The process's C library has the rarer ones.
            element, name = _type(reg.dtype), fn.value + "f" * (reg.dtype == F32)
            calls = [
                self.call(element, name, *((element, self.lane(a, i)) for a in reg.args)) for i in range(reg.lanes)
            ]
            return self.vector(reg, [self.value(call) for call in calls])
        instruction = INSTRUCTIONS[fn][0 if is_float(first.dtype) else 1 if first.dtype.kind == "i" else 2]
        return self.value(", ".join([f"{instruction} {self.typed(first)}", *(self.names[a] for a in reg.args[1:])]))

    def lane(self, reg: Reg, number: int) -> str:
        return self.names[reg] if reg.lanes == 1 else self.value(f"extractelement {self.typed(reg)}, i32 {number}")

    def any_lane(self, flags: Reg) -> str:
        if flags.lanes == 1:
            return self.names[flags]
        bits = self.value(f"bitcast {self.typed(flags)} to i{flags.lanes}")
        return self.value(f"icmp ne i{flags.lanes} {bits}, 0")

    def vector(self, reg: Reg, lanes: list[str]) -> str:
        if reg.lanes == 1:
            return lanes[0]
        whole = "poison"
        for i, name in enumerate(lanes):
            whole = self.value(
                f"insertelement {_type(reg.dtype, reg.lanes)} {whole}, {_type(reg.dtype)} {name}, i32 {i}"
            )
        return whole

    def concatenation(self, reg: Reg) -> str:
        """Join vectors by widening each and blending it in, which costs nothing if they are whole registers."""
        whole, first = "poison", 0
        for part in reg.args:
            places = [i - first if 0 <= i - first < part.lanes else 0 for i in range(reg.lanes)]
            wide = self.picked(places, part)
            picks = [i + reg.lanes * (i >= first) for i in range(reg.lanes)]
            whole = self.shuffle(_type(reg.dtype, reg.lanes), whole, wide, picks) if first else wide
            first += part.lanes
        return whole

    def picked(self, picks: Sequence[int], a: Reg, b: Reg | None = None) -> str:
        return self.shuffle(_type(a.dtype, a.lanes), self.names[a], "poison" if b is None else self.names[b], picks)

    def shuffle(self, kind: str, a: str, b: str, picks: Sequence[int]) -> str:
        order = ", ".join(f"i32 {pick}" for pick in picks)
        return self.value(f"shufflevector {kind} {a}, {kind} {b}, <{len(picks)} x i32> <{order}>")

    def instruction(self, reg: Reg) -> str:
        kind, args = _type(reg.dtype, reg.lanes), reg.args
        match reg.op:
            case ops.Const(number):
                return _literal(number, reg.dtype, reg.lanes)
            case ops.Size(name):
                return f"%n{self.kernel.sizes.index(name)}"
            case Op.WORKGROUP:
                return "%workgroup"
            case Op.SPLAT:
                return self.shuffle(kind, self.vector(reg, [self.names[args[0]]]), "poison", [0] * reg.lanes)
            case Op.JOIN if len(args) == 2 and args[0].lanes == args[1].lanes > 1:
                return self.picked(range(reg.lanes), *args)
            case Op.JOIN if reg.dtype == BOOL and all(arg.kind is ops.Const and arg.lanes == 1 for arg in args):
                return self.hidden_mask([bool(arg.constant) for arg in args])
            case Op.JOIN if all(arg.lanes > 1 for arg in args):
                return self.concatenation(reg)
            case Op.JOIN:
                return self.vector(reg, [self.lane(arg, i) for arg in args for i in range(arg.lanes)])
            case ops.Slice(first) if reg.lanes == 1:
                return self.lane(args[0], first)
            case ops.Slice(first):
                return self.picked(range(first, first + reg.lanes), *args)
            case ops.Dot(instruction):
                return self.dot(reg, instruction)
            case ops.TileLoad(address, register) | ops.TileStore(address, register):
                name = "llvm.x86.tileloadd64" if reg.kind is ops.TileLoad else "llvm.x86.tilestored64"
                place = ("ptr", self.pointer(address, args[0])), ("i64", self.names[args[1]])
                self.do(self.call("void", name, ("i8", str(register)), *place))
            case ops.TileZero(register):
                self.do(self.call("void", "llvm.x86.tilezero", ("i8", str(register))))
            case ops.TileDot(instruction, sums, lhs, rhs):
                self.do(self.call("void", instruction.spelling, *(("i8", str(n)) for n in (sums, lhs, rhs))))
            case ops.Permute(picks):
                return self.picked(picks, *args)
            case Op.BITMASK:
                bits = self.value(f"bitcast {self.typed(*args)} to i{args[0].lanes}")
                return self.value(f"zext i{args[0].lanes} {bits} to i64") if args[0].lanes < 64 else bits
            case Op.POPCOUNT:
                return self.value(self.call(kind, "llvm.ctpop.i64", (kind, self.names[args[0]])))
            case Op.TRAILING_ZEROS:
                return self.value(self.call(kind, "llvm.cttz.i64", (kind, self.names[args[0]]), ("i1", "true")))
            case ops.Load(address):
                return self.load(reg, self.pointer(address, args[0]), *args[1:])
            case ops.Store(address):
                self.store(self.pointer(address, args[0]), *args[1:])
            case ops.Prefetch(address, near):  # It is for writing if the kernel writes.
                hints = ("i32", str(int(address.buffer.written and not near))), ("i32", str(2 + near)), ("i32", "1")
                self.do(self.call("void", "llvm.prefetch.p0", ("ptr", self.pointer(address, args[0])), *hints))
            case Op.KEEP_ALIVE:
                self.declarations["declare void @llvm.fake.use(...)"] = None
                self.do(f"call void (...) @llvm.fake.use({self.typed(*args)})")
            case Op.VARIABLE:
                name = self.slot(kind)
                self.do(f"store {self.typed(args[0])}, ptr {name}")
                return name
            case Op.READ:
                return self.value(f"load {kind}, ptr {self.names[args[0]]}")
            case Op.ASSIGN:
                self.do(f"store {self.typed(args[1])}, ptr {self.names[args[0]]}")
            case ops.Loop():
                self.loop(reg)
            case Op.BREAK_IF:
                on = f"b{len(self.lines)}"
                self.lines += [f"  br i1 {self.names[args[0]]}, label %{self.ends[-1]}, label %{on}", f"{on}:"]
            case Op.IF:
                assert reg.body
                end = self.branch(self.any_lane(args[0]))
                self.scope(reg.body)
                self.enter(end)
            case _:
                raise AssertionError(f"a CPU has no {reg.op}")
        return ""

    def dot(self, reg: Reg, dot: Instruction) -> str:
        kind, sums = _type(reg.dtype, reg.lanes), self.names[reg.args[2]]
        element = "bfloat" if dot.lhs == BF16 else _type(as_dtype(dot.lhs))
        narrow, spelling = f"<{reg.lanes * dot.k_pack} x {element}>", dot.spelling
        operands = [(narrow, self.value(f"bitcast {self.typed(words)} to {narrow}")) for words in reg.args[:2]]
        if dot.shape[0] == 1 and dot.lhs == dot.rhs:  # Only the last operand can be one word that is repeated.
            operands.reverse()
        if dot.accumulates:
            return self.value(self.call(kind, spelling, (kind, sums), *operands))
        if dot.saturates:  # It gives sums of pairs, which a second instruction widens and adds up.
            pairs = _type(I16, 2 * reg.lanes)
            summed = self.value(self.call(pairs, spelling, *operands))
            spelling, operands = "llvm.x86.avx2.pmadd.wd", [(pairs, summed), (pairs, _literal(1, I16, 2 * reg.lanes))]
        return self.value(f"add {kind} {sums}, {self.value(self.call(kind, spelling, *operands))}")

    def slot(self, kind: str) -> str:
        name = f"%s{len(self.entry)}"
        self.entry.append(f"  {name} = alloca {kind}")
        return name

    def branch(self, condition: str) -> str:
        """Open a block that runs if the condition holds, and return the label that follows it."""
        label = f"b{len(self.lines)}"
        self.lines += [f"  br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        return f"{label}.end"

    def enter(self, label: str) -> None:
        self.lines += [f"  br label %{label}", f"{label}:"]

    def loop(self, reg: Reg) -> None:
        assert reg.body
        count, position = self.names[reg.args[0]], self.slot("i64")
        self.do(f"store i64 0, ptr {position}")
        end = f"b{len(self.lines)}.end"
        if reg.args[0].constant is None:  # LLVM keeps even a test of constants, and spills for its other branch.
            end = self.branch(self.value(f"icmp sgt i64 {count}, 0"))
        self.enter(f"{end}.loop")
        self.names[reg] = self.value(f"load i64, ptr {position}")
        self.ends.append(end)
        self.scope(reg.body)
        self.ends.pop()
        following = self.value(f"add nuw nsw i64 {self.names[reg]}, 1")
        self.do(f"store i64 {following}, ptr {position}")
        more = self.value(f"icmp ne i64 {following}, {count}")
        self.lines += [f"  br i1 {more}, label %{end}.loop, label %{end}", f"{end}:"]

    def pointer(self, address: Address, index: Reg) -> str:
        buffer = address.buffer
        element = _type(U8 if buffer.dtype == BOOL else buffer.dtype)
        if buffer.shared_offset is None:
            start, offset = f"%p{self.kernel.buffers.index(buffer)}", address.offset
        else:
            start, offset = "%shared", address.offset + buffer.shared_offset // buffer.dtype.itemsize
        base = self.value(f"getelementptr {element}, ptr {start}, {self.typed(index)}")
        return self.value(f"getelementptr {element}, ptr {base}, i64 {offset}") if offset else base

    def hidden_mask(self, lanes: list[bool]) -> str:
        """Make a constant that LLVM cannot see through: on x86 it can turn a masked load into a whole one, where it
        finds late that a register's worth of the mask is off."""
        name, kind = "@mask" + "".join(str(int(on)) for on in lanes), f"<{len(lanes)} x i32>"
        self.declarations[f"{name} = private constant {kind} <{', '.join(f'i32 {-on}' for on in lanes)}>"] = None
        return self.value(f"icmp slt {kind} {self.value(f'load volatile {kind}, ptr {name}')}, zeroinitializer")

    def load(self, reg: Reg, pointer: str, predicate: Reg | None = None) -> str:
        kind = _type(reg.dtype, reg.lanes)
        if predicate is not None and predicate.lanes > 1:
            name, mask = f"llvm.masked.load.{_mangled(reg.dtype, reg.lanes)}.p0", _type(BOOL, reg.lanes)
            arguments = ("ptr", pointer), (mask, self.names[predicate]), (kind, "zeroinitializer")
            return self.value(self.call(kind, name, *arguments))
        if predicate is not None:  # Choosing the address, not branching, keeps an unrolled window in one basic block.
            self.declarations["@zeros = private constant [1024 x i8] zeroinitializer, align 64"] = None
            pointer = self.value(f"select {self.typed(predicate)}, ptr {pointer}, ptr @zeros, !unpredictable !{{}}")
        return self.value(f"load {kind}, ptr {pointer}, align 1")

    def store(self, pointer: str, value: Reg, predicate: Reg | None = None) -> None:
        kind = _type(value.dtype, value.lanes)
        if predicate is not None and predicate.lanes > 1:
            name, mask = f"llvm.masked.store.{_mangled(value.dtype, value.lanes)}.p0", _type(BOOL, value.lanes)
            self.do(self.call("void", name, (kind, self.names[value]), ("ptr", pointer), (mask, self.names[predicate])))
            return
        end = None if predicate is None else self.branch(self.names[predicate])
        self.do(f"store {self.typed(value)}, ptr {pointer}, align 1")
        if end:
            self.enter(end)


def _conversion(source: DType, target: DType) -> str | None:
    if is_float(source) and is_float(target):
        return "fpext" if target.itemsize > source.itemsize else "fptrunc"
    if is_float(source):
        return "fptosi" if target.kind == "i" else "fptoui"
    if is_float(target):
        return "sitofp" if source.kind == "i" else "uitofp"
    if source == BOOL or target.itemsize > source.itemsize:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if target.itemsize < source.itemsize else None
