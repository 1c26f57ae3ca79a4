"""gemv's three call forms, checked and reduced to one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.arguments import check_dtype, check_shape
from ...runtime.family import ceil_div
from .config import BLOCK, TILE_BLOCKS, TILE_ROWS

DATA_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.float8_e4m3fn, torch.uint8)
SINGLE, BATCH_FIRST, CUTLASS_ORDER = 1, 2, 3  # The rank of `b` in each form.


class Operands(NamedTuple):
    """uint8 views, batch first, each starting where its argument does."""

    a: Tensor  # (L, M, K/2)
    b: Tensor  # (L, K/2)
    sfa: Tensor  # (L, M, K/16), or swizzled (L, ceil(M/128), ceil(K/64), 32, 4, 4)
    sfb: Tensor  # (L, K/16), or swizzled (L, ceil(K/64), 4)

    @property
    def sfa_swizzled(self) -> bool:
        return self.sfa.dim() == 6

    @property
    def sfb_swizzled(self) -> bool:
        return self.sfb.dim() == 3


def swizzled_shape(rows: int, k: int, batch: int) -> tuple[int, ...]:
    return 32, 4, ceil_div(rows, TILE_ROWS), TILE_BLOCKS, ceil_div(k // BLOCK, TILE_BLOCKS), batch


def check_k(k: int, source: str, shape: Sequence[int]) -> None:
    if k % BLOCK:
        raise ValueError(f"K must be a multiple of {BLOCK}, got K = {k} from {source} {tuple(shape)}")


def check_operands(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor) -> None:
    for name, data in (("a", a), ("b", b)):
        check_dtype(name, data, DATA_DTYPES)
    for name, scales in (("sfa", sfa), ("sfb", sfb)):
        check_dtype(name, scales, SCALE_DTYPES)
    form = b.dim()
    a_shapes = {SINGLE: "(M, K/2)", BATCH_FIRST: "(L, M, K/2)", CUTLASS_ORDER: "(M, K/2, L)"}
    if form not in a_shapes:
        raise ValueError(f"b must have shape (K/2,), (L, K/2) or (n, K/2, L), got {tuple(b.shape)}")
    if a.dim() != (2 if form == SINGLE else 3):
        raise ValueError(f"a must have shape {a_shapes[form]} when b is {form}-D, got {tuple(a.shape)}")
    k = 2 * a.shape[1 if form == CUTLASS_ORDER else -1]
    check_k(k, f"a of shape {a_shapes[form]} =", a.shape)
    if form == CUTLASS_ORDER:
        m, _, batch = a.shape
        check_shape("b", b, *((n, k // 2, batch) for n in (1, TILE_ROWS)))
        check_shape("sfa", sfa, (m, k // BLOCK, batch), swizzled_shape(m, k, batch))
        check_shape(
            "sfb", sfb, *((n, k // BLOCK, batch) for n in (1, TILE_ROWS)), swizzled_shape(1, k, batch)
        )
    else:
        check_shape("b", b, (*a.shape[:-2], k // 2))
        check_shape("sfa", sfa, (*a.shape[:-1], k // BLOCK))
        check_shape("sfb", sfb, (*a.shape[:-2], k // BLOCK))


def batch_first(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor) -> Operands:
    a, b, sfa, sfb = (tensor.detach().view(torch.uint8) for tensor in (a, b, sfa, sfb))
    if b.dim() == SINGLE:
        return Operands(a[None], b[None], sfa[None], sfb[None])
    if b.dim() == BATCH_FIRST:
        return Operands(a, b, sfa, sfb)
    return Operands(
        a.permute(2, 0, 1),
        b[0].T,
        sfa.permute(5, 2, 4, 0, 1, 3) if sfa.dim() == 6 else sfa.permute(2, 0, 1),
        sfb[0, 0, 0].permute(2, 1, 0) if sfb.dim() == 6 else sfb[0].T,
    )


def result_layout(a: Tensor, b: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a new result, which is stored as (L, M) in every form."""
    if b.dim() == SINGLE:
        return (a.shape[0],), (1,)
    if b.dim() == BATCH_FIRST:
        return (a.shape[0], a.shape[1]), (a.shape[1], 1)
    return (a.shape[0], 1, a.shape[2]), (1, 1, a.shape[0])


def result_batch_first(result: Tensor) -> Tensor:
    """An (L, M) view."""
    return result[:, 0].T if result.dim() == CUTLASS_ORDER else torch.atleast_2d(result)
