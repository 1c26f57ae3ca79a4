import functools

import pytest
import torch

import cute_kernels as ck
from cute_kernels.kernels.gemv_nvfp4.convert import reference
from cute_kernels.runtime.timing import copies_to_evict_l2

SHAPES = [(7168, 16384), (4096, 4096), (5120, 2880), (16, 7168)]


@pytest.mark.parametrize("op", ["quantize, scale given", "quantize", "dequantize"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_convert(recorder, shape, op):
    dense, packed = 2 * shape[0] * shape[1], shape[0] * shape[1] * 9 // 16
    copies = copies_to_evict_l2(packed if op == "dequantize" else dense)
    xs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(copies)]
    q = ck.quantize(xs[0])
    data, scales, values = (
        torch.empty_like(q.data),
        torch.empty_like(q.scales).view(torch.uint8),
        torch.empty_like(xs[0]),
    )
    reference.quantize(xs[0][None], data[None], scales[None], q.global_scale.expand(1, shape[0]))
    reference.dequantize(values[None], data[None], scales[None], q.global_scale.expand(1, shape[0]))
    assert torch.equal(q.data, data)
    assert torch.equal(ck.dequantize(q), values)

    if op == "dequantize":
        launches, passes = [functools.partial(ck.dequantize, ck.quantize(x)) for x in xs], [(packed, dense)]
    elif op == "quantize":
        # No value can be written until all have been read once, for the global scale.
        launches, passes = [functools.partial(ck.quantize, x) for x in xs], [(dense, 0), (dense, packed)]
    else:
        launches = [functools.partial(ck.quantize, x, global_scale=q.global_scale) for x in xs]
        passes = [(dense, packed)]
    recorder.launches("convert: bf16", f"{op} {shape}", launches, passes, lambda row: 1.3 * row["floor_us"])
