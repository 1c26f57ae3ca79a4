"""Other ways to run a linear layer. Each repacks its weights before it is timed, and is checked once."""

import functools
import importlib.util
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.runtime.timing import Launch, copies_to_evict_l2
from cute_kernels.workloads.linear import LinearCase

Cycle = Sequence[tuple[Any, ...]]


def cublas_bf16(cycle: Cycle) -> list[Launch]:
    copies = copies_to_evict_l2(2 * cycle[0][1].shape.numel())
    return [
        functools.partial(torch.nn.functional.linear, x, ck.dequantize(w, x.dtype)) for x, w in cycle[:copies]
    ]


def humming_layer(weight: ck.NVFP4Tensor, x: Tensor, kind: str = "dense") -> Callable[..., Tensor]:
    """For as many rows as `x` has. `weight` may be a stack of experts."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    # Under pytest it would otherwise choose as in its own tests.
    os.environ["HUMMING_TEST_TUNING_SOURCE"] = ""
    config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    *experts, n, k = weight.shape
    options = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "num_experts": sum(experts) or None}
    with torch.device("cuda"):
        layer = HummingLayer(n, k, config, torch_dtype=x.dtype, **options)
    factors = weight.global_scale.reshape(-1)
    layer.load_from_tensors({"weight": weight.data, "weight_scale": weight.scales, "weight_scale_2": factors})
    layer.transform()
    # Its own choice for this many tokens. Left to itself it would compile those for every count.
    choices = get_heuristics_config(layer.humming_config, gemm_type=kind)
    choice = next(config for least, most, config in choices if least < len(x) <= most)
    compute = json.dumps({"gemm_type": kind}) if experts else None
    return functools.partial(layer, tuning_config=json.dumps(choice), compute_config=compute)


def _humming(x: Tensor, weight: ck.NVFP4Tensor) -> Launch:
    return functools.partial(humming_layer(weight, x), x)


def _quack(x: Tensor, weight: ck.NVFP4Tensor) -> Launch:
    from quack.gemm_w4 import gemm_w4a16, prepare_w4_weight

    packed = prepare_w4_weight(weight.data, weight.scales, "nvfp4")
    return functools.partial(
        gemm_w4a16, x, *packed, float(weight.global_scale), n_out=weight.shape[0], wformat="nvfp4"
    )


def _checked(prepare: Callable[[Tensor, ck.NVFP4Tensor], Launch], cycle: Cycle) -> list[Launch]:
    launches = [prepare(*arguments) for arguments in cycle]
    theirs, ours = torch.as_tensor(launches[0]()).float(), ck.linear(*cycle[0]).float()
    if not (theirs - ours).norm() <= 0.02 * ours.norm():
        raise RuntimeError(f"{prepare.__name__} computes something else, so its time would mean nothing")
    return launches


def fp4_peers(case: LinearCase) -> dict[str, Callable[[Cycle], list[Launch]]]:
    """Those that are installed and take this K."""
    peers = {"Humming": _humming, **({"QuACK": _quack} if case.k % 64 == 0 else {})}
    installed = {name: peer for name, peer in peers.items() if importlib.util.find_spec(name.lower())}
    return {name: functools.partial(_checked, peer) for name, peer in installed.items()}
