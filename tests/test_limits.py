"""Just past each size limit in the docs, a GPU call is refused before it allocates or loads anything."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime.device import TYPICAL_DEVICES

from .planning import planned_for


def huge(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def ids(*shape):
    return huge(*shape, dtype=torch.int32)


def weight(*shape):
    data, scales = (huge(*shape[:-1], shape[-1] // group, dtype=torch.uint8) for group in (2, 16))
    return ck.NVFP4Tensor(data, scales, torch.ones(()))


def gemv(batch, m, k):
    a, b = weight(batch, m, k), weight(batch, k)
    ck.gemv(a.data, b.data, a.scales, b.scales)


def mlp(experts, topk):
    ck.moe_mlp(huge(1, 64), weight(experts, 128, 64), weight(experts, 64, 64), ids(1, topk), huge(1, topk))


CALLS = {
    "gemv's rows": lambda: gemv(2**11, 2**20, 16),
    "gemv's K": lambda: gemv(1, 1, 2**29),
    "linear's tokens": lambda: ck.linear(huge(2**29, 16), weight(8, 16)),
    "linear's N": lambda: ck.linear(huge(1, 16), weight(2**29, 16)),
    "quantize": lambda: ck.quantize(huge(2**20, 2**13)),
    "quantize with a scale": lambda: ck.quantize(huge(2**27, 2**20), global_scale=1.0),
    "dequantize": lambda: ck.dequantize(weight(2**20, 2**13)),
    "grouped_linear's rows": lambda: ck.grouped_linear(huge(2**29, 16), weight(2, 16, 16), ids(3)),
    "moe_mlp's experts": lambda: mlp(4097, 1),
    "moe_mlp's topk": lambda: mlp(64, 33),
    "dispatch's experts": lambda: ck.moe_dispatch(huge(1, 8), ids(1, 1), 4097),
    "dispatch's choices": lambda: ck.moe_dispatch(huge(2**27, 8), ids(2**27, 8), 8),
    "combine's topk": lambda: ck.moe_combine(huge(1, 8), ids(1, 33)),
    "combine's rows": lambda: ck.moe_combine(huge(2**30, 8), ids(1, 1)),
    "conv2d": lambda: ck.conv2d(huge(2**30, 1, 1, 1), huge(1, 1, 1, 1)),
    "conv1d's width": lambda: ck.causal_conv1d_fn(huge(1, 8, 8), huge(8, 33)),
    "conv1d's length": lambda: ck.causal_conv1d_fn(huge(1, 8, 2**30), huge(8, 4)),
    "conv1d's channels": lambda: ck.causal_conv1d_fn(huge(1, 2**24, 8), huge(2**24, 4)),
    "conv1d's tiles": lambda: ck.causal_conv1d_fn(huge(2**16, 2**12, 2**12), huge(2**12, 4)),
}


@pytest.mark.parametrize("limit", CALLS)
def test_refused_at_once(limit):
    with planned_for(TYPICAL_DEVICES["sm_90a"]) as loaded, pytest.raises(ValueError, match=r"2\*\*|32"):
        CALLS[limit]()
    assert not loaded
