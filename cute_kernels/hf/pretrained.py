"""`from_pretrained`."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..checkpoint.reader import Checkpoint
from ..runtime.arguments import PTX_TYPES, check_dtype_choice
from .placement import place_layers
from .quantizer import BeforeLoading

# These would pick other weights than the folder's, or shard layers that transformers can't.
_UNSUPPORTED = (
    "quantization_config",
    "state_dict",
    "gguf_file",
    "variant",
    "ignore_mismatched_sizes",
    "tp_plan",
    "tp_size",
    "distributed_config",
)


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    model_class: type[PreTrainedModel] | None = None,
    **kwargs: Any,
) -> Any:
    """An NVFP4 model folder as a transformers model, with `NVFP4Linear` layers. FP8 layers are dequantized.

    `dtype` is that of activations and unquantized weights; by default the config's, or else bf16. `device` is
    short for a `device_map` of one device. `model_class` replaces the architecture that the config names.
    Other arguments go to transformers' `from_pretrained`.
    """
    folder = Path(path).expanduser() / kwargs.pop("subfolder", "")
    if not (folder / "config.json").is_file():
        raise ValueError(
            f"path must be a model folder with a config.json, got {folder}; "
            "huggingface_hub.snapshot_download gives the folder of a model on the Hub"
        )
    for name in _UNSUPPORTED:
        if kwargs.pop(name, None) not in (None, False):
            raise ValueError(f"{name} isn't supported for NVFP4 checkpoints")
    if device is not None:
        if kwargs.get("device_map") is not None:
            raise ValueError(f"pass device or device_map, not both: got {device} and {kwargs['device_map']}")
        kwargs["device_map"] = device
    # Packed weights are buffers, which an offloaded layer would otherwise keep on the GPU.
    kwargs.setdefault("offload_buffers", True)
    wants_info = kwargs.pop("output_loading_info", False)
    older_dtype = kwargs.pop("torch_dtype", None)
    trust_remote_code = kwargs.pop("trust_remote_code", False)

    checkpoint = Checkpoint(folder)
    config, kwargs = _read_config(folder, trust_remote_code, kwargs)
    dense_dtype = _choose_dtype(dtype or older_dtype, config)
    model_class = model_class or _choose_class(config, trust_remote_code)
    if kwargs.get("generation_config") is None and (folder / "generation_config.json").is_file():
        kwargs["generation_config"] = GenerationConfig.from_pretrained(folder)

    # Which tensors to load depends on the model, so the state dict is filled once that exists.
    state: dict[str, Any] = {}
    shapes: dict[str, torch.Size] = {}

    def prepare(model: PreTrainedModel) -> None:
        state.update(place_layers(model, checkpoint, dense_dtype, kwargs.get("key_mapping")))
        shapes.update({key: tensor.shape for key, tensor in model.state_dict().items()})

    loaded: Any = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        quantization_config=BeforeLoading(prepare),
        dtype=dense_dtype,
        output_loading_info=True,
        # Reported below, by name.
        ignore_mismatched_sizes=True,
        **kwargs,
    )
    model, info = loaded
    _check_loaded(folder, model, info, shapes)
    model.name_or_path = model.config.name_or_path = str(folder)
    return (model, info) if wants_info else model


def _read_config(
    folder: Path, trust_remote_code: bool, kwargs: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config without its quantization, and the arguments that weren't overrides of it."""
    config = kwargs.pop("config", None) or folder
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, kwargs = AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, trust_remote_code=trust_remote_code, **kwargs
        )
        kwargs.pop("name_or_path", None)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    return config, kwargs


def _choose_dtype(dtype: torch.dtype | str | None, config: PreTrainedConfig) -> torch.dtype:
    if dtype in (None, "auto"):
        dtype = config.dtype or torch.bfloat16
    chosen: Any = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    check_dtype_choice("dtype", chosen, PTX_TYPES)
    return chosen  # type: ignore[no-any-return]


def _choose_class(config: PreTrainedConfig, trust_remote_code: bool) -> type[PreTrainedModel]:
    is_remote = trust_remote_code and hasattr(config, "auto_map")
    if config.architectures and not is_remote and hasattr(transformers, config.architectures[0]):
        named: type[PreTrainedModel] = getattr(transformers, config.architectures[0])
        return named
    with torch.device("meta"):
        return type(
            AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
        )


def _check_loaded(
    folder: Path, model: PreTrainedModel, info: dict[str, Any], shapes: dict[str, torch.Size]
) -> None:
    """Transformers fills missing weights at random, and some versions check no shapes beside a quantizer."""
    if missing := info["missing_keys"]:
        names = ", ".join(sorted(missing)[:3])
        raise ValueError(
            f"{folder} lacks {len(missing)} of {type(model).__name__}'s tensors, such as {names}"
        )
    found = {key: tensor.shape for key, tensor in model.state_dict().items()}
    found |= {key: stored_shape for key, stored_shape, _ in info["mismatched_keys"]}
    for key, shape in found.items():
        if shape != shapes.get(key, shape):
            raise ValueError(
                f"{folder}: {key!r} has shape {tuple(shape)}, but the config gives it {tuple(shapes[key])}"
            )
