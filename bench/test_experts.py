import functools
import importlib.util

import pytest
import torch

import cute_kernels as ck
from cute_kernels.workloads.experts import LAYERS, MlpCase

from .linear_peers import humming_layer

# Kept out of every tuning table and of the sweeps behind the heuristic.
UNTUNED_LAYERS = [(2048, 512, 10, 512, 512), (4096, 1408, 8, 32, 128), (2560, 1536, 6, 64, 64)]
TRANSFORMERS = "transformers bf16"


def once_for_each_weight(prepare, cycle):
    """`prepare(*arguments)` returns a function of x, the ids and their weights, which is checked once."""
    prepared, launches = {}, []
    for x, gate_up, down, ids, weights in cycle:
        if gate_up not in prepared:
            prepared[gate_up] = prepare(x, gate_up, down, ids)
        launches.append(prepared[gate_up](x, ids, weights))
    return launches


def assert_alike(theirs, ours):
    if not (theirs.float() - ours.float()).norm() <= 0.03 * ours.float().norm():
        raise RuntimeError("a peer computes something else, so its time would mean nothing")


def transformers_experts(x, gate_up, down, _):
    """Its `grouped_mm` implementation."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    experts, hidden, inner = down.shape
    config = Qwen3MoeConfig(num_experts=experts, hidden_size=hidden, moe_intermediate_size=inner)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        layer = Qwen3MoeExperts(config)
    layer.gate_up_proj, layer.down_proj = (
        torch.nn.Parameter(ck.dequantize(w), False) for w in (gate_up, down)
    )

    def bind(x, ids, weights):
        layer._is_expert_parallel = bool((ids >= experts).any())
        launch = functools.partial(layer, x, ids.long().clamp(max=experts), weights.to(x.dtype))
        assert_alike(launch(), ck.moe_mlp(x, gate_up, down, ids, weights))
        return launch

    return bind


def humming_products(x, gate_up, down, ids):
    """Its two grouped products alone: the rows are already dispatched, and nothing is gated or combined."""
    rows = x.new_empty(int((ids < len(down.data)).sum()), x.shape[1])
    first, second = (humming_layer(weight, rows, "grouped_contiguous") for weight in (gate_up, down))

    def bind(x, ids, _):
        d = ck.moe_dispatch(x, ids, len(down.data))
        own, gated, offsets = d.rows[: len(rows)], x.new_ones(len(rows), down.shape[2]), d.expert_offsets
        assert_alike(first(own, expert_layout=offsets), ck.grouped_linear(own, gate_up, offsets))
        return lambda: (first(own, expert_layout=offsets), second(gated, expert_layout=offsets))[1]

    return bind


def grouped_mm_layer(x, gate_up, down, _):
    """Our dispatch and combine around torch's grouped GEMM, on bf16 weights."""
    first, second = (ck.dequantize(weight).mT for weight in (gate_up, down))

    def layer(x, ids, weights):
        d = ck.moe_dispatch(x, ids, len(first))
        product = functools.partial(torch.nn.functional.grouped_mm, offs=d.expert_offsets[1:])
        gate, up = product(d.rows, first).chunk(2, 1)
        return ck.moe_combine(product(torch.nn.functional.silu(gate) * up, second), d.slots, weights)

    return lambda *arguments: functools.partial(layer, *arguments)


def peers(**prepares):
    return {name: functools.partial(once_for_each_weight, prepare) for name, prepare in prepares.items()}


@pytest.mark.parametrize("tokens", [1, 4, 16, 64])
@pytest.mark.parametrize("layer", [*LAYERS.values(), *UNTUNED_LAYERS], ids=str)
def test_decoding(recorder, layer, tokens):
    found = {TRANSFORMERS: transformers_experts}
    if importlib.util.find_spec("humming"):
        found["Humming's products"] = humming_products
    group = f"moe_mlp: decoding{', not tuned on' * (layer in UNTUNED_LAYERS)}"
    recorder.kernel(group, MlpCase(tokens, *layer), lambda row: 1.25 * row["floor_us"] + 5, peers(**found))


@pytest.mark.parametrize("tokens", [256, 4096])
@pytest.mark.parametrize("layer", [*LAYERS.values(), UNTUNED_LAYERS[0]], ids=str)
def test_prefill(recorder, layer, tokens):
    found = peers(**{"grouped_mm bf16": grouped_mm_layer})
    recorder.kernel(
        "moe_mlp: prefill",
        MlpCase(tokens, *layer),
        lambda row: 1.5 * row["peers_us"]["grouped_mm bf16"],
        found,
    )


@pytest.mark.parametrize("interface", ["eager", "module"])
def test_host(recorder, interface):
    x, gate_up, down, *routing = MlpCase(2, 256, 64, 2, 4, 4).arguments("cuda")
    launch = functools.partial(ck.moe_mlp, x, gate_up, down, *routing)
    if interface == "module":
        launch = functools.partial(ck.nn.NVFP4Experts(gate_up, down), x, *routing)
    # The second launch and its scratch tensor are each allowed another `x + x`.
    recorder.host("moe_mlp: host time per call", interface, launch, 4 if interface == "eager" else None)
