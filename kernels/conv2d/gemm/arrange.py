"""Writes the weights as the product will read them from shared memory, and the table of pieces after them.

The weights are [tile of channels][step][part][column][128 bytes], with zeros for what doesn't exist. In a
step, lane t of four gathers pieces t, t + 4, ..., which make its eight words. 16 bytes of a line are the
weights that meet one of those words in the four lanes. The table is [step][lane][piece].
"""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint32, cute

from ....runtime.arguments import ITEM_BYTES
from ...primitives import memory, mma, overlap
from ...primitives.ptx import example_geometry, pick, split_index
from .arrangement import ARRANGE_THREADS, ENTRY_BYTES, LINE, NO_TAP, ArrangeGeometry, Layout


class Term(NamedTuple):
    """A position along K. One that is only padding within a run has the nearest real one's tap."""

    exists: Boolean
    in_a_run: Boolean
    channel: Uint32
    row: Uint32
    column: Uint32
    # Elements from that real one to this.
    beyond: Int32


def _term(k: Uint32, geometry: ArrangeGeometry) -> Term:
    run, place = split_index(k, geometry.padded_run)
    wanted = Int32(place) - Int32(geometry.lead)
    real = cutlass.max(cutlass.min(wanted, Int32(geometry.run) - 1), Int32(0))
    column, inner_channel = split_index(Uint32(real), geometry.inner)
    outer_channel, row = split_index(run, geometry.kernel_h)
    in_a_run = run < Uint32(geometry.runs)
    return Term(
        in_a_run & (real == wanted), in_a_run, outer_channel + inner_channel, row, column, wanted - real
    )


def channel_of(column: Uint32, item_bytes: int) -> Uint32:
    """The channel in a column of the product. A lane's sums then make 16 adjacent bytes of output."""
    run = 16 // item_bytes
    return column // (4 * run) * (4 * run) + column % 8 // 2 * run + column % (4 * run) // 8 * 2 + column % 2


def build(arch: str, layout: Layout) -> tuple[Any, tuple[Any, ...]]:
    item_bytes = ITEM_BYTES[layout.dtype]
    per_word, per_piece = 4 // item_bytes, layout.piece_bytes // item_bytes

    def write_entries(
        table: Int64, element: Uint32, terms: list[Term], geometry: ArrangeGeometry, wanted: Boolean
    ) -> None:
        for i, term in enumerate(terms[::per_piece]):
            row, column = term.row * Uint32(geometry.dilation_h), term.column * Uint32(geometry.dilation_w)
            offset = Int64(term.channel) * geometry.x_channel + Int64(row) * geometry.x_row
            offset += Int64(column) * geometry.x_column + (Int64(term.beyond) + geometry.lead) * item_bytes
            tap = row << 16 | column
            # Each half's top bit says that the word's half is only padding.
            for half, each in enumerate(terms if layout.piece_bytes == 4 else []):
                tap |= pick(each.exists, Uint32(0), 0x8000 << 16 * half)
            tap = pick(term.in_a_run, tap, NO_TAP * 0x10001)
            entry = memory.advance(table, (element + i) // per_piece, ENTRY_BYTES)
            words = Uint32(offset >> layout.piece_bytes.bit_length() - 1), tap
            memory.store(entry, words, ENTRY_BYTES, where=wanted & ((element + i) % per_piece == 0))

    def arrange_word(weights: Int64, arranged: Int64, geometry: ArrangeGeometry) -> None:
        index = Uint32(cute.arch.block_idx()[0]) * ARRANGE_THREADS + Uint32(cute.arch.thread_idx()[0])
        lane, word, column = index % 4, index // 4 % 8, index // 32 % layout.channels
        stage = index // (32 * layout.channels)
        tile, step = split_index(stage, geometry.steps)
        group, group_tile = split_index(tile, geometry.group_tiles)
        output = group_tile * layout.channels + channel_of(column, item_bytes)
        weights += (Int64(group) * geometry.group_outputs + Int64(output)) * geometry.weight_output
        first = word * per_word
        terms = [
            _term(
                step * (LINE // item_bytes) + (e // per_piece * 4 + lane) * per_piece + e % per_piece,
                geometry,
            )
            for e in (first + i for i in range(per_word))
        ]
        overlap.await_inputs(arch)
        overlap.release_next(arch)
        value = Uint32(0)
        for i, term in enumerate(terms):
            source = weights + Int64(term.channel) * geometry.weight_channel
            source += Int64(term.row) * geometry.weight_row + Int64(term.column) * geometry.weight_column
            exists = term.exists & (output < Uint32(geometry.group_outputs))
            value |= memory.load(source, item_bytes, where=exists)[0] << 16 * i
        target = memory.advance(arranged, stage, layout.weight_bytes)
        target += Int64(column * LINE + (word ^ column % 8) * 16 + lane * 4)
        for part, stored in enumerate(mma.split(value, "b") if layout.parts == 2 else [value]):
            memory.store(target + part * layout.channels * LINE, [stored], 4)
        table = memory.advance(arranged + geometry.table_offset, 4 * step + lane, layout.table_bytes // 4)
        write_entries(table, first, terms, geometry, (tile == 0) & (column == 0))

    @cute.kernel
    def conv2d_arrange_weights(weights: Int64, arranged: Int64, geometry: ArrangeGeometry) -> None:
        arrange_word(weights, arranged, geometry)

    @cute.jit
    def launch(weights: Int64, arranged: Int64, geometry: ArrangeGeometry, stream: CUstream) -> None:
        conv2d_arrange_weights(weights, arranged, geometry).launch(
            grid=[geometry.blocks], block=[ARRANGE_THREADS], stream=stream, use_pdl=overlap.supported(arch)
        )

    return launch, (Int64(0), Int64(0), example_geometry(ArrangeGeometry))
