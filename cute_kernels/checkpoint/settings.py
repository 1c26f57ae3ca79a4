"""What a folder's JSON files say about its quantization. The tensors decide the rest."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..kernels.gemv_nvfp4.config import BLOCK
from .files import read_json

_METHODS = re.compile(r"modelopt.*|compressed[-_]tensors|fp8", re.IGNORECASE)
_OTHER_ALGORITHMS = re.compile(r"AWQ|SVD|MXFP4|INT4", re.IGNORECASE)
# A transform at any other location acts on activations.
_FUSED_LOCATIONS = ("weight_input", "weight_output")

# Every JSON object in the quantization settings, with its file.
Settings = list[tuple[Path, dict[str, Any]]]


def read_settings(folder: Path) -> Settings:
    sections: list[tuple[Path, object]] = []
    if (file := folder / "config.json").exists():
        # A multimodal model may keep the section in its text model's config.
        for config in _objects(read_json(file)):
            sections += [(file, config.get(name)) for name in ("quantization_config", "compression_config")]
    if (file := folder / "hf_quant_config.json").exists():
        sections.append((file, read_json(file)))
    return [(file, entry) for file, section in sections for entry in _objects(section)]


def check_settings(settings: Settings) -> None:
    for file, entry in settings:
        if problem := _problem(entry):
            raise ValueError(f"{file}: {problem}")


def declared_blocks(settings: Settings) -> list[tuple[int, int]]:
    """The (rows, columns) that share a scale, in each FP8 scheme that says."""
    blocks = []
    for _, entry in settings:
        match entry:
            case {"block_structure": [int(rows), int(columns)]}:
                blocks.append((rows, columns))
            case {"weight_block_size": [int(rows), int(columns)]}:
                blocks.append((rows, columns))
            case {"weights": {"num_bits": 8, "group_size": int(columns)}}:
                blocks.append((1, columns))
    return [block for block in blocks if min(block) > 0]


def _objects(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)


def _problem(entry: dict[str, Any]) -> str | None:
    layers = f"layers {entry['targets']}" if "targets" in entry else "its layers"
    match entry:
        case {"quant_method": str(method)} if not _METHODS.fullmatch(method):
            return f"quant_method is {method!r}; only ModelOpt's and compressed-tensors' NVFP4 can be read"
        case {"quant_algo": str(algorithm)} if _OTHER_ALGORITHMS.search(algorithm):
            return f"quant_algo is {algorithm!r}, which isn't plain NVFP4"
        case {"quant_algo": str(name), "group_size": int(block)} if "NVFP4" in name and block != BLOCK:
            return f"{layers} have a block of {block}; NVFP4's is {BLOCK}"
        case {"weights": {"num_bits": 4, "type": "int"}}:
            return f"{layers} hold 4-bit integers, not NVFP4"
        case {"weights": {"num_bits": 4, "group_size": int(block)}} if block != BLOCK:
            return f"{layers} have a block of {block}; NVFP4's is {BLOCK}"
        case {"location": location} if location not in _FUSED_LOCATIONS:
            return f"{layers} need a run-time transform (at {location!r}), which isn't supported"
    return None
