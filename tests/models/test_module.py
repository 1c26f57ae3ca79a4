"""`NVFP4Linear`."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import cute_kernels as ck

from .. import engine, oracle
from .checkpoints import FP8, values_of

BF16, FP16 = torch.bfloat16, torch.float16


def make(device="cpu", per_row=False, bias=True, dtype=BF16):
    weight = ck.quantize(torch.randn(24, 48, device=device))
    if per_row:
        weight = ck.NVFP4Tensor(weight.data, weight.scales, torch.rand(24, device=device) / 100)
    return ck.nn.NVFP4Linear(weight, torch.randn(24, device=device, dtype=dtype) if bias else None)


def inputs(device="cpu", dtype=BF16, tokens=3):
    return torch.randn(tokens, 48, device=device, dtype=dtype)


def bits(layer):
    return {
        key: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist()) for key, t in layer.named_buffers()
    }


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("per_row", [False, True])
def test_forward(device, dtype, per_row):
    layer, x = make(device, per_row, dtype=dtype), inputs(device, dtype)
    weight, bias = values_of(layer.weight), layer.bias.double()
    magnitude = x.double().abs() @ weight.abs().T + bias.abs()
    assert layer(x).dtype == dtype
    oracle.assert_rounded(layer(x), x.double() @ weight.T + bias, magnitude)


def test_fp32_input_is_rounded_to_bf16(device):
    layer, x = make(device, dtype=torch.float32), 1e6 * inputs(device, torch.float32)
    assert torch.equal(layer(x), ck.linear(x.bfloat16(), layer.weight).float() + layer.bias)


@pytest.mark.parametrize("given", [torch.float32, BF16, FP16])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast(device, given, dtype):
    layer, x = make(device, dtype=given), inputs(device, given)
    with torch.autocast(device, dtype):
        result = layer(x)
    assert result.dtype == dtype
    assert torch.equal(result, ck.linear(x.to(dtype), layer.weight, layer.bias.to(dtype)))


def test_from_linear_leaves_the_original_alone_and_passes_gradients(device):
    linear = nn.Linear(48, 24, device=device).eval()
    layer = ck.nn.NVFP4Linear.from_linear(linear).to(BF16)
    assert linear.bias.dtype == torch.float32
    assert not layer.training
    assert torch.equal(values_of(layer.weight), values_of(ck.quantize(linear.weight)))
    x = inputs(device).requires_grad_()
    layer(x)[:, 5].sum().backward()
    row = values_of(layer.weight)[5]
    oracle.assert_rounded(x.grad[0], row, row.abs())
    assert layer.bias.grad[5] == 3


def test_bad_arguments():
    weight = make().weight
    with pytest.raises(TypeError, match="NVFP4Tensor"):
        ck.nn.NVFP4Linear(torch.ones(24, 48))
    with pytest.raises(ValueError, match=r"\(N, K\)"):
        ck.nn.NVFP4Linear(ck.NVFP4Tensor.stack([weight, weight]))
    with pytest.raises(ValueError, match="bias"):
        ck.nn.NVFP4Linear(weight, torch.ones(1))
    with pytest.raises(TypeError, match="bias"):
        ck.nn.NVFP4Linear(weight, True)
    with pytest.raises(ValueError, match=r"K = 232.*\(8, 232\)"):
        ck.nn.NVFP4Linear.from_linear(nn.Linear(232, 8))
    with pytest.raises(TypeError, match="Linear"):
        ck.nn.NVFP4Linear.from_linear(nn.Embedding(16, 16))
    with pytest.raises(TypeError, match="float64"):
        make()(inputs(dtype=torch.float64))


def test_stored_format():
    """Saved state dicts look like this, so every release must open it."""
    state = {
        "weight_packed": torch.tensor([[0x21, 0xF7, 0, 0, 0, 0, 0, 0]], dtype=torch.uint8),
        "weight_scale": torch.tensor([[0x40]], dtype=torch.uint8),
        "weight_scale_2": torch.tensor(0.25),
        "bias": torch.tensor([1.0], dtype=BF16),
    }
    layer = ck.nn.NVFP4Linear.from_linear(nn.Linear(16, 1, dtype=BF16))
    layer.load_state_dict(state)
    assert layer(torch.eye(16, dtype=BF16))[:5, 0].tolist() == [1.25, 1.5, 4, -2, 1]
    assert {k: (t.dtype, t.shape) for k, t in layer.state_dict().items()} == {
        k: (t.dtype, t.shape) for k, t in state.items()
    }


@pytest.mark.parametrize("saved_per_row", [False, True])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("way", ["copy", "assign", "to_empty"])
def test_state_dict_through_safetensors(tmp_path, device, saved_per_row, per_row, way):
    saved, model = nn.Sequential(make(device, saved_per_row)), nn.Sequential(make(device, per_row))
    save_file(saved.state_dict(), file := tmp_path / "state.safetensors")
    if way != "copy":
        model.to("meta")
    if way == "to_empty":
        model.to_empty(device=device)
    model.load_state_dict(load_file(file, device), assign=way == "assign")
    x = inputs(device)
    assert bits(model) == bits(saved)
    assert torch.equal(model(x), saved(x))
    assert torch.equal(values_of(ck.load_nvfp4(file, device=device)["0"]), values_of(saved[0].weight))


def test_loading_keeps_addresses_and_reads_the_float_views():
    saved, layer = make(), make()
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    state = saved.state_dict()
    state["weight_scale"] = state["weight_scale"].view(FP8)
    state["weight_packed"] = state["weight_packed"].view(torch.float4_e2m1fn_x2)
    layer.load_state_dict(state)
    assert bits(layer) == bits(saved)
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]
    assert state["weight_scale"].dtype == FP8


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("weight_packed", torch.ones(24, 24), TypeError),
        ("weight_scale", torch.ones(24, 3, dtype=BF16), TypeError),
        ("weight_scale_2", torch.ones((), dtype=BF16), TypeError),
        ("weight_scale", torch.ones(24, 4).to(FP8), ValueError),
        ("weight_scale_2", torch.ones(3), ValueError),
        ("weight_scale_2", None, ValueError),
    ],
)
def test_bad_state_dict_changes_nothing(key, value, error):
    layer, state = make(), make(per_row=True).state_dict() | {key: value}
    before = bits(layer)
    with pytest.raises(error, match=key):
        layer.load_state_dict({k: t for k, t in state.items() if t is not None}, strict=False)
    assert bits(layer) == before


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda model: model.to(BF16), BF16),
        (lambda model: model.half(), FP16),
        (lambda model: model.float(), torch.float32),
        (lambda model: model.double().to("cpu", FP16), FP16),
        (lambda model: model.type(FP16), FP16),
        (lambda model: model.share_memory(), torch.float32),
    ],
)
def test_casts_spare_the_weight(device, cast, dtype):
    model = nn.Sequential(make(device, dtype=torch.float32))
    before = bits(model)
    cast(model)
    assert bits(model) == before
    assert model[0].bias.dtype == model[0].weight.dtype == dtype


def test_moves(device):
    layer = make(per_row=True)
    before = bits(layer)
    layer.to(device, FP16)
    assert {tensor.device.type for tensor in layer.state_dict().values()} == {device}
    assert bits(layer) == before
    assert layer.to("meta")(inputs("meta", FP16)).shape == (3, 24)


def saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies_are_equal_and_independent(device, duplicate):
    layer, x = make(device), inputs(device)
    expected, twin = layer(x), duplicate(layer)
    layer.load_state_dict(make(device).state_dict())
    assert torch.equal(twin(x), expected)
    assert not torch.equal(layer(x), expected)


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(BF16, False), (torch.float32, False), (torch.float32, True)]
)
def test_compile(device, dtype, autocast):
    torch.compiler.reset()
    layer = make(device, dtype=dtype)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (3, 5):
        layer.load_state_dict(make(device, per_row=tokens == 5, dtype=dtype).state_dict())
        x = inputs(device, dtype, tokens)
        with torch.autocast(device, BF16, enabled=autocast):
            assert torch.equal(compiled(x), layer(x))


@pytest.mark.gpu
def test_cuda_graph():
    layer, x, new = make("cuda"), inputs("cuda"), inputs("cuda")
    expected = layer(new)
    assert torch.equal(engine.replayed(layer, [x], [new]), expected)


READS = {
    "dtype": lambda weight, x: x.float().to(weight.dtype),
    "linear": lambda weight, x: nn.functional.linear(x, weight),
    "transpose": lambda weight, x: x @ weight.T,
    "float": lambda weight, x: weight.float(),
    "to": lambda weight, x: weight.to(torch.float32),
    "slice": lambda weight, x: weight[: weight.size(0) // 2],
    "cat": lambda weight, x: torch.cat([weight, x]),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_code_that_reads_the_weight_gets_its_values(device, read):
    torch.compiler.reset()
    layer, x = make(device), inputs(device)
    expected = read(ck.dequantize(layer.weight), x)
    assert torch.equal(read(layer.weight, x), expected)
    compiled = torch.compile(lambda x: read(layer.weight, x), fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), expected)


@pytest.mark.parametrize("product", [lambda weight, x: weight @ x, lambda weight, x: x @ weight])
def test_products_with_the_weight_keep_their_order(product):
    torch.compiler.reset()
    layer, x = ck.nn.NVFP4Linear.from_linear(nn.Linear(16, 16)), torch.randn(16, 16)
    expected = product(ck.dequantize(layer.weight, torch.float32), x)
    assert torch.equal(product(layer.weight, x), expected)
    assert torch.equal(torch.compile(lambda x: product(layer.weight, x), backend="eager")(x), expected)


@pytest.mark.parametrize(
    "write",
    [lambda w: w.zero_(), nn.init.normal_, lambda w: torch.neg(torch.ones(24, 48, dtype=BF16), out=w)],
)
def test_writing_to_the_weight_raises(write):
    with pytest.raises(ValueError, match="can't change"):
        write(make().weight)
