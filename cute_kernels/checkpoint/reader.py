"""`load_nvfp4`, and the checked view of a checkpoint behind it."""

import os
from pathlib import Path

import torch

from ..tensor import NVFP4Tensor
from .files import open_tensors
from .layers import find_layers
from .nvfp4 import read_nvfp4
from .settings import check_settings, read_settings


class Checkpoint:
    """Opening one checks every NVFP4 layer, and reads only headers and global scales."""

    def __init__(self, path: Path) -> None:
        self.stored = open_tensors(path)
        # Tensors before settings, because their errors can name the layer.
        self.nvfp4_layers, self.fp8_layers = find_layers(self.stored)
        self.weights = {layer.name: read_nvfp4(self.stored, layer) for layer in self.nvfp4_layers}
        self.settings = read_settings(path if path.is_dir() else path.parent)
        check_settings(self.settings)
        if not self.weights:
            raise ValueError(
                f"{path} holds no NVFP4 layer: of its {len(self.stored.tensors)} tensors, "
                f"{len(self.fp8_layers)} are FP8 weights and none is packed"
            )


def load_nvfp4(
    path: str | os.PathLike[str], *, device: torch.device | str | int = "cpu"
) -> dict[str, NVFP4Tensor]:
    """The NVFP4 weights of a safetensors file or a model folder, by layer name.

    Reads ModelOpt's and compressed-tensors' checkpoints, and saved `NVFP4Linear` state dicts. Unquantized and
    FP8 layers are left out. A damaged checkpoint, or one in another format, raises `ValueError`.
    On the CPU the tensors map their files, as those of `safetensors.torch.load_file` do.
    """
    return {
        name: NVFP4Tensor(weight.data.contiguous(), weight.scales.contiguous(), weight.global_scale).to(
            device
        )
        for name, weight in Checkpoint(Path(path).expanduser()).weights.items()
    }
