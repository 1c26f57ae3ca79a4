"""What becomes of a tile's sums. They stay in registers, since with a short K this is much of the work."""

import cutlass
from cutlass import Float32, Int64, Uint32, cute

from ...primitives import activation, floats, memory, shared
from ...primitives.ptx import as_bits, as_float, minimum
from ..linear.results import restored
from ..linear.tile import Place, TileProduct
from .geometry import Geometry
from .tiles import Addresses, Tile, Tiles

Pairs = dict[int, dict[int, list[Float32]]]


class End:
    def __init__(self, tiles: Tiles, loop: TileProduct) -> None:
        self.tiles, self.loop, self.p, self.config = tiles, loop, tiles.p, tiles.config

    def fetch_factors(self, place: Place, at: Addresses, tile: Tile, g: Geometry) -> list[Uint32]:
        """The global scale of each of the thread's rows and then, for "rows", the bias."""
        offsets = self.loop.rows
        if self.p.end == "gated":
            row, steps = place.row // 2, [(i // 2, i % 2) for i in offsets]
        else:
            row, steps = place.row, [(i, 0) for i in offsets]
        expert, first, wanted = Int64(tile.expert), Int64(tile.row + row), place.turn == 0
        scale = at.global_scale + expert * g.global_scale_expert + first * g.global_scale_row
        factors = [
            memory.load(scale + (i + up * g.n) * g.global_scale_row, 4, where=wanted & (row + i < tile.rows))
            for i, up in steps
        ]
        if self.p.end == "rows":
            bias, wanted = at.terms + expert * g.term_outer + first * g.term_inner, wanted & (at.terms != 0)
            factors += [
                memory.load(bias + i * g.term_inner, 2, where=wanted & (row + i < tile.rows)) for i in offsets
            ]
        return [words[0] for words in factors]

    def _part(self, thread: Uint32, turn: int, first: int) -> Uint32:
        """Where a thread of a later turn leaves four sums for its like in turn 0."""
        threads = self.config.math_threads // self.config.k_warps
        at = shared.dynamic_base() + self.p.parts_offset + 16 * thread
        return at + 4 * threads * (first * (self.config.k_warps - 1) + 4 * turn)

    def hand_over(self, thread: Uint32, place: Place, sums: list[Float32]) -> None:
        if self.config.k_warps == 1:
            # Another lane may have had the same token in the tile before.
            cute.arch.sync_warp()
            return
        self.loop.math_barrier()
        for i in range(0, len(sums), 4):
            shared.store(self._part(thread, -1, i), [*map(as_bits, sums[i : i + 4])], where=place.turn > 0)
        self.loop.math_barrier()

    def _values(self, thread: Uint32, sums: list[Float32], factors: list[Uint32]) -> Pairs:
        sums = sums.copy()
        for turn in range(self.config.k_warps - 1):
            for first in range(0, len(sums), 4):
                for i, part in enumerate(shared.load(self._part(thread, turn, first), 16), first):
                    sums[i] += as_float(part)
        pairs, dtype = self.loop.pairs(sums), self.p.dtype
        for rows in pairs.values():
            for row, pair in rows.items():
                for i in (0, 1):
                    scale, *bias = factors[row // 8 + i :: self.config.warp_rows // 8]
                    pair[i] = restored(pair[i], as_float(scale), dtype)
                    if bias:
                        pair[i] += floats.unpack(bias[0], dtype)[0]
        return pairs

    def _store(
        self, place: Place, at: Addresses, tile: Tile, pairs: Pairs, g: Geometry, together: bool
    ) -> None:
        """`together`, the two of a pair are one word."""
        gated, first = self.p.end == "gated", 2 * place.lane
        row, step = place.row >> int(gated), 2 if together else g.out_row
        target = at.out + Int64(tile.token + first) * g.out_token + Int64(tile.row + row) * step
        for token, rows in pairs.items():
            for offset, pair in rows.items():
                values = [activation.activate(pair[0], self.p.activation) * pair[1]] if gated else pair
                (word,) = floats.to_words(values, self.p.dtype)
                for i in range(1 if together else len(values)):
                    below = (offset >> gated) + i
                    wanted = (first + token < tile.tokens) & (row + below < tile.rows)
                    address = target + token * g.out_token + below * step
                    memory.store(address, [word >> 16 * i], 4 if together else 2, wanted)

    def _combine(self, place: Place, tile: Tile, pairs: Pairs, g: Geometry) -> None:
        """Into each token's total. All loads come first, so that they overlap."""
        totals, first = shared.dynamic_base() + self.p.totals_offset + 4 * place.row, 2 * place.lane
        entries, stores = self.tiles.entries(tile, g), []
        listed = [shared.load(entries + 8 * minimum(first + token, tile.tokens - 1), 8) for token in pairs]
        for (token, rows), (number, weight) in zip(pairs.items(), listed, strict=True):
            for row, pair in rows.items():
                at, wanted = totals + number * self.config.sum_pitch + 4 * row, first + token < tile.tokens
                before = map(as_float, shared.load(at, 8, where=wanted))
                after = [floats.fma(as_float(weight), *terms) for terms in zip(pair, before, strict=True)]
                stores.append((at, after, wanted))
        for at, after, wanted in stores:
            shared.store(at, [*map(as_bits, after)], where=wanted)

    @cute.jit
    def finish(
        self,
        thread: Uint32,
        place: Place,
        at: Addresses,
        tile: Tile,
        sums: list[Float32],
        factors: list[Uint32],
        g: Geometry,
    ) -> None:
        """For the warps of turn 0, after `hand_over`."""
        pairs = self._values(thread, sums, factors)
        if cutlass.const_expr(self.p.end == "combined"):
            self._combine(place, tile, pairs, g)
        elif cutlass.const_expr(self.p.end == "gated"):
            self._store(place, at, tile, pairs, g, False)
        elif (g.out_row == 2) & ((at.out | g.out_token | 2 * g.n) & 3 == 0):
            self._store(place, at, tile, pairs, g, True)
        else:
            self._store(place, at, tile, pairs, g, False)
