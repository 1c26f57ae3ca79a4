"""What `test_transformers` runs in a process of its own, since `use_causal_conv1d` lasts."""

import inspect
import sys

import torch
import transformers

import cute_kernels as ck
from cute_kernels.ops import conv1d, conv1d_states

DEVICE, WHEN, SAVED = sys.argv[1:]
COMMON = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
MODELS = {
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "qwen3_next": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "intermediate_size": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 0,
    },
}
torch.backends.cudnn.allow_tf32 = False
calls = []


def noted(module, name):
    ours = getattr(module, name)
    setattr(module, name, lambda *args, **kwargs: calls.append(name) or ours(*args, **kwargs))


def results(kind):
    """The logits of a prefill and of three cached steps, and a gradient."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    ids = torch.randint(3, 50, (2, 11)).to(DEVICE)
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    logits = model.generate(ids, do_sample=False, **options).logits
    model(ids, labels=ids, use_cache=False).loss.backward()
    return torch.stack(logits), next(
        p.grad for name, p in model.named_parameters() if "conv1d.weight" in name
    )


if WHEN == "after":
    torch.save({kind: results(kind) for kind in MODELS}, SAVED)
else:
    assert "transformers.models.mamba2.modeling_mamba2" not in sys.modules
ck.hf.use_causal_conv1d()
ck.hf.use_causal_conv1d()
noted(conv1d, "causal_conv1d_fn")
noted(conv1d_states, "causal_conv1d_update")
if WHEN == "before":
    from transformers.models.mamba import modeling_mamba

    # With the `kernels` package installed, it is a module.
    update = modeling_mamba.causal_conv1d_update
    signature = inspect.signature(getattr(update, "forward", update))
    assert "conv_state" in signature.parameters
for kind, expected in torch.load(SAVED).items():
    calls.clear()
    torch.testing.assert_close(results(kind), expected, atol=1e-4, rtol=1e-4)
    layers = 1 if kind == "qwen3_next" else 2
    assert (calls.count("causal_conv1d_fn"), calls.count("causal_conv1d_update")) == (
        2 * layers,
        3 * layers,
    ), calls
    print(kind)
