"""A checkpoint's files, as one table of tensors."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

# ModelOpt adds these when it rewrites a diffusion model for other runtimes. That step may also swizzle the
# scales, which can leave their shape unchanged and is recorded nowhere.
_REWRITE_MARKS = {"quantization_config", "_quantization_metadata"}


@dataclass
class Stored:
    """Tensors by key. They map their files, so none is read until it is used."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)

    def error(self, key: str, layer: str, problem: str) -> ValueError:
        return ValueError(f"{self.files[key]}: layer {layer!r} {problem}")


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} can't be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object, got {type(content).__name__}")
    return content


def open_tensors(path: Path) -> Stored:
    """`path` is a safetensors file, an index, or a folder."""
    if not path.exists():
        raise ValueError(f"{path} doesn't exist; expected a safetensors file or a model folder")
    if not path.is_dir():
        return _open_index(path) if path.suffix == ".json" else _open_shards([path])
    # As in transformers, this file beats an index that an earlier save left behind.
    if (single := path / "model.safetensors").exists():
        return _open_shards([single])
    if (index := path / "model.safetensors.index.json").exists():
        return _open_index(index)
    return _open_shards(_list_shards(path))


def _list_shards(folder: Path) -> list[Path]:
    shards = sorted(folder.glob("[!.]*.safetensors"))
    if not shards:
        raise ValueError(f"{folder} holds no .safetensors file")
    for shard in shards:
        if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", shard.name):
            stem, number, ending, count = numbered.groups()
            for i in range(1, int(count) + 1):
                if not (sibling := folder / f"{stem}{i:0{len(number)}}{ending}").exists():
                    raise ValueError(f"{sibling} is missing, though {shard.name} is there")
    return shards


def _open_index(index: Path) -> Stored:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} must have a weight_map from tensor names to files, got {weight_map!r:.60}")
    shards: dict[str, Path] = {}
    for key, name in weight_map.items():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{index} must map {key!r} to a file in its folder, got {name!r}")
        if name not in shards:
            shards[name] = index.parent / name
            if not shards[name].is_file():
                raise ValueError(f"{shards[name]} is missing; {index.name} places {key!r} there")
    stored = _open_shards(list(shards.values()))
    for key, name in weight_map.items():
        if stored.files.get(key) != shards[name]:
            raise ValueError(f"{shards[name]} doesn't hold {key!r}, which {index.name} places there")
    return stored


def _open_shards(shards: list[Path]) -> Stored:
    # Here, so that a server with a bundle needs only torch and tvm-ffi.
    from safetensors import SafetensorError, safe_open

    stored = Stored()
    for shard in shards:
        try:
            with safe_open(shard, "pt") as file:
                marks = _REWRITE_MARKS.intersection(file.metadata() or ())
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118, not a dict.
        except (OSError, SafetensorError) as error:
            raise ValueError(
                f"{shard} is truncated, unreadable or not a safetensors file: {error}"
            ) from error
        if marks:
            raise ValueError(
                f"{shard} has {min(marks)!r} in its header: it was rewritten for a diffusion runtime, and "
                "doesn't say whether its scales are swizzled; export it without post-processing"
            )
        if repeated := tensors.keys() & stored.tensors.keys():
            key = min(repeated)
            raise ValueError(f"{shard} and {stored.files[key]} both hold {key!r}")
        stored.tensors |= tensors
        stored.files |= dict.fromkeys(tensors, shard)
    return stored
