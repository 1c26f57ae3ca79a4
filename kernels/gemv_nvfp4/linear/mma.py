"""The fused linear kernel: a tile for each block or cluster, and the sum of its parts."""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ....runtime.device import TYPICAL_DEVICES, WARP
from ...primitives import memory, overlap, shared
from ...primitives.ptx import as_bits, divide, example_geometry, minimum, read_again
from . import results
from .config import KernelConfig
from .geometry import Geometry
from .staging import Rows, Sources
from .tile import Cursor, Place, TileProduct


class Addresses(NamedTuple):
    x: Int64
    data: Int64
    scales: Int64
    global_scale: Int64
    bias: Int64  # 0 if there is none.
    out: Int64


class Tile(NamedTuple):
    row: Uint32
    rows: Uint32
    token: Uint32
    tokens: Uint32
    rank: Uint32  # In the cluster.


def _rows(base: Int64, stride: Int64, first: Uint32, count: Uint32, skipped: Int32) -> Rows:
    return Rows(memory.advance(base, first, Uint32(stride)) + Int64(skipped), Uint32(stride), count)


class Linear:
    def __init__(self, arch: str, config: KernelConfig, dtype: str, aligned: bool) -> None:
        self.arch, self.config, self.dtype = arch, config, dtype
        # Registers are rationed only where that is known not to spill.
        rationed = aligned and arch == "sm_90a"
        self.resident_blocks = config.resident_blocks(TYPICAL_DEVICES[arch].shared_bytes) if rationed else 1
        self.product = TileProduct(arch, config, dtype, aligned)

    def locate(self, at: Addresses, geometry: Geometry, block: Uint32) -> tuple[Tile, Sources]:
        config = self.config
        index, rank = block // config.split_k, block % config.split_k
        # Tiles that share weights are neighbours, so that all but one find them in L2.
        row_tile = divide(index, geometry.token_tiles_multiplier, geometry.token_tiles_shift)
        row, token = row_tile * config.rows, (index - row_tile * Uint32(geometry.token_tiles)) * config.tokens
        rows = minimum(Uint32(geometry.n) - row, config.rows)
        tokens = minimum(Uint32(geometry.tokens) - token, config.tokens)
        k = Int32(rank) * Int32(geometry.slice_k)
        if config.wgmma:
            start = at.x + Int64(token // config.tokens) * geometry.x_row
            x = Rows(memory.advance(start, Uint32(k), 2 * config.tokens), Uint32(0), tokens)
        else:
            x = _rows(at.x, geometry.x_row, token, tokens, k * 2)
        return Tile(row, rows, token, tokens, rank), Sources(
            _rows(at.data, geometry.data_row, row, rows, k >> 1),
            _rows(at.scales, geometry.scales_row, row, rows, k >> 4),
            x,
            cutlass.min(Int32(geometry.k) - k, Int32(geometry.slice_k)),
        )

    @cute.jit
    def stage_factors(
        self, thread: Uint32, at: Addresses, geometry: Geometry, tile: Tile, table: Uint32
    ) -> None:
        """Fetches each row's global scale and bias now, so that the end doesn't wait for them."""
        if thread < tile.rows:
            row = Int64(tile.row + thread)
            scale = memory.load(at.global_scale + row * geometry.global_scale_row, 4)[0]
            bias = memory.load(at.bias + row * geometry.bias_row, 2, where=at.bias != 0)[0]
            results.keep_factors(table + 8 * thread, scale, bias, self.dtype)

    def keep_parts(self, place: Place, sums: list[Float32], ring: Uint32) -> None:
        """In place of the stages, as [turn][token][row]."""
        config, first = self.config, 2 * place.lane
        self.product.math_barrier()
        at = ring + (place.turn * config.tokens + first) * config.sum_pitch + 4 * place.row
        for token, rows in self.product.pairs(sums).items():
            for row, pair in rows.items():
                target, wanted = at + (token * config.sum_pitch + 4 * row), first + token < config.tokens
                shared.store(target, [*map(as_bits, pair)], where=wanted)

    @cute.jit
    def store(self, at: Addresses, geometry: Geometry, ring: Uint32) -> None:
        config = self.config
        # Worked out anew, so that the main loop has their registers.
        thread, (tile, _) = read_again("%tid.x"), self.locate(at, geometry, read_again("%ctaid.x"))
        quads = config.rows // 4
        # The blocks of a cluster take turns, a warp at a time.
        first = (thread // WARP * config.split_k + tile.rank) * WARP + thread % WARP
        for index in cutlass.range(
            Int32(first), Int32(tile.tokens * quads), config.math_threads * config.split_k, unroll=1
        ):
            token, row = Uint32(index) // quads, Uint32(index) % quads * 4
            sums = results.totals(ring + token * config.sum_pitch + 4 * row, config.k_warps, config)
            values = results.scaled(sums, ring + config.factors_offset + 8 * row, self.dtype)
            target = (
                at.out
                + Int64(tile.token + token) * geometry.out_token
                + Int64(tile.row + row) * geometry.out_row
            )
            results.store(target, values, self.dtype, row, tile.rows, geometry.out_row)

    @cute.kernel
    def linear_nvfp4(self, at: Addresses, geometry: Geometry) -> None:
        config = self.config
        thread, block = Uint32(cute.arch.thread_idx()[0]), Uint32(cute.arch.block_idx()[0])
        ring = shared.dynamic_base()
        tile, sources = self.locate(at, geometry, block)
        if cutlass.const_expr(overlap.supported(self.arch)):
            if block < Uint32(geometry.prefetch_blocks):
                self.product.prefetch(thread, sources, cutlass.min(sources.k, Int32(geometry.prefetch_k)))
        self.product.init(thread, ring)
        warp = Uint32(cute.arch.make_warp_uniform(Int32(thread // WARP)))
        if warp < config.math_threads // WARP:
            overlap.await_inputs(self.arch)
            overlap.release_next(self.arch)
            self.stage_factors(thread, at, geometry, tile, ring + config.factors_offset)
            place = self.product.place(thread, warp)
            self.keep_parts(place, self.product.multiply(place, sources, ring, Cursor.first())[0], ring)
            if cutlass.const_expr(config.split_k == 1):
                self.product.math_barrier()
            else:
                shared.cluster_barrier()
            self.store(at, geometry, ring)
        else:
            self.product.copy(thread - config.math_threads, sources, ring, Cursor.first())
            self.product.finish_copies()
            if cutlass.const_expr(config.split_k > 1):
                shared.cluster_barrier()
        # A block's shared memory must outlive the others' reads of it.
        if cutlass.const_expr(config.split_k > 1):
            shared.cluster_barrier()

    @cute.jit
    def launch(
        self,
        x: Int64,
        data: Int64,
        scales: Int64,
        global_scale: Int64,
        bias: Int64,
        out: Int64,
        geometry: Geometry,
        stream: CUstream,
    ) -> None:
        config = self.config
        self.linear_nvfp4(Addresses(x, data, scales, global_scale, bias, out), geometry).launch(
            grid=[geometry.tiles * config.split_k],
            block=[config.threads],
            cluster=[config.split_k, 1, 1] if cutlass.const_expr(config.split_k > 1) else None,
            smem=config.shared_bytes,
            min_blocks_per_mp=self.resident_blocks,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=overlap.supported(self.arch),
        )


def build(arch: str, config: KernelConfig, dtype: str, aligned: bool) -> tuple[Any, tuple[Any, ...]]:
    addresses = [Int64(0) for _ in Addresses._fields]
    return Linear(arch, config, dtype, aligned).launch, (*addresses, example_geometry(Geometry))
