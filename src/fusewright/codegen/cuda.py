"""CUDA C without headers, and its compilation by NVRTC, which needs no GPU."""

from collections.abc import Sequence
from typing import Any

from fusewright import dtypes as t
from fusewright.codegen.c import Dialect
from fusewright.codegen.opencl import TYPES as OPENCL_TYPES
from fusewright.errors import DeviceError
from fusewright.kernel import ops
from fusewright.kernel.ops import Op

TYPES = t.ByType(
    {
        **OPENCL_TYPES,
        t.BOOL: "bool",
        t.I8: "signed char",
        t.F8: "uchar",
        t.I64: "long long",
        t.U64: "unsigned long long",
    }
)

PRELUDE = r"""typedef unsigned char uchar; typedef unsigned short ushort; typedef unsigned uint;
#define INLINE static __device__ __forceinline__
template <class To, class From> INLINE To as(From x) { union { From from; To to; } u; u.from = x; return u.to; }
INLINE float from_half(ushort h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
INLINE ushort to_half(float x) { ushort h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
#define PACK(name, type) INLINE uint name(float low, float high) { \
  uint x; asm("cvt.rn." type ".f32 %0, %1, %2;" : "=r"(x) : "f"(high), "f"(low)); return x; }
PACK(pack_float16, "f16x2") PACK(pack_bfloat16, "bf16x2")
INLINE uint pack_float8_e4m3fn(float a, float b, float c, float d) {
  uint x; asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
    "mov.b32 %0, {l, h}; }" : "=r"(x) : "f"(a), "f"(b), "f"(c), "f"(d)); return x;
}
INLINE float exp2_quick(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE uint half_fma(uint a, uint b, uint c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); return a;
}
INLINE float greaterf(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float lesserf(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE uint shared_address(const void* p) { return (uint)__cvta_generic_to_shared(p); }
INLINE void copy16(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
    :: "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0));
}
// Describes rows of 128 bytes in the 128-byte swizzle: the address, and 1024 bytes from one 8 rows to the next.
INLINE unsigned long long descriptor(const void* p) {
  return 0x4000004000010000ull | (shared_address(p) & 0x3ffff) >> 4;
}
struct __align__(64) TensorMap { unsigned long long opaque[16]; };
#define MBARRIER(text, offset, operand) asm volatile(text :: "r"(shared_address(shared + offset)), "r"((uint)operand) \
  : "memory")
INLINE uint in_cluster(int rank, uchar* p) {
  uint address; asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(p)), "r"(rank));
  return address;
}
#define SEND(kind, data, ...) asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." kind \
  " [%0], " data ", [%1];" :: "r"(in_cluster(rank, to)), "r"(in_cluster(rank, mbarrier)), __VA_ARGS__ : "memory")
INLINE void cluster_store(int rank, uchar* to, uchar* mbarrier, uint a) { SEND("b32", "%2", "r"(a)); }
INLINE void cluster_store(int rank, uchar* to, uchar* mbarrier, uint a, uint b, uint c, uint d) {
  SEND("v4.b32", "{%2, %3, %4, %5}", "r"(a), "r"(b), "r"(c), "r"(d));
}
INLINE void mbarrier_wait(uchar* mbarrier, uint parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
    :: "r"(shared_address(mbarrier)), "r"(parity) : "memory");
}
#if __CUDA_ARCH__ >= 800
#define MMA(k, type, c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) asm("mma.sync.aligned.m16n8k" k ".row.col.f32." \
  type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
  : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
#define mma_int8(c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 " \
  "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
  : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
#else  // The instructions of sm_75 take half of the depth, and for bytes also half of the rows.
#define HALF(c0, c1, c2, c3, a0, a1, b) asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 " \
  "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
  : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a0), "r"(a1), "r"(b))
#define QUARTER(c0, c1, a, b) asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
  : "+r"(c0), "+r"(c1) : "r"(a), "r"(b))
#define MMA(k, type, c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) \
  HALF(c0, c1, c2, c3, a0, a1, b0); HALF(c0, c1, c2, c3, a2, a3, b1)
#define mma_int8(c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) \
  QUARTER(c0, c1, a0, b0); QUARTER(c2, c3, a1, b0); QUARTER(c0, c1, a2, b1); QUARTER(c2, c3, a3, b1)
#endif
#define mma_float16(...) MMA("16", "f16", __VA_ARGS__)
#define mma_bfloat16(...) MMA("16", "bf16", __VA_ARGS__)
#define mma_float8(...) MMA("32", "e4m3", __VA_ARGS__)
"""


def _wgmma(op: ops.Wgmma | ops.WgmmaWait, accumulator: t.DType, arguments: Sequence[list[str]]) -> str:
    """Every accumulator is an operand of the wait too, so that the compiler reads none of them before it."""
    count, floats = len(arguments[0]), accumulator == t.F32
    access = "+" if isinstance(op, ops.WgmmaWait) or op.accumulates else "="
    outputs = ", ".join(f'"{access}{"f" if floats else "r"}"({name})' for name in arguments[0])
    if isinstance(op, ops.WgmmaWait):
        return f'asm volatile("wgmma.wait_group.sync.aligned {op.pending};" : {outputs} :: "memory");'
    _, a, (b,) = arguments
    inputs: list[str] = []

    def described(offset: str, skip: int) -> str:
        """`skip` counts 16 bytes."""
        inputs.append(f'"l"(descriptor(shared + {offset}) + {skip})')
        return f"%{count + len(inputs) - 1}"

    def held(words: Sequence[str]) -> str:
        inputs.extend(f'"r"({word})' for word in words)
        return _listed(count + len(inputs) - len(words), len(words))

    # The numbers say: accumulate, negate neither operand, and whether each tile is transposed.
    if len(a) == 1:
        rest = ", 1, 1" * floats + ", 0, 0" * (op.instruction.shape[2] == 16)
        lines = range(0, 2 * op.steps, 2)
        steps = [f"{described(a[0], i)}, {described(b, i)}, {int(op.accumulates or i > 0)}{rest}" for i in lines]
    else:
        pitch = 32 * len(a) - 1 << 16  # This field says how far the tile of the next 64 columns is.
        steps = [f"{held(a[i : i + 4])}, {described(b, 32 * i + pitch)}, 1, 1, 1, 1" for i in range(0, len(a), 4)]
    kind = f"k{op.instruction.shape[2]}.{op.instruction.spelling}"
    batch = "".join(f"wgmma.mma_async.sync.aligned.m64n{2 * count}{kind} {_listed(0, count)}, {x}; " for x in steps)
    text = f"wgmma.fence.sync.aligned; {batch}wgmma.commit_group.sync.aligned;"
    return f'asm volatile("{text}" : {outputs} : {", ".join(inputs)} : "memory");'


def _tensor_copy(op: ops.TensorCopy, to: str, tensor_map: str, mbarrier: str, coordinates: list[str]) -> str:
    rank = len(op.tensor_map.extents)
    inputs = [f'"r"(shared_address({to}))', f'"r"(shared_address(shared + {mbarrier}))', f'"l"(&{tensor_map})']
    inputs += [f'"r"({x})' for x in coordinates[:rank]] + [f'"h"((ushort){x})' for x in coordinates[rank:]]
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{'.im2col' * bool(op.tensor_map.windows)}"
    name += ".mbarrier::complete_tx::bytes" + ".multicast::cluster" * (op.receivers > 1)
    operands = f"[%0], [%2, {_listed(3, rank)}], [%1]" + f", {_listed(3 + rank, 2)}" * bool(op.tensor_map.windows)
    if op.receivers > 1:
        operands += f", %{len(inputs)}"
        inputs.append(f'"h"((ushort){2**op.receivers - 1})')
    return f'asm volatile("{name} {operands};" :: {", ".join(inputs)} : "memory");'


def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


CUDA = Dialect(
    prelude=PRELUDE,
    types=TYPES,
    header='extern "C" __global__ __launch_bounds__({threads}, {occupancy}){cluster}\nvoid {name}({parameters})',
    shared_memory="extern __shared__ __align__(1024) uchar shared[];  // {size} bytes",
    spaces=("", ""),
    read_only="",  # __restrict__ would let NVRTC load an activation before its producer has ended.
    float_suffix="f",
    reinterpret=lambda value, source, target: f"as<{TYPES[target]}, {TYPES[source]}>({value})",
    statements={
        Op.WORKGROUP: "blockIdx.x",
        Op.THREAD: "threadIdx.x",
        ops.Loop: "#pragma unroll 1",
        Op.BARRIER: "__syncthreads();",
        ops.Shuffle: "__shfl_xor_sync(0xffffffffu, {0}, {op.xor})",
        Op.EXP2: "exp2_quick({0})",
        Op.RECIPROCAL: "reciprocal({0})",
        Op.HALF_FMA: "half_fma({0}, {1}, {2})",
        Op.PACK: "pack_{0}({1})",
        ops.AsyncCopy: "copy16({0}, {1}, {2});",
        Op.COPY_COMMIT: 'asm volatile("cp.async.commit_group;");',
        ops.CopyWait: 'asm volatile("cp.async.wait_group {op.pending};" ::: "memory");',
        ops.Prefetch: 'asm volatile("prefetch.global.L2 [%0];" :: "l"{0});',
        Op.DEPENDENT_LAUNCH_WAIT: 'asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;"'
        ' ::: "memory");',
        Op.LAUNCH_DEPENDENTS: 'asm volatile("griddepcontrol.launch_dependents;");',
        ops.SetRegisters: 'asm volatile("setmaxnreg.{op.change}.sync.aligned.u32 {op.count};");',
        Op.UNIFORM: "__shfl_sync(0xffffffffu, {0}, 0)",
        Op.PROXY_FENCE: 'asm volatile("fence.proxy.async.shared::cta;" ::: "memory");',
        Op.EXIT: "return;",
        Op.MBARRIER_INIT: 'MBARRIER("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;",'
        " {0}, {1});",
        Op.MBARRIER_ARRIVE: 'MBARRIER("mbarrier.arrive.shared::cta.b64 _, [%0];", {0}, 0);',
        Op.MBARRIER_ARRIVE_IN_CLUSTER: 'asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"'
        ' :: "r"(in_cluster({1}, shared + {0})) : "memory");',
        Op.MBARRIER_ARRIVE_WITH_COPIES: 'MBARRIER("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", {0}, 0);',
        Op.MBARRIER_EXPECT: 'MBARRIER("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", {0}, {1});',
        Op.MBARRIER_WAIT: "mbarrier_wait(shared + {0}, {1});",
        Op.CLUSTER_ARRIVE: 'asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");',
        Op.CLUSTER_BARRIER: 'asm volatile("barrier.cluster.wait.aligned;" ::: "memory");',
        Op.CLUSTER_STORE: "cluster_store({0}, shared + {1}, shared + {2}, {3});",
    },
    native_vectors=False,
    cluster=" __cluster_dims__({0}, 1, 1)",
    tensor_copy=_tensor_copy,
    wgmma=_wgmma,
)


def _nvrtc(name: str, *arguments: Any) -> Any:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, f"nvrtc{name}")(*arguments)
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"NVRTC is missing ({error}); install it with: pip install 'fusewright[cuda]'") from None
    if status and name != "CompileProgram":
        raise DeviceError(f"NVRTC failed in {name}: {status.name}")
    return status if name == "CompileProgram" else results[0] if len(results) == 1 else results


def compiler_version() -> str:
    return f"NVRTC {_nvrtc('Version')}"


def compile_source(source: str, capability: int) -> bytes:
    """Return machine code for one compute capability (90 for 9.0), or PTX for a GPU newer than NVRTC."""
    known = _nvrtc("GetSupportedArchs")
    if capability < min(known):
        raise DeviceError(f"{compiler_version()} cannot compile for sm_{capability}; use device='opencl'")
    kind, target = ("CUBIN", f"sm_{capability}") if capability in known else ("PTX", f"compute_{max(known)}")
    target += "a" * (capability == 90)  # This variant has wgmma.
    program = _nvrtc("CreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        # Products and sums fuse only where a kernel says so, which keeps results the same on every device.
        options = [f"-arch={target}".encode(), b"-fmad=false", b"-minimal", b"-w"]
        failed = _nvrtc("CompileProgram", program, len(options), options)
        kind = "ProgramLog" if failed else kind
        result = bytearray(_nvrtc(f"Get{kind}Size", program))
        _nvrtc(f"Get{kind}", program, result)
        if failed:
            raise DeviceError(f"NVRTC rejected a kernel:\n{result.decode(errors='replace')}")
        return bytes(result)
    finally:
        _nvrtc("DestroyProgram", program)
