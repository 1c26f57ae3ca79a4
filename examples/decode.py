"""Decodes with a transformers model in a CUDA graph, in bf16 and then in NVFP4. The weights are random."""

import argparse
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transformers
from tabulate import tabulate

import cute_kernels as ck
from cute_kernels.nn.experts import is_experts
from cute_kernels.runtime.timing import graph_us

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
PROMPT_TOKENS, CACHE_TOKENS, STEPS = 16, 256, 100


def decoding_step(model: Any) -> Callable[[], None]:
    """After a prompt, a function that decodes a token greedily without the host's help."""
    cache = transformers.StaticCache(model.config, max_cache_len=CACHE_TOKENS)
    prompt, columns = (
        torch.arange(PROMPT_TOKENS, device="cuda")[None],
        torch.arange(CACHE_TOKENS, device="cuda"),
    )
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(2)
    position = torch.full_like(token, PROMPT_TOKENS)

    def step() -> None:
        mask = (columns <= position)[None, None]
        token.copy_(model(token, mask, position, past_key_values=cache).logits.argmax(2))
        position.add_(1)

    return step


def layer_calls(model: Any, step: Callable[[], None]) -> list[Callable[[], object]]:
    """One step's calls of the layers that `quantize_model` replaces."""
    calls: list[Callable[[], object]] = []

    def note(layer: torch.nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(functools.partial(layer.forward, *args, **kwargs))

    kinds = torch.nn.Linear, ck.nn.NVFP4Linear, ck.nn.NVFP4Experts
    layers = [each for each in model.model.modules() if isinstance(each, kinds) or is_experts(each)]
    hooks = [layer.register_forward_pre_hook(note, with_kwargs=True) for layer in layers]
    step()
    for hook in hooks:
        hook.remove()
    return calls


def kernel_times(replay: Callable[[], None]) -> Counter[str]:
    """Microseconds by kind. Kernels that overlap both count."""
    kinds = {
        "nvfp4": "our kernels",
        "gemm|gemv|nvjet|cutlass": "dense products",
        "attention|fmha|flash|sdpa": "attention",
    }
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in profile.key_averages():
        found = [
            kind for words, kind in kinds.items() if any(w in event.key.lower() for w in words.split("|"))
        ]
        kind = "attention" if "attention" in found else found[0] if found else "small torch kernels"
        times[kind] += round(event.device_time_total)
    return times


@torch.no_grad()
def measure(model: Any) -> dict[str, float]:
    step = decoding_step(model)
    calls = layer_calls(model, step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(STEPS):
        graph.replay()
    end.record()
    end.synchronize()
    step_us = start.elapsed_time(end) * 1e3 / STEPS
    return {
        "weights, GB": sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e9,
        "tokens per second": 1e6 / step_us,
        "a step, us": step_us,
        "the quantized layers alone, us": graph_us([lambda: [call() for call in calls]]),
        **{f"profile: {kind}, us": time for kind, time in sorted(kernel_times(graph.replay).items())},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=ARCHITECTURES)
    parser.add_argument("--layers", type=int, help="fewer than the architecture's, to save memory")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this times kernels, so it needs a CUDA GPU, and torch sees none")
    config = transformers.AutoConfig.for_model(
        **ARCHITECTURES[arguments.architecture]
        | ({"num_hidden_layers": arguments.layers} if arguments.layers else {})
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    dense = measure(model)
    ours = measure(ck.nn.quantize_model(model))
    print(
        f"{arguments.architecture}, {config.num_hidden_layers} layers of random weights, batch 1, "
        f"on {torch.cuda.get_device_name()}"
    )
    print(
        tabulate(
            [(name, dense.get(name), ours.get(name)) for name in ours | dense],
            ("", "bf16", "NVFP4"),
            floatfmt=".1f",
        )
    )


if __name__ == "__main__":
    main()
