"""The fitted numbers behind the schedules' estimates. `python -m benchmarks.costs` fits them to a device's timings."""

from typing import NamedTuple


class CpuCosts(NamedTuple):
    """A slot is the time that a core takes for one multiply-add of a vector, at its peak rate."""

    load_slots: float  # Each load in a GEMM's inner loop takes this many.
    latency_slots: float  # After this many, a multiply-add's result can be added to again.
    step_slots: float  # The inner loop's own instructions take this many in each step along K.
    store_slots: float  # Each vector of a finished register tile takes this many.
    tile_slots: float  # Beginning and ending a register tile takes this many.
    sparse_fma_slots: float  # This multiply-add loads its own weights.
    sparse_fetch_slots: float  # The first row to need a vector of weights waits so long.
    sparse_mark_slots: float  # Noting the zeros in one vector takes this many.
    gemv_fma_slots: float  # This multiply-add has its lanes along K.
    gemv_sum_slots: float  # Adding up the lanes of one accumulator takes this many.
    gemv_dequantize_slots: float  # Each vector of block-quantized weights takes this many.
    gemv_restart_slots: float  # The prefetcher takes so long to start anew in a row.
    task_seconds: float  # Claiming a task from the pool takes so long.
    chain_element_seconds: float  # Each element of each stage of a chain takes so long.
    chain_spill_factor: float  # A chain slows down by this when its rows overflow the core's cache.


class GemmCosts(NamedTuple):
    """What one kind of GEMM takes on a GPU, in nanoseconds of one SM."""

    mma_ns: float  # A warp's multiplying instruction takes so long.
    lhs_load_ns: float  # A load is one request to the first-level cache.
    rhs_load_ns: float
    lhs_byte_ns: float  # The bytes come from the second-level cache.
    rhs_byte_ns: float
    epilogue_ns: float  # Each instruction on each result takes so long.
    split_k_byte_ns: float  # These bytes are the partial sums that split-K exchanges.
    round_trip_ns: float  # The trip is to memory and back.
    serial_ns: float  # An instruction takes so long if its warp has to wait for it.
    serial_epilogue_ns: float
    latency_ns: float  # A workgroup that has nothing to do takes so long.
    launch_ns: float  # It runs from the end of one kernel until the next is under way.


class PersistentGemmCosts(NamedTuple):
    product_ns: float  # This is for each result of a tile, in one step along K.
    line_ns: float  # A row of a step's operands takes so long to fetch.
    copying_factor: float  # It takes so much longer without the TMA unit.
    step_ns: float
    alone_factor: float  # In ping-pong, one warpgroup has to keep the tensor cores busy.
    instruction_ns: float  # This and the next are for each of a thread's results in the epilogue.
    byte_ns: float
    cramped_ns: float  # An epilogue with few registers to spare waits for its loads.
    tile_ns: float
    launch_ns: float
    cluster_ns: float


class PersistentAttentionCosts(NamedTuple):
    """They are for one consumer, which has 64 queries."""

    product_ns: float  # This is for each key and feature.
    score_ns: float  # This and the next are for each key.
    masked_score_ns: float
    step_ns: float
    alone_factor: float  # A consumer cannot overlap all of its own work.
    column_ns: float
    launch_ns: float


class ChainCosts(NamedTuple):
    """What a row reduction adds to a chain on a GPU."""

    shuffle_seconds: float  # A row's partial results are combined with shuffles.
    exchange_seconds: float  # They are combined through shared memory.
    element_seconds: float  # Each element that a thread takes adds this.
    crowding_factor: float  # A chain slows down by this when its workgroups take turns on an SM.


class ClusterCosts(NamedTuple):
    """What a cluster reduction takes beyond a plain copy, as a share of the copy's time."""

    short_run: float  # This applies when only 32 bytes lie together.
    row_exchange: float  # This is for 32 values a thread, with the lanes along a row.
    column_exchange: float  # This is for 32 values a thread, with the lanes across the rows.
    scalar: float  # This applies when loads take a single element.


class GpuCosts(NamedTuple):
    simt_gemm: GemmCosts
    shared_gemm: GemmCosts
    mma_gemm: GemmCosts
    wgmma_gemm: GemmCosts
    persistent_gemm: PersistentGemmCosts
    mma_attention: GemmCosts
    wgmma_attention: GemmCosts
    persistent_attention: PersistentAttentionCosts
    chain: ChainCosts
    cluster: ClusterCosts
