"""The experts' kernel. A block takes one tile after another, and its copying warps run on into the next.

For "combined", the blocks of a cluster add up each token's results in a fixed order.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ....runtime.device import TYPICAL_DEVICES, WARP, blocks_by_shared_memory
from ...primitives import memory, overlap, shared
from ...primitives.ptx import as_float, example_geometry
from ..linear import results
from ..linear.config import MAX_SPLIT
from ..linear.tile import Cursor, TileProduct
from .config import Product
from .ends import End
from .geometry import Geometry
from .tiles import Addresses, Tiles


class Grouped:
    def __init__(self, arch: str, product: Product) -> None:
        self.arch, self.p, self.config = arch, product, product.config
        sparse = product.routed or product.config.tokens <= 8
        self.loop = TileProduct(arch, product.config, product.dtype, product.aligned, sparse)
        self.tiles, self.combines = Tiles(arch, product), product.end == "combined"
        self.scheduler, self.end = self.tiles.scheduler, End(self.tiles, self.loop)
        # Registers are rationed only where that is known not to spill.
        self.resident_blocks = 1
        if product.aligned and arch == "sm_90a":
            fitting = blocks_by_shared_memory(product.totals_offset, TYPICAL_DEVICES[arch].shared_bytes)
            self.resident_blocks = min(fitting, product.blocks_by_registers)

    @cute.jit
    def multiply(self, thread: Uint32, warp: Uint32, block: Uint32, at: Addresses, g: Geometry) -> None:
        place, cursor = self.loop.place(thread, warp), Cursor.first()
        first, stop, step = self.tiles.turns(block, g)
        for turn in cutlass.range(first, stop, step, unroll=1):
            tile = self.tiles.tile(block, Uint32(turn), g)
            factors = self.end.fetch_factors(place, at, tile, g)
            sums, cursor = self.loop.multiply(
                place, self.tiles.sources(at, tile, g), shared.dynamic_base(), cursor
            )
            self.end.hand_over(thread, place, sums)
            if place.turn == 0:
                self.end.finish(thread, place, at, tile, sums, factors, g)

    @cute.jit
    def copy(self, thread: Uint32, block: Uint32, at: Addresses, g: Geometry) -> None:
        cursor = Cursor.first()
        first, stop, step = self.tiles.turns(block, g)
        for turn in cutlass.range(first, stop, step, unroll=1):
            sources = self.tiles.sources(at, self.tiles.tile(block, Uint32(turn), g), g)
            cursor = self.loop.copy(thread, sources, shared.dynamic_base(), cursor)
        self.loop.finish_copies()

    @cute.jit
    def start_combining(self, thread: Uint32, block: Uint32, at: Addresses, g: Geometry) -> None:
        totals = shared.dynamic_base() + self.p.totals_offset
        for byte in cutlass.range(
            Int32(16 * thread), Int32(g.tokens) * self.config.sum_pitch, 16 * self.config.threads, unroll=1
        ):
            shared.store(totals + Uint32(byte), [Uint32(0)] * 4)
        self.scheduler.build(thread, at.indices, at.terms, g)

    def _total(self, at: Uint32, g: Geometry) -> list[Float32]:
        """Of four rows, over the cluster's blocks in their order."""
        if not self.tiles.clustered:
            return [*map(as_float, shared.load(at, 16))]
        ranks = map(Uint32, range(MAX_SPLIT))
        parts = [shared.load(at, 16, cluster_rank=rank, where=rank < Uint32(g.split)) for rank in ranks]
        return [sum(map(as_float, rest), as_float(first)) for first, *rest in zip(*parts, strict=True)]

    @cute.jit
    def store_totals(self, thread: Uint32, block: Uint32, at: Addresses, g: Geometry) -> None:
        config, quads = self.config, self.config.rows // 4
        if cutlass.const_expr(self.tiles.clustered):
            shared.cluster_barrier()
        else:
            cute.arch.barrier()
        row_tile, rank = self.tiles.cluster(block)
        first_row, rows = self.tiles.own_rows(row_tile, g)
        # The blocks of a cluster take turns, a warp at a time.
        first = Int32((thread // WARP * Uint32(g.split) + rank) * WARP + thread % WARP)
        for index in cutlass.range(first, Int32(g.tokens) * quads, config.threads * Int32(g.split), unroll=1):
            token, row = Uint32(index) // quads, Uint32(index) % quads * 4
            total = shared.dynamic_base() + self.p.totals_offset + token * config.sum_pitch + 4 * row
            target = at.out + Int64(token) * g.out_token + Int64(first_row + row) * g.out_row
            results.store(target, self._total(total, g), self.p.dtype, row, rows, g.out_row)
        # A block's shared memory must outlive the others' reads of it.
        if cutlass.const_expr(self.tiles.clustered):
            shared.cluster_barrier()

    @cute.kernel
    def experts_nvfp4(self, at: Addresses, g: Geometry) -> None:
        thread, block = Uint32(cute.arch.thread_idx()[0]), Uint32(cute.arch.block_idx()[0])
        if cutlass.const_expr(not self.combines):
            # By one warp, since L2 serves the requests for a line one by one.
            asks = (block == 0) & (thread < WARP)
            memory.prefetch_line(at.indices, asks)
            memory.prefetch_line(at.terms, asks & (at.terms != 0))
        self.scheduler.clear(thread, g)
        self.loop.init(thread, shared.dynamic_base())
        if cutlass.const_expr(self.combines):
            # The kernel before is the gated one, which has itself waited for the routing.
            self.start_combining(thread, block, at, g)
        overlap.await_inputs(self.arch)
        overlap.release_next(self.arch)
        if cutlass.const_expr(not self.combines):
            self.scheduler.build(thread, at.indices, at.terms, g)
        warp = Uint32(cute.arch.make_warp_uniform(Int32(thread // WARP)))
        if warp < self.config.math_threads // WARP:
            self.multiply(thread, warp, block, at, g)
        else:
            self.copy(thread - self.config.math_threads, block, at, g)
        if cutlass.const_expr(self.combines):
            self.store_totals(thread, block, at, g)

    @cute.jit
    def launch(
        self,
        x: Int64,
        data: Int64,
        scales: Int64,
        global_scale: Int64,
        indices: Int64,
        terms: Int64,
        out: Int64,
        g: Geometry,
        stream: CUstream,
    ) -> None:
        config = self.config
        at = Addresses(x, data, scales, global_scale, indices, terms, out)
        self.experts_nvfp4(at, g).launch(
            grid=[g.blocks],
            block=[config.threads],
            cluster=[Int32(g.split), 1, 1] if cutlass.const_expr(self.tiles.clustered) else None,
            smem=Int32(g.shared_bytes),
            min_blocks_per_mp=self.resident_blocks,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=overlap.supported(self.arch),
        )


def build(arch: str, product: Product) -> tuple[Any, tuple[Any, ...]]:
    return Grouped(arch, product).launch, (*[Int64(0) for _ in Addresses._fields], example_geometry(Geometry))
