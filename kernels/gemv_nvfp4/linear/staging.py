"""Fills one stage of shared memory: a block's activations, and the checkpoint's own bytes and scales."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ....runtime.device import WARP
from ...primitives import mbarrier, memory, shared
from ...primitives.ptx import minimum, pick
from ..config import BLOCK
from .config import KernelConfig


class Rows(NamedTuple):
    """A piece of a matrix in global memory."""

    start: Int64
    stride: Uint32
    rows: Uint32

    def at(self, row: Uint32) -> Int64:
        return memory.advance(self.start, row, self.stride)

    def distance(self, rows: int) -> Int64 | None:
        """From any row to the one so many later, if that is the same for all."""
        return Int64(self.stride) * rows

    def after(self, rows: Uint32) -> "Rows":
        return Rows(self.at(rows), self.stride, self.rows - rows)


class Alternating(NamedTuple):
    """The rows of two pieces in turn. The second lies `jump` bytes after the first."""

    start: Int64
    stride: Uint32
    rows: Uint32
    jump: Int64

    def at(self, row: Uint32) -> Int64:
        return memory.advance(pick(row % 2 == 0, self.start, self.start + self.jump), row // 2, self.stride)

    def distance(self, rows: int) -> Int64 | None:
        return None if rows % 2 else Int64(self.stride) * (rows // 2)


class Listed(NamedTuple):
    """The rows whose `numbers` are in shared memory."""

    start: Int64
    stride: Uint32
    rows: Uint32
    numbers: Uint32

    def at(self, row: Uint32) -> Int64:
        number = shared.load(self.numbers + 4 * minimum(row, self.rows - 1), 4)[0]
        return memory.advance(self.start, number, self.stride)

    def distance(self, rows: int) -> Int64 | None:
        return None

    def after(self, rows: Uint32) -> "Listed":
        return Listed(self.start, self.stride, self.rows - rows, self.numbers + 4 * rows)


AnyRows = Rows | Alternating | Listed


class Sources(NamedTuple):
    """Each starts at the block's first row or token, and at the start of its range of K."""

    data: AnyRows
    scales: AnyRows
    x: Rows | Listed  # For `wgmma`, only `start` counts: the stages lie there ready-made, one after another.
    k: Int32


class Stage:
    """Where things are within a stage. Columns are in bytes."""

    def __init__(self, config: KernelConfig, aligned: bool, sparse: bool) -> None:
        """A `sparse` tile usually lacks most of its tokens."""
        self.config, self.aligned, self.sparse = config, aligned, sparse

    def x_offset(self, token: Uint32, column: Uint32) -> Uint32:
        """Eight lanes read 16 of every 64 bytes from two tokens. The swizzle gives each its own banks."""
        return token * (2 * self.config.stage_k) + (column ^ (column // 128 % 2 * 32) ^ (token % 2 * 16))

    def data_offset(self, row: Uint32, column: Uint32) -> Uint32:
        """Eight lanes read 64 bytes from a row and from the next but one, whose halves are swapped."""
        return self.config.x_bytes + row * (self.config.stage_k // 2) + (column ^ (row // 2 % 2 * 64))

    def scale_offset(self, row: Uint32, column: Uint32) -> Uint32:
        """Unless `aligned`, a row's scales begin up to 3 bytes later, as within the source's word."""
        config = self.config
        return config.x_bytes + config.rows * config.stage_k // 2 + row * config.scale_pitch + column

    def _copy(
        self,
        thread: Uint32,
        stage: Uint32,
        source: AnyRows,
        shape: tuple[int, int, int],
        window: tuple[Int32, Int32],
        offset_of: Callable[[Uint32, Uint32], Uint32],
        period: int,
    ) -> None:
        """`shape` is (rows, bytes of each, bytes per copy), and `window` a row's (bytes to skip, length).

        The swizzle of `offset_of` repeats after `period` rows and 256 bytes. Past the end of a row come
        zeros. Rows that don't exist are left alone, since their sums are never stored.
        """
        rows, row_bytes, piece = shape
        skipped, length = window
        misaligned = piece == 4 and not self.aligned
        threads = WARP * self.config.copy_warps
        lanes = min(row_bytes // piece, threads)
        first_row, first_column = thread // lanes, thread % lanes * piece
        step = threads // lanes
        shifted = source._replace(start=source.start + Int64(Uint32(skipped) + first_column))
        address, distance = shifted.at(first_row), source.distance(step)
        for i in range(0, rows, step):
            if i > 0:
                address = shifted.at(first_row + i) if distance is None else address + distance
            early = Int32(address & 3) if misaligned else 0
            for j in range(0, row_bytes + piece * misaligned, lanes * piece):
                left = length - skipped - Int32(first_column) - j + early
                wanted = i < Int32(source.rows - first_row)
                if misaligned:
                    wanted &= Uint32(left - 1) >= piece - 1  # Not a word that the row ends in.
                if j == row_bytes:
                    wanted &= first_column == 0
                base = offset_of(first_row + i % period, first_column + j % 256)
                target = stage + base + (offset_of(i - i % period, j - j % 256) - offset_of(0, 0))
                shared.copy_async(target, address + j - early, piece, left > 0, wanted)

    @cute.jit
    def _copy_few(self, thread: Uint32, stage: Uint32, x: Rows | Listed, window: tuple[Int32, Int32]) -> None:
        """A few tokens at a time, so that the missing ones cost nothing."""
        row_bytes = 2 * self.config.stage_k
        rows = min(max(16 * WARP * self.config.copy_warps // row_bytes, 2), self.config.tokens)
        for first in cutlass.range(0, Int32(x.rows), rows, unroll=1):
            rest, target = x.after(Uint32(first)), stage + Uint32(first) * row_bytes
            self._copy(thread, target, rest, (rows, row_bytes, 16), window, self.x_offset, 2)

    @cute.jit
    def _copy_last_scales(
        self, thread: Uint32, stage: Uint32, source: AnyRows, k: Int32, length: Int32
    ) -> None:
        """The word that each row ends in, byte by byte, since the rest of it may lie outside the tensor."""
        for row in cutlass.range(Int32(thread), Int32(source.rows), WARP * self.config.copy_warps, unroll=1):
            start = source.at(Uint32(row)) + Int64(k >> 4)
            end = Uint32(start & 3) + Uint32((length - k) >> 4)
            column, count = end // 4 * 4, end % 4
            if (count > 0) & (column <= self.config.stage_k // BLOCK):
                word = Uint32(0)
                for i in cutlass.range_constexpr(3):
                    word |= memory.load((start & -4) + Int64(column + i), 1, where=i < count)[0] << 8 * i
                shared.store(stage + self.scale_offset(Uint32(row), column), [word])

    @cute.jit
    def fill(self, thread: Uint32, sources: Sources, k: Int32, stage: Uint32, barrier: Uint32) -> None:
        """`thread` counts among the copying warps. `barrier` gets `arrivals` arrivals as the bytes land."""
        config = self.config
        shape = config.rows, config.stage_k // 2, 16 if cutlass.const_expr(self.aligned) else 8
        self._copy(thread, stage, sources.data, shape, (k >> 1, sources.k >> 1), self.data_offset, 4)
        shape = config.rows, config.stage_k // BLOCK, 4
        self._copy(thread, stage, sources.scales, shape, (k >> 4, sources.k >> 4), self.scale_offset, 1)
        if cutlass.const_expr(config.wgmma):
            if thread == 0:
                source = memory.advance(sources.x.start, Uint32(k), 2 * config.tokens)
                mbarrier.copy_bulk(stage, source, config.x_bytes, barrier)
        elif cutlass.const_expr(self.sparse):
            self._copy_few(thread, stage, sources.x, (2 * k, 2 * sources.k))
        else:
            shape = config.tokens, 2 * config.stage_k, 16
            self._copy(thread, stage, sources.x, shape, (2 * k, 2 * sources.k), self.x_offset, 2)
        mbarrier.arrive_after_copies(barrier)
        if cutlass.const_expr(not self.aligned):
            # A stage's scales take one word more than they fill, so a row may end in the last two stages.
            if sources.k - k < config.stage_k + 4 * BLOCK:
                self._copy_last_scales(thread, stage, sources.scales, k, sources.k)
            mbarrier.arrive(barrier)

    @property
    def arrivals(self) -> int:
        return WARP * self.config.copy_warps * (1 if self.aligned else 2) + self.config.wgmma
