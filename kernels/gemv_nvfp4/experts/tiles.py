"""Which tiles a block takes, and where their operands lie.

For "rows" and "gated", the blocks take turns at all tiles. For "combined", a cluster has some rows of every
expert, and its blocks take turns at the tasks.
"""

from typing import NamedTuple

from cutlass import Int32, Int64, Uint32, cute

from ....runtime.device import capability
from ...primitives import memory
from ...primitives.ptx import divisor_count, minimum, split_index
from ..linear.arrange import first_tile
from ..linear.staging import Alternating, AnyRows, Listed, Rows, Sources
from .config import MAX_TILES, Product
from .geometry import Geometry
from .schedule import Scheduler


class Addresses(NamedTuple):
    x: Int64
    data: Int64
    scales: Int64
    global_scale: Int64
    indices: Int64
    # The bias or, from ids, the routing's weights. 0 if there is none.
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


class Tiles:
    def __init__(self, arch: str, product: Product) -> None:
        self.p, self.config, self.scheduler = product, product.config, Scheduler(product)
        self.clustered = product.end == "combined" and capability(arch) >= 90

    def cluster(self, block: Uint32) -> tuple[Uint32, Uint32]:
        """Its number, and the block's rank in it."""
        if self.clustered:
            return Uint32(cute.arch.cluster_idx()[0]), Uint32(cute.arch.block_idx_in_cluster())
        return block, Uint32(0)

    def turns(self, block: Uint32, g: Geometry) -> tuple[Int32, Int32, Int32]:
        """The range of what `tile` takes."""
        tasks = self.scheduler.task_count(g)
        if self.p.end == "combined":
            return Int32(self.cluster(block)[1]), Int32(tasks), Int32(g.split)
        # Only offsets that don't ascend can make more.
        return Int32(block), Int32(minimum(tasks * divisor_count(g.row_tiles), MAX_TILES)), Int32(g.blocks)

    def own_rows(self, row_tile: Uint32, g: Geometry) -> tuple[Uint32, Uint32]:
        row = row_tile * self.p.tile_rows
        return row, minimum(Uint32(g.n) - row, self.p.tile_rows)

    def tile(self, block: Uint32, turn: Uint32, g: Geometry) -> Tile:
        task, row_tile = split_index(turn, g.row_tiles)
        if self.p.end == "combined":
            task, row_tile = turn, self.cluster(block)[0]
        if self.p.routed:
            expert, token, tokens = self.scheduler.task(task, g)
            return Tile(expert, *self.own_rows(row_tile, g), token, tokens, Uint32(0))
        group, size = self.scheduler.group_of(task, g), self.config.tokens
        # Tiles that share weights are neighbours, so that all but one find them in L2.
        within = turn - group.task * divisor_count(g.row_tiles)
        row_tile, number = within // group.tasks, within % group.tasks
        token, arranged = group.row + number * size, first_tile(group.row, group.expert, size) + number
        return Tile(
            group.expert, *self.own_rows(row_tile, g), token, minimum(group.stop - token, size), arranged
        )

    def entries(self, tile: Tile, g: Geometry) -> Uint32:
        return self.scheduler.tables(g).entries + self.p.entry_bytes * tile.token

    def _weights(self, base: Int64, expert_step: Int64, row_step: Int64, tile: Tile, g: Geometry) -> AnyRows:
        start = memory.advance(base + Int64(tile.expert) * expert_step, tile.row, Uint32(row_step))
        if self.p.end == "gated":
            # A thread's two adjacent rows are then a gate's and its up's.
            return Alternating(start, Uint32(row_step), 2 * tile.rows, g.n * row_step)
        return Rows(start, Uint32(row_step), tile.rows)

    def sources(self, at: Addresses, tile: Tile, g: Geometry) -> Sources:
        x: Rows | Listed
        if self.config.wgmma:
            x = Rows(at.x + Int64(tile.arranged) * g.x_row, Uint32(0), tile.tokens)
        elif self.p.routed and self.p.end == "gated":
            x = Listed(at.x, Uint32(g.x_row), tile.tokens, self.entries(tile, g))
        else:
            x = Rows(memory.advance(at.x, tile.token, Uint32(g.x_row)), Uint32(g.x_row), tile.tokens)
        data = self._weights(at.data, g.data_expert, g.data_row, tile, g)
        return Sources(data, self._weights(at.scales, g.scales_expert, g.scales_row, tile, g), x, Int32(g.k))
