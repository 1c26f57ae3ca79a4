import pytest

from cute_kernels.workloads.base import check_result
from cute_kernels.workloads.convert import DequantizeCase, QuantizeCase

SHAPES = [(7168, 16384), (4096, 4096), (5120, 2880), (16, 7168)]
OPS = {
    "quantize, scale given": lambda *shape: QuantizeCase(*shape, "given"),
    "quantize": QuantizeCase,
    "dequantize": DequantizeCase,
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_convert(recorder, shape, op):
    case = OPS[op](*shape)
    cycle = case.argument_cycle()
    check_result(case.outcome(cycle[0]), *case.expected(*cycle[0]))
    recorder.launches(
        "convert: bf16", f"{op} {shape}", case.launches(cycle), case.passes, lambda row: 1.3 * row["floor_us"]
    )


# Each further tensor and launch is allowed another `x + x`.
@pytest.mark.parametrize(("op", "allowance"), zip(OPS, (3, 5, 2), strict=True))
def test_host(recorder, op, allowance):
    case = OPS[op](4, 256)
    recorder.host("convert: host time per call", op, *case.launches([case.arguments("cuda")]), allowance)
