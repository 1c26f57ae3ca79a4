"""Sorting a checkpoint's keys into NVFP4 layers, FP8 layers and the rest."""

import re
from dataclasses import dataclass

import torch

from .files import Stored

PACKED_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

# A module's tensors are `layer.weight_scale`. ModelOpt names those of a bare parameter, such as fused
# experts, `experts.down_proj_weight_scale`, beside the data in `experts.down_proj`.
_PART = re.compile(r"(?:(.+)([._]))?(weight(?:_packed|_scale|_scale_inv|_scale_2|_global_scale)?)")
# Calibration for quantized activations and KV caches, which stay 16-bit here.
ACTIVATION_PART = re.compile(
    r"(?:^|[._])(?:(?:input|output|[qkv])_(?:scale|global_scale|zero_point)|[kv]_bias|\w+_quantizer\._amax)$"
)
_OTHER_FORMATS = [
    (re.compile(rf"(?:(.+?)[._])??({part})"), description)
    for part, description in {
        r"pre_quant_scale": "is AWQ-smoothed, so its inputs would need scaling",
        r"svdquant_lora_\w+": "is SVDQuant, with a low-rank branch",
        r"qweight|qzeros": "is in AWQ or GPTQ format",
        r"weight\.(?:absmax|quant_map|quant_state\.\w+)|SCB": "is in bitsandbytes format",
        r"comfy_quant": "is in ComfyUI's format",
    }.items()
]


@dataclass(frozen=True)
class Layer:
    """The keys of one quantized weight."""

    name: str
    # The key that the weight would have if it weren't quantized.
    dense_key: str
    # By part: "weight", "weight_scale" and so on.
    keys: dict[str, str]

    @property
    def data_key(self) -> str:
        return self.keys.get("weight_packed") or self.keys["weight"]


def find_layers(stored: Stored) -> tuple[list[Layer], list[Layer]]:
    """The layers that claim to be NVFP4, and the FP8 ones. Raises for any other quantized tensor."""
    _check_formats(stored)
    packed, fp8 = [], []
    for layer in _group(stored):
        some_key = next(iter(layer.keys.values()))
        if ("weight" in layer.keys) == ("weight_packed" in layer.keys):
            problem = f"must have either weight or weight_packed, got {', '.join(layer.keys)}"
            raise stored.error(some_key, layer.name, problem)
        dtype = stored.tensors[layer.data_key].dtype
        if dtype in PACKED_DTYPES:
            packed.append(layer)
        elif dtype in _FP8_DTYPES and layer.keys.keys() <= {"weight", "weight_scale", "weight_scale_inv"}:
            fp8.append(layer)
        elif not dtype.is_floating_point:
            raise stored.error(layer.data_key, layer.name, f"holds integers ({dtype}), not NVFP4")
        elif layer.keys.keys() != {"weight"}:
            problem = f"has {', '.join(layer.keys)}, but its data is {dtype}; NVFP4 is packed in torch.uint8"
            raise stored.error(layer.data_key, layer.name, problem)
    _check_leftovers(stored, packed, fp8)
    return packed, fp8


def _group(stored: Stored) -> list[Layer]:
    layers: dict[str, Layer] = {}
    for key in stored.tensors:
        if not (match := _PART.fullmatch(key)):
            continue
        name, separator, part = match.groups("")
        is_bare = separator == "_"
        if is_bare and part == "weight":
            continue  # A parameter such as `in_proj_weight`.
        if name not in layers:
            dense_key = name if is_bare else f"{name}{separator}weight"
            layers[name] = Layer(name, dense_key, {"weight": name} if name in stored.tensors else {})
        layers[name].keys[part] = key
    return list(layers.values())


def _check_formats(stored: Stored) -> None:
    for key, tensor in stored.tensors.items():
        for pattern, description in _OTHER_FORMATS:
            if match := pattern.fullmatch(key):
                raise stored.error(key, match[1] or "", f"{description} (it has {match[2]}), not plain NVFP4")
        if key.endswith(("_blocks", ".blocks")) and tensor.dtype in PACKED_DTYPES:
            raise stored.error(key, key[: -len("_blocks")], "is MXFP4, not NVFP4")


def _check_leftovers(stored: Stored, packed: list[Layer], fp8: list[Layer]) -> None:
    claimed = {key for layer in packed + fp8 for key in layer.keys.values()}
    names = {layer.name for layer in packed if layer.name}
    for key, tensor in stored.tensors.items():
        if key in claimed or ACTIVATION_PART.search(key):
            continue
        # Anything else inside an NVFP4 layer (a zero point, a rotation, an adapter) changes what it computes.
        for dot in re.finditer(r"\.", key):
            name, part = key[: dot.start()], key[dot.end() :]
            if name in names and part not in ("bias", "weight_shape"):
                problem = f"has {part}, which isn't part of NVFP4 and may be a run-time transform or offset"
                raise stored.error(key, name, problem)
        # Some older models store 4-D attention masks as uint8.
        if tensor.dtype in PACKED_DTYPES and tensor.dim() in (2, 3):
            raise stored.error(key, key, "holds packed data, but has no weight_scale")
