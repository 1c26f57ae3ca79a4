"""gemv on integer dot products.

Twice an e2m1 value is a small integer, so `dp4a` gives the sum over a block of 16 exactly, and one fp32
FMA applies both scales. A team of threads splits K and carries several rows, so that each piece of the
vector is decoded once for all of them.
"""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int64, Uint32, cute

from ...runtime.device import WARP
from ..primitives import floats, memory, nvfp4, overlap
from ..primitives.ptx import as_bits, as_float, asm, divide, example_geometry, minimum, pick
from ..primitives.reduce import scatter_sums
from .config import TILE_BLOCKS, TILE_ROWS, KernelConfig
from .geometry import OUT_BF16, OUT_F32, Geometry

# The fp32 number 1.5 * 2**23. Adding a small integer to its bits adds the same to its value.
_INTEGER_BIAS = 0x4B400000


class Addresses(NamedTuple):
    a: Int64
    b: Int64
    sfa: Int64
    sfb: Int64
    alpha: Int64  # 0 if alpha isn't a tensor.
    out: Int64


class Team(NamedTuple):
    """Where a team's rows, or its chunks of them, start."""

    a: list[Int64]
    sfa: list[Int64]
    b: Int64
    sfb: Int64
    sfb_group: Uint32


class Chunk(NamedTuple):
    """What one thread reads at one place along K: a block or two of each row and of the vector."""

    a: list[list[Uint32]]
    sfa: list[Uint32]
    b: list[Uint32]
    sfb: Uint32


def block_dot(nibbles: list[Uint32], vector: list[Uint32]) -> Float32:
    """Four times the dot product of 16 packed values with 16 that `e2m1_to_int8` decoded."""
    sums = [Uint32(_INTEGER_BIAS)] * 2
    quads = [quad for word in nibbles for quad in nvfp4.e2m1_split(word)]
    for parts, values in zip(quads, vector, strict=True):
        sums = [
            asm("dp4a.s32.s32 $0, $1, $2, $3;", Uint32, part, values, total)
            for part, total in zip(parts, sums, strict=True)
        ]
    return as_float(sums[0]) - as_float(sums[1])


class Gemv:
    def __init__(self, arch: str, config: KernelConfig, swizzled: bool, aligned: bool) -> None:
        self.arch = arch
        self.config = config
        self.swizzled = swizzled
        self.chunk_blocks = 2 if aligned else 1
        self.chunk_bytes = 8 * self.chunk_blocks

    def row_of(self, slot: Uint32 | int) -> Uint32:
        """Teams take consecutive slots, which are rows in the order that their scales are stored.

        Swizzled, that is 0, 32, 64, 96, 1, 33, ..., so one 16-byte load has the scales of four rows.
        """
        if not self.swizzled:
            return slot
        return slot // TILE_ROWS * TILE_ROWS + slot % 4 * 32 + slot % TILE_ROWS // 4

    def locate(self, at: Addresses, geometry: Geometry, batch: Int64, slot: Uint32) -> Team:
        # A slot past the end reads the last row again, which spares the loop a test.
        first = self.row_of(slot)
        rows = [minimum(first + self.row_of(i), Uint32(geometry.m - 1)) for i in range(self.config.rows)]
        a, sfa = at.a + batch * geometry.a_batch, at.sfa + batch * geometry.sfa_batch
        if self.swizzled:
            scales = [
                memory.advance(sfa, slot // TILE_ROWS, Uint32(geometry.sfa_row))
                + slot % TILE_ROWS * TILE_BLOCKS
            ]
        else:
            scales = [memory.advance(sfa, row, Uint32(geometry.sfa_row)) for row in rows]
        return Team(
            [memory.advance(a, row, Uint32(geometry.a_row)) for row in rows],
            scales,
            at.b + batch * geometry.b_batch,
            at.sfb + batch * geometry.sfb_batch,
            Uint32(geometry.sfb_group),
        )

    def chunk_addresses(self, team: Team, index: Uint32) -> Team:
        block = index * self.chunk_blocks
        group = block // TILE_BLOCKS
        if self.swizzled:
            tile = memory.advance(team.sfa[0], group, TILE_ROWS * TILE_BLOCKS)
            scales = [tile + i * TILE_BLOCKS for i in range(0, self.config.rows, 4)]
        else:
            scales = [memory.advance(row, index, self.chunk_blocks) for row in team.sfa]
        return Team(
            [memory.advance(row, index, self.chunk_bytes) for row in team.a],
            scales,
            memory.advance(team.b, index, self.chunk_bytes),
            memory.advance(team.sfb, group, team.sfb_group) + Int64(block % TILE_BLOCKS),
            team.sfb_group,
        )

    def prefetch(self, at: Addresses, geometry: Geometry, block: Uint32) -> None:
        """The first blocks to start ask L2 for the beginning of each operand, where the first rows are."""
        for name in ("b", "sfb", "a", "sfa"):
            base, share = getattr(at, name), getattr(geometry, f"{name}_share")
            start = base + Int64(block) * share
            memory.prefetch_range(
                start, cutlass.min(start + share, base + getattr(geometry, f"{name}_prefetch"))
            )

    def load(self, team: Team, index: Uint32) -> Chunk:
        at = self.chunk_addresses(team, index)
        # Rows that aren't aligned share sectors with the next step and the next row, so they go through L1.
        a = [memory.load(row, self.chunk_bytes, streaming=self.chunk_blocks == 2) for row in at.a]
        if self.swizzled:
            nbytes = TILE_BLOCKS * min(self.config.rows, 4)
            # A team takes a few bytes of each tile, and its neighbours the rest.
            sfa = [word for tile in at.sfa for word in memory.load(tile, nbytes, widely=True)]
        else:
            sfa = [memory.load(row, self.chunk_blocks)[0] for row in at.sfa]
        return Chunk(a, sfa, memory.load(at.b, self.chunk_bytes), memory.load(at.sfb, self.chunk_blocks)[0])

    def accumulate(self, sums: list[Float32], chunk: Chunk, index: Uint32, chunks: Uint32) -> list[Float32]:
        quarter = Uint32(floats.power_of_two(-2, "f16"))  # Both operands were doubled.
        weight = pick(index < chunks, quarter, 0)
        vector = [quad for word in chunk.b for quad in nvfp4.e2m1_to_int8(word)]
        vector_scales = floats.multiply(nvfp4.e4m3_to_f16_pair(chunk.sfb, self.arch), weight, "f16")
        # A swizzled word has four scales of a row.
        shift = minimum(index, chunks - 1) * self.chunk_blocks % TILE_BLOCKS * 8
        updated = []
        for total, row, packed in zip(sums, chunk.a, chunk.sfa, strict=True):
            row_scales = nvfp4.e4m3_to_f16_pair(packed >> shift if self.swizzled else packed, self.arch)
            # Exact in fp16: eight significant bits, a multiple of 2**-20 and at most 448 * 448 / 4.
            scales = floats.unpack(floats.multiply(row_scales, vector_scales, "f16"), "f16")
            for i in range(self.chunk_blocks):
                dot = block_dot(row[2 * i : 2 * i + 2], vector[4 * i : 4 * i + 4])
                total = floats.fma(dot, scales[i], total)
            updated.append(total)
        return updated

    def load_step(self, team: Team, first: Uint32, chunks: Uint32) -> list[Chunk]:
        """A chunk past the end of the row repeats the last one, and `accumulate` gives it no weight."""
        size = self.config.threads_per_row
        return [self.load(team, minimum(first + i * size, chunks - 1)) for i in range(self.config.unroll)]

    @cute.jit
    def member_sums(self, team: Team, first: Uint32, chunks: Uint32) -> list[Float32]:
        size, unroll = self.config.threads_per_row, self.config.unroll
        sums = [Float32(0.0)] * self.config.rows
        start = Uint32(0)
        while start < chunks:
            step = self.load_step(team, start + first, chunks)
            # Keeps all loads in flight together. The assembler would move each down to its use.
            cute.arch.sync_warp()
            if start + first < chunks:
                for i in cutlass.range_constexpr(unroll):
                    sums = self.accumulate(sums, step[i], start + first + i * size, chunks)
            start += size * unroll
        return sums

    @cute.jit
    def team_sums(self, sums: list[Float32], thread: Uint32) -> Float32:
        """Member i of the team gets the sum of row i."""
        rows, size = self.config.rows, self.config.threads_per_row
        total = scatter_sums(sums, thread, min(size, WARP))
        if cutlass.const_expr(size > WARP):
            words = self.config.block_threads // WARP * rows
            partial = cute.make_tensor(cute.arch.alloc_smem(Float32, words), words)
            if thread % WARP < rows:
                partial[thread // WARP * rows + thread % WARP] = total
            cute.arch.barrier()
            if thread % size < rows:
                for warp in cutlass.range_constexpr(1, size // WARP):
                    total += partial[(thread // WARP + warp) * rows + thread % WARP]
        return total

    @cute.kernel
    def gemv_nvfp4(self, at: Addresses, alpha: Float32, geometry: Geometry) -> None:
        config = self.config
        size = config.threads_per_row
        thread, block = Uint32(cute.arch.thread_idx()[0]), Uint32(cute.arch.block_idx()[0])
        member = thread % size
        index = block * (config.block_threads // size) + thread // size
        # Spare teams in the last block repeat the last team's work, and only skip the store.
        clamped = minimum(index, Uint32(geometry.teams - 1))
        batch = divide(clamped, geometry.batch_multiplier, geometry.batch_shift)
        slot = (clamped - batch * Uint32(geometry.teams_per_batch)) * config.rows
        team = self.locate(at, geometry, Int64(batch), slot)
        chunks = Uint32(geometry.chunks)

        if cutlass.const_expr(overlap.supported(self.arch)):
            if (block < Uint32(geometry.prefetch_blocks)) & (thread == 0):
                self.prefetch(at, geometry, block)
        overlap.await_inputs(self.arch)
        if geometry.release != 0:
            overlap.release_next(self.arch)

        factor = Float32(1.0)
        if at.alpha != 0:
            factor = as_float(memory.load(at.alpha + Int64(batch) * geometry.alpha_batch, 4)[0])
        sums = self.member_sums(team, member, chunks)
        result = self.team_sums(sums, thread) * (factor * alpha)

        row = self.row_of(slot + member)
        if (member < config.rows) & (row < Uint32(geometry.m)) & (index == clamped):
            target = at.out + Int64(batch) * geometry.out_batch + Int64(row) * geometry.out_row
            if geometry.out_type == OUT_F32:
                memory.store(target, [as_bits(result)], 4)
            else:
                as_bf16, as_f16 = floats.pack(result, result, "bf16"), floats.pack(result, result, "f16")
                memory.store(target, [pick(geometry.out_type == OUT_BF16, as_bf16, as_f16)], 2)

    @cute.jit
    def launch(
        self,
        a: Int64,
        b: Int64,
        sfa: Int64,
        sfb: Int64,
        alpha_address: Int64,
        out: Int64,
        alpha: Float32,
        geometry: Geometry,
        stream: CUstream,
    ) -> None:
        config = self.config
        self.gemv_nvfp4(Addresses(a, b, sfa, sfb, alpha_address, out), alpha, geometry).launch(
            grid=[geometry.blocks],
            block=[config.block_threads],
            stream=stream,
            use_pdl=overlap.supported(self.arch),
        )


def build(arch: str, config: KernelConfig, swizzled: bool, aligned: bool) -> tuple[Any, tuple[Any, ...]]:
    addresses = [Int64(0) for _ in Addresses._fields]
    return Gemv(arch, config, swizzled, aligned).launch, (*addresses, Float32(1), example_geometry(Geometry))
