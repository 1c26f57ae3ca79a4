import importlib.util

import torch

from cute_kernels.workloads.conv2d import Conv2dCase


def timm_layers():
    """The distinct convolutions of three models, on a batch of 32. None without timm."""
    if importlib.util.find_spec("timm") is None:
        return []
    import timm

    cases = {}

    def note(conv, inputs):
        sizes = conv.kernel_size[0], conv.stride[0], conv.padding[0], conv.groups
        cases[Conv2dCase(32, conv.in_channels, conv.out_channels, *inputs[0].shape[2:], *sizes)] = None

    for name in ("convnext_tiny", "resnet50", "vit_base_patch16_224"):
        model = timm.create_model(name).eval().to("meta")
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.register_forward_pre_hook(note)
        model(torch.empty(1, 3, 224, 224, device="meta"))
    return list(cases)
