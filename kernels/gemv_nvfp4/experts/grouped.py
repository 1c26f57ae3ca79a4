"""The experts' kernel. A block takes one tile after another, and its copying warps run on into the next.

For "rows" and "gated", the blocks take turns at all tiles. For "combined", a cluster has some rows of every
expert. Its blocks take turns at the tasks, and add up each token's results in a fixed order.
"""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ....runtime.device import TYPICAL_DEVICES, WARP, blocks_by_shared_memory
from ...primitives import activation, floats, memory, overlap, shared
from ...primitives.ptx import as_bits, as_float, divisor_count, example_geometry, minimum, split_index
from ..linear import results
from ..linear.arrange import first_tile
from ..linear.staging import AnyRows, Halves, Listed, Rows, Sources
from ..linear.tile import Cursor, TileProduct
from . import schedule
from .config import Product
from .geometry import Geometry


class Addresses(NamedTuple):
    x: Int64
    data: Int64
    scales: Int64
    global_scale: Int64
    indices: Int64
    # The bias or, for "combined", the routing's weights. 0 if there is none.
    terms: Int64
    out: Int64


class Tile(NamedTuple):
    expert: Uint32
    # Of the result.
    row: Uint32
    rows: Uint32
    # Among the grouped rows.
    token: Uint32
    tokens: Uint32
    arranged: Uint32


class Grouped:
    def __init__(self, arch: str, product: Product) -> None:
        self.arch, self.p, self.config = arch, product, product.config
        self.loop = TileProduct(arch, product.config, product.dtype, product.aligned)
        self.scheduler, self.combines = schedule.Scheduler(product), product.end == "combined"
        # Registers are rationed only where that is known not to spill.
        self.resident_blocks = 1
        if product.aligned and arch == "sm_90a":
            fitting = blocks_by_shared_memory(product.totals_offset, TYPICAL_DEVICES[arch].shared_bytes)
            self.resident_blocks = min(fitting, product.blocks_by_registers)

    def turns(self, block: Uint32, g: Geometry) -> tuple[Int32, Int32, Int32]:
        """The range of what `tile` takes."""
        if self.combines:
            return (
                Int32(block % self.config.split_k),
                Int32(schedule.task_count(g)),
                Int32(self.config.split_k),
            )
        return Int32(block), Int32(schedule.task_count(g) * divisor_count(g.row_tiles)), Int32(g.blocks)

    def own_rows(self, row_tile: Uint32, g: Geometry) -> tuple[Uint32, Uint32]:
        row, rows = row_tile * self.p.tile_rows, self.p.tile_rows
        if self.p.end == "gated":
            # The last tile overlaps the one before, so that both of its halves are whole.
            return minimum(row, Uint32(g.n) - rows), Uint32(rows)
        return row, minimum(Uint32(g.n) - row, rows)

    def tile(self, block: Uint32, turn: Uint32, g: Geometry) -> Tile:
        group = schedule.group_of(turn if self.combines else split_index(turn, g.row_tiles)[0], g)
        if self.combines:
            row_tile, number = block // self.config.split_k, turn - group.task
        else:
            # Tiles that share weights are neighbours, so that all but one find them in L2.
            within = turn - group.task * divisor_count(g.row_tiles)
            row_tile, number = within // group.tasks, within % group.tasks
        token, size = group.row + number * self.config.tokens, self.config.tokens
        arranged = first_tile(group.row, group.expert, size) + number
        return Tile(
            group.expert, *self.own_rows(row_tile, g), token, minimum(group.stop - token, size), arranged
        )

    def _weights(self, base: Int64, expert_step: Int64, row_step: Int64, tile: Tile, g: Geometry) -> AnyRows:
        start = memory.advance(base + Int64(tile.expert) * expert_step, tile.row, Uint32(row_step))
        if self.p.end == "gated":
            return Halves(start, Uint32(row_step), 2 * tile.rows, (g.n - self.p.tile_rows) * row_step)
        return Rows(start, Uint32(row_step), tile.rows)

    def sources(self, at: Addresses, tile: Tile, g: Geometry) -> Sources:
        x: AnyRows
        if self.config.wgmma:
            x = Rows(at.x + Int64(tile.arranged) * g.x_row, Uint32(0), tile.tokens)
        elif self.p.routed and not self.combines:
            x = Listed(at.x, Uint32(g.x_row), tile.tokens, schedule.tables(g).tokens + 4 * tile.token)
        else:
            x = Rows(memory.advance(at.x, tile.token, Uint32(g.x_row)), Uint32(g.x_row), tile.tokens)
        data = self._weights(at.data, g.data_expert, g.data_row, tile, g)
        return Sources(data, self._weights(at.scales, g.scales_expert, g.scales_row, tile, g), x, Int32(g.k))

    def fetch_factors(self, thread: Uint32, at: Addresses, tile: Tile, g: Geometry) -> tuple[Uint32, Uint32]:
        """The global scale and the bias of the tile's row `thread`."""
        expert, row, wanted = Int64(tile.expert), Int64(tile.row + thread), thread < tile.rows
        if self.p.end == "gated":
            half = self.p.tile_rows
            row, wanted = Int64(tile.row + thread % half) + Int64(thread // half) * g.n, thread < 2 * half
        scale = at.global_scale + expert * g.global_scale_expert + row * g.global_scale_row
        bias = Uint32(0)
        if self.p.end == "rows":
            address = at.terms + expert * g.term_outer + row * g.term_inner
            bias = memory.load(address, 2, where=wanted & (at.terms != 0))[0]
        return memory.load(scale, 4, where=wanted)[0], bias

    def _results(self, ring: Uint32, token: Uint32, row: Uint32) -> list[Float32]:
        config, parts = self.config, ring + self.p.parts_offset + token * self.config.sum_pitch + 4 * row
        sums = results.add_parts([Float32(0.0)] * 4, parts, config.k_warps, config, None)
        return results.scaled(sums, ring + config.factors_offset + 8 * row, self.p.dtype)

    def _store(
        self,
        at: Addresses,
        values: list[Float32],
        token: Uint32,
        row: Uint32,
        span: tuple[Uint32, Uint32],
        g: Geometry,
    ) -> None:
        target = at.out + Int64(token) * g.out_token + Int64(span[0] + row) * g.out_row
        results.store(target, values, self.p.dtype, row, span[1], g.out_row)

    def finish(self, at: Addresses, ring: Uint32, tile: Tile, index: Uint32, g: Geometry) -> None:
        """Four rows of one token."""
        quads = self.p.tile_rows // 4
        token, row = index // quads, index % quads * 4
        values = self._results(ring, token, row)
        if self.p.end == "gated":
            ups = self._results(ring, token, row + self.p.tile_rows)
            values = [
                activation.activate(gate, self.p.activation) * up
                for gate, up in zip(values, ups, strict=True)
            ]
        if not self.combines:
            self._store(at, values, tile.token + token, row, (tile.row, tile.rows), g)
            return
        tables, entry = schedule.tables(g), 4 * (tile.token + token)
        total = (
            ring
            + self.p.totals_offset
            + schedule.word(tables.tokens + entry) * self.config.sum_pitch
            + 4 * row
        )
        weight, before = (
            as_float(schedule.word(tables.weights + entry)),
            map(as_float, shared.load(total, 16)),
        )
        shared.store(total, [as_bits(floats.fma(weight, *pair)) for pair in zip(values, before, strict=True)])

    @cute.jit
    def multiply(self, thread: Uint32, warp: Uint32, block: Uint32, at: Addresses, g: Geometry) -> None:
        config, ring, cursor = self.config, shared.dynamic_base(), Cursor.first()
        first, stop, step = self.turns(block, g)
        for turn in cutlass.range(first, stop, step, unroll=1):
            tile = self.tile(block, Uint32(turn), g)
            scale, bias = self.fetch_factors(thread, at, tile, g)
            sources = self.sources(at, tile, g)
            cursor = self.loop.multiply(thread, warp, sources, ring, cursor, ring + self.p.parts_offset)
            if thread < config.rows:
                results.keep_factors(ring + config.factors_offset + 8 * thread, scale, bias, self.p.dtype)
            self.loop.math_barrier()
            count = Int32(tile.tokens * (self.p.tile_rows // 4))
            for index in cutlass.range(Int32(thread), count, config.math_threads, unroll=1):
                self.finish(at, ring, tile, Uint32(index), g)

    @cute.jit
    def copy(self, thread: Uint32, block: Uint32, at: Addresses, g: Geometry) -> None:
        cursor = Cursor.first()
        first, stop, step = self.turns(block, g)
        for turn in cutlass.range(first, stop, step, unroll=1):
            sources = self.sources(at, self.tile(block, Uint32(turn), g), g)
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
        if cutlass.const_expr(overlap.supported(self.arch)):
            first, stop, _ = self.turns(block, g)
            if (first < stop) & (g.prefetch_k > 0):
                sources = self.sources(at, self.tile(block, Uint32(first), g), g)
                self.loop.prefetch(thread, sources, cutlass.min(sources.k, Int32(g.prefetch_k)))

    def block_barrier(self) -> None:
        if self.config.split_k == 1:
            cute.arch.barrier()
        else:
            shared.cluster_barrier()

    @cute.jit
    def store_totals(self, thread: Uint32, block: Uint32, at: Addresses, g: Geometry) -> None:
        config, quads = self.config, self.config.rows // 4
        self.block_barrier()
        # The blocks of a cluster take turns, a warp at a time.
        first = (thread // WARP * config.split_k + block % config.split_k) * WARP + thread % WARP
        span = self.own_rows(block // config.split_k, g)
        for index in cutlass.range(
            Int32(first), Int32(g.tokens) * quads, config.threads * config.split_k, unroll=1
        ):
            token, row = Uint32(index) // quads, Uint32(index) % quads * 4
            total = shared.dynamic_base() + self.p.totals_offset + token * config.sum_pitch + 4 * row
            self._store(at, results.totals(total, 1, config), token, row, span, g)
        # A block's shared memory must outlive the others' reads of it.
        if cutlass.const_expr(config.split_k > 1):
            shared.cluster_barrier()

    @cute.kernel
    def experts_nvfp4(self, at: Addresses, g: Geometry) -> None:
        thread, block = Uint32(cute.arch.thread_idx()[0]), Uint32(cute.arch.block_idx()[0])
        memory.prefetch_line(at.indices)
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
        self.experts_nvfp4(Addresses(x, data, scales, global_scale, indices, terms, out), g).launch(
            grid=[g.blocks],
            block=[config.threads],
            cluster=[config.split_k, 1, 1] if cutlass.const_expr(config.split_k > 1) else None,
            smem=Int32(g.shared_bytes),
            min_blocks_per_mp=self.resident_blocks,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=overlap.supported(self.arch),
        )


def build(arch: str, product: Product) -> tuple[Any, tuple[Any, ...]]:
    return Grouped(arch, product).launch, (*[Int64(0) for _ in Addresses._fields], example_geometry(Geometry))
