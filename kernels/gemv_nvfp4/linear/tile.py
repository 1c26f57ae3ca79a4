"""The main loop: one block's rows of NVFP4 weights times its tokens, over a range of K.

Copying warps keep a ring of stages in shared memory full. The others decode the weights in registers to
the tensor cores' A operand; the tokens are B. A sum may take its terms in any order, so a lane simply
keeps 32 consecutive weights of a row, and it is the activations that are put in the matching order.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from ....runtime.device import WARP
from ...primitives import mbarrier, memory, mma, nvfp4, overlap, shared
from ...primitives.ptx import pick
from ..config import BLOCK
from .config import STEP_K, KernelConfig
from .staging import Sources, Stage


class Place(NamedTuple):
    """A multiplying thread's part of the tile."""

    row: Uint32  # Its first; it has two adjacent ones of every 16 of its warp's.
    turn: Uint32  # Its warp's, along K.
    lane: Uint32  # Among the four that share a row.
    token: Uint32  # Whose activations it fetches, of each eight.


class Cursor(NamedTuple):
    """A position in the ring."""

    slot: Uint32
    lap: Uint32  # 0 or 1.

    @classmethod
    def first(cls) -> "Cursor":
        return cls(Uint32(0), Uint32(0))


class TileProduct:
    def __init__(
        self, arch: str, config: KernelConfig, dtype: str, aligned: bool, sparse: bool = False
    ) -> None:
        self.arch, self.config, self.dtype = arch, config, dtype
        self.stage = Stage(config, aligned, sparse)
        self.tile_sums = 4 * -(-config.tokens // 8)  # Per thread, for each 16 rows.
        # A thread's, from `place.row`.
        self.rows = [first + i for first in range(0, config.warp_rows, 16) for i in (0, 1)]

    def _slot(self, ring: Uint32, cursor: Cursor) -> tuple[Uint32, Uint32, Uint32]:
        """The stage, and the barriers that say it is full and that it is free again."""
        full = ring + self.config.barriers_offset + cursor.slot * (2 * mbarrier.BYTES)
        return ring + cursor.slot * self.config.stage_bytes, full, full + mbarrier.BYTES

    def _next(self, cursor: Cursor) -> Cursor:
        wraps = cursor.slot == self.config.stages - 1
        return Cursor(pick(wraps, Uint32(0), cursor.slot + 1), cursor.lap ^ Uint32(wraps))

    @cute.jit
    def init(self, thread: Uint32, ring: Uint32) -> None:
        # One thread does them all, since the instruction takes one address for a whole warp.
        if thread == 0:
            for slot in cutlass.range_constexpr(self.config.stages):
                _, full, free = self._slot(ring, Cursor(Uint32(slot), Uint32(0)))
                mbarrier.init(full, self.stage.arrivals)
                mbarrier.init(free, self.config.math_threads)
            if cutlass.const_expr(self.config.wgmma):
                shared.publish()
        cute.arch.barrier()

    @cute.jit
    def prefetch(self, thread: Uint32, sources: Sources, k: Int32) -> None:
        """Asks L2 for the first `k` columns of the weights. All of the block's threads call it."""
        # A warp issues its lanes' requests one by one, so the rows are dealt out across the warps.
        warps = self.config.threads // WARP
        row = thread % WARP * warps + thread // WARP
        if row < sources.data.rows:
            data = sources.data.at(row)
            memory.prefetch_range(data, data + Int64(k >> 1))
            scales = sources.scales.at(row)
            memory.prefetch_range(scales, scales + Int64(k >> 4))

    @cute.jit
    def copy(self, thread: Uint32, sources: Sources, ring: Uint32, cursor: Cursor) -> Cursor:
        """The copying warps' loop. After their last tile they must `finish_copies`."""
        k = Int32(0)
        while k < sources.k:
            stage, full, free = self._slot(ring, cursor)
            mbarrier.wait(free, cursor.lap ^ 1, self.arch)
            # In the loop, so that its set-up is done while the kernel before still runs.
            overlap.await_inputs(self.arch)
            self.stage.fill(thread, sources, k, stage, full)
            k += self.config.stage_k
            cursor = self._next(cursor)
        return cursor

    def finish_copies(self) -> None:
        """A warp must outlive its copies."""
        shared.commit_copies()
        shared.await_copies(0)

    def math_barrier(self) -> None:
        cute.arch.barrier(barrier_id=1, number_of_threads=self.config.math_threads)

    def _scales(self, sources: Sources, row: Uint32, address: Uint32) -> list[Uint32]:
        if self.stage.aligned:
            packed = shared.load(address, 2)[0]
        else:
            address += Uint32(sources.scales.at(row)) % 4
            packed = shared.load(address, 1)[0] + shared.load(address + 1, 1)[0] * 256
        return nvfp4.pair_scales(packed, self.dtype, self.arch)

    def _multiply_word(
        self,
        place: Place,
        stage: Uint32,
        step: int,
        word: int,
        a: list[list[Uint32]],
        tiles: list[list[Float32]],
    ) -> None:
        """Adds two products to each tile of 16 rows. `a` has the four pairs of each of the lane's rows."""
        config = self.config
        fragments = [
            [(upper[i], lower[i], upper[i + 1], lower[i + 1]) for i in (0, 2)]
            for upper, lower in zip(a[0::2], a[1::2], strict=True)
        ]
        if config.wgmma:
            # See `arrange.py` for the layout.
            lines = (stage % 2**18 + place.turn * (config.tokens * 256)) // 16
            mma.group_begin()
            for half in range(2):
                at = lines + ((2 * step + half) * config.tokens * 128 + word * 32) // 16
                tiles[:] = [
                    mma.group_mma(f[half], at, c, self.dtype) for f, c in zip(fragments, tiles, strict=True)
                ]
            mma.group_commit()
            # The next word is decoded while this one is multiplied, into the registers of the one before.
            mma.group_wait(1)
            return
        at = stage + self.stage.x_offset(place.token, 2 * (place.turn * STEP_K + place.lane * 32 + word * 8))
        for j in range(0, self.tile_sums, 4):
            b = nvfp4.in_pair_order(shared.load(at + 2 * (2 * j * config.stage_k + step * STEP_K), 16))
            for half in range(2):
                for f, c in zip(fragments, tiles, strict=True):
                    c[j : j + 4] = mma.warp_mma(f[half], b[2 * half : 2 * half + 2], c[j : j + 4], self.dtype)

    def _multiply_stage(
        self, place: Place, sources: Sources, stage: Uint32, sums: list[Float32]
    ) -> list[Float32]:
        config = self.config
        k = place.turn * STEP_K + place.lane * 32
        scales_at = stage + self.stage.scale_offset(place.row, k // BLOCK)
        tiles = [sums[i : i + self.tile_sums] for i in range(0, len(sums), self.tile_sums)]
        for step in range(0, config.stage_k // STEP_K, config.k_warps):
            data_at = stage + self.stage.data_offset(place.row, k // 2 + step % 2 * 64) + step // 2 * 128
            data = [shared.load(data_at + i * (config.stage_k // 2), 16) for i in self.rows]
            scales = [
                self._scales(sources, place.row + i, scales_at + (i * config.scale_pitch + step * 8))
                for i in self.rows
            ]
            for word in range(4):
                a = [
                    nvfp4.scaled_pairs(d[word], s[word // 2], self.dtype)
                    for d, s in zip(data, scales, strict=True)
                ]
                self._multiply_word(place, stage, step, word, a, tiles)
        if config.wgmma:
            mma.group_wait(0)
        return [value for tile in tiles for value in tile]

    def place(self, thread: Uint32, warp: Uint32) -> Place:
        config, group = self.config, thread % WARP // 4
        row = warp % config.row_warps * config.warp_rows + 2 * group
        return Place(row, warp // config.row_warps, thread % 4, group % config.tokens)

    @cute.jit
    def multiply(
        self, place: Place, sources: Sources, ring: Uint32, cursor: Cursor
    ) -> tuple[list[Float32], Cursor]:
        """The other warps' loop. It returns the thread's sums, which `pairs` sorts out."""
        config = self.config
        sums = [Float32(0.0)] * (self.tile_sums * config.warp_rows // 16)
        done = Int32(0)
        while done < sources.k:
            stage, full, free = self._slot(ring, cursor)
            mbarrier.wait(full, cursor.lap, self.arch)
            sums = self._multiply_stage(place, sources, stage, sums)
            mbarrier.arrive(free)
            done += config.stage_k
            cursor = self._next(cursor)
        return sums, cursor

    def pairs(self, sums: list[Float32]) -> dict[int, dict[int, list[Float32]]]:
        """The sums of two adjacent rows, by their distances from token `2 * place.lane` and `place.row`."""
        tokens = [first + i for first in range(0, self.config.tokens, 8) for i in (0, 1)]
        return {
            token: {
                row: sums[row // 16 * self.tile_sums + token // 2 + token % 2 :: 2][:2]
                for row in range(0, self.config.warp_rows, 16)
            }
            for token in tokens[: self.config.tokens]
        }
