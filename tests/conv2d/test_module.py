import copy

import pytest
import torch
from torch import nn

import cute_kernels as ck

from .data import relative_errors


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2), "same"])
def test_matches_torch_with_its_state_dict(device, padding_mode, padding):
    arguments = {"padding": padding, "groups": 2, "padding_mode": padding_mode, "device": device}
    theirs, ours = (
        nn.Conv2d(4, 6, (3, 4), **arguments),
        ck.nn.Conv2d(4, 6, (3, 4), **arguments, activation="relu"),
    )
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 4, 9, 9, device=device)
    assert (relative_errors(copy.deepcopy(ours)(x), theirs.double()(x.double()).relu()) <= 1e-5).all()
    assert "activation='relu'" in repr(ours)


def test_replace_keeps_parameters_and_hooks_and_skips_subclasses():
    class Own(nn.Conv2d):
        pass

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sequential(nn.Conv2d(4, 4, 1), Own(4, 4, 1)))
    parameters, calls = list(model.parameters()), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    x = torch.randn(1, 3, 8, 8)
    expected = model(x)
    assert ck.nn.replace_conv2d(model) is model
    assert [type(layer) for layer in (model[0], *model[1])] == [ck.nn.Conv2d, ck.nn.Conv2d, Own]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model(x), expected)
    assert calls == [1, 1]
    torch.testing.assert_close(
        torch.compile(model[1], fullgraph=True, backend="aot_eager")(expected), model[1](expected)
    )


@pytest.mark.parametrize(
    "memory_format", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"]
)
@pytest.mark.parametrize("model_name", ["convnext_tiny", "resnet50", "vit_base_patch16_224"])
@torch.no_grad()
def test_timm_models_give_the_same_outputs(device, model_name, memory_format):
    timm = pytest.importorskip("timm")
    with torch.device(device):
        model = timm.create_model(model_name).eval().to(memory_format=memory_format)
    for name, parameter in model.named_parameters():
        # These start near zero, which would hide the convolutions behind the skip connections.
        if name.endswith(("gamma", "bn3.weight")):
            parameter.fill_(0.5)
    x = torch.randn(2, 3, 224, 224, device=device).to(memory_format=memory_format)
    expected = copy.deepcopy(model).double()(x.double())
    theirs = copy.deepcopy(model).bfloat16()(x.bfloat16())
    ck.nn.replace_conv2d(model)
    assert not any(type(module) is nn.Conv2d for module in model.modules())
    assert (model(x) - expected).norm() <= 2e-5 * expected.norm()
    assert (model.bfloat16()(x.bfloat16()) - expected).norm() <= 1.5 * (theirs - expected).norm()
