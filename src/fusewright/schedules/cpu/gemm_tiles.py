"""The register tiles and blocks that the packed GEMMs are offered with."""

from collections.abc import Iterator
from itertools import product

from fusewright.fusion.region import Region
from fusewright.graph.requests import TileSettings
from fusewright.index import Expr, bounds, ceil_div, size_hint
from fusewright.machines.instructions import MOST_TILES, TILE
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.cpu.gemm import SHORT_ROW, GivenTileGemm, PackedGemm
from fusewright.schedules.cpu.gemm_base import even_parts
from fusewright.schedules.cpu.gemm_dot import DotGemm
from fusewright.schedules.cpu.gemm_matrix import MatrixGemm, TileGemm


def _kind(gemm: Gemm) -> type[PackedGemm]:
    """Return the schedule for the best instruction that multiplies the operands."""
    if gemm.matrix:
        return TileGemm if gemm.in_tiles else MatrixGemm
    return DotGemm if gemm.dot else PackedGemm


def register_tiles(gemm: Gemm) -> Iterator[tuple[int, int]]:
    """List each M0 and vector count that fit the registers. N0 depends on N alone, so all sizes share a packing."""
    hardware, lanes, n = gemm.hardware, gemm.lanes, size_hint(gemm.n)
    if gemm.in_tiles:
        yield from ((TILE * down, min(MOST_TILES, -(-n // TILE) or 1)) for down in range(1, MOST_TILES + 1))
        return
    rows = gemm.matrix.shape[0] if gemm.matrix else 1  # One instruction takes these, and as many vectors of weights.
    spare = 1 + (gemm.k_pack // 2 if gemm.dot and not gemm.dot.accumulates else 0)  # They hold unadded products.

    def tallest(vectors: int) -> int:
        held = rows * vectors + (hardware.multiplies_by_lane and rows == 1)  # A row's own factors may stay too.
        return min(8, (hardware.registers - rows * vectors - spare) // held * rows)

    def cost(vectors: int) -> float:
        loads_per_fma = 1 / vectors + 1 / tallest(vectors)
        # Of a symbolic number of columns, the last panel is half empty on average.
        panels = n / (vectors * lanes) + 0.5 if isinstance(gemm.n, Expr) else -(-n // (vectors * lanes))
        return panels * vectors * (max(1, loads_per_fma * hardware.cpu_costs.load_slots) + 0.05 * loads_per_fma)

    # With 16 registers a third vector leaves none to spare, so it is only for a few columns that two would not suit.
    most = 4 if hardware.registers > 16 else 3 if n < SHORT_ROW else 2
    most += n == 5 * lanes and hardware.registers > 16 and lanes >= 16  # Two panels would waste a sixth of the work.
    vectors = min(range(1, 1 + most), key=cost)
    # Cores that multiply by a lane decode few instructions beside their multiply-adds.
    lowest = 1 if size_hint(gemm.m) < 8 else min(4 + hardware.multiplies_by_lane, tallest(vectors))
    for m0 in range(rows, tallest(vectors) + 1, rows):
        if lowest <= m0 < bounds(gemm.m)[1] + rows:
            yield m0, vectors


def packed_gemms(region: Region, context: Context) -> Iterator[PackedGemm]:
    gemm, hardware = Gemm(region, context), context.hardware
    shapes = list(register_tiles(gemm))
    # A lower tile only pays where it divides M, which an open M cannot be counted on for.
    for m0, vectors in shapes if isinstance(gemm.m, int) or size_hint(gemm.m) < 8 else shapes[-1:]:
        all_tiles, all_panels = gemm.typical_tiles(m0, vectors * gemm.lanes)
        most_tiles = max(1, 2 * hardware.shared_bytes // (m0 * 4 * max(1, size_hint(gemm.k_steps))))
        # The highest blocks come first for an open number of rows, so that they win a tie.
        heights = even_parts(all_tiles) if isinstance(gemm.m, int) else [2 * all_tiles, *even_parts(all_tiles)[::-1]]
        for tiles, panels in product(heights, even_parts(all_panels)):
            if tiles <= most_tiles:
                yield _kind(gemm)(context, region, gemm, m0, vectors, tiles, panels)


def given_tile_gemms(region: Region, context: Context, tile: TileSettings) -> Iterator[GivenTileGemm]:
    gemm, hardware = Gemm(region, context), context.hardware
    m0, n0, k0 = gemm.given_tile(tile)
    width = next(n for n in (16, 8, 4, 2, 1) if n0 % n == 0 and n <= gemm.lanes)
    for tiles, panels in product(*map(even_parts, gemm.typical_tiles(m0, n0))):
        if tiles == 1 or tiles * m0 * size_hint(gemm.k) * 2 <= hardware.shared_bytes:
            yield GivenTileGemm(context, region, gemm, m0, n0 // width, tiles, panels, width, k0)


def with_whole_rows(region: Region, context: Context, gemm: Gemm, m0: int, vectors: int, tiles: int) -> PackedGemm:
    """Make a stage of a larger kernel, where a task takes all the panels."""
    panels = max(1, size_hint(ceil_div(gemm.n, vectors * gemm.lanes)))
    return _kind(gemm)(context, region, gemm, m0, vectors, tiles, panels)
