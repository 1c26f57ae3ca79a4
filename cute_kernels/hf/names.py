"""Where a checkpoint's keys end up in a transformers model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class Deferred:
    """Stands for a safetensors slice: transformers indexes it when the weight's turn comes."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make

    def __getitem__(self, index: Any) -> Tensor:
        return self._make()[index]


class Names:
    """Transformers renames, splits and merges the keys of many checkpoints as it loads them."""

    def __init__(self, model: PreTrainedModel, key_mapping: dict[str, str] | None) -> None:
        transforms = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix
        self.expected = model.state_dict()

    def converter(self, pattern: str) -> WeightConverter:
        return next(each for each in self._converters if pattern in each.source_patterns)

    def target(self, key: str) -> tuple[str, str | None]:
        """The model's key for a stored one, and the pattern of any converter that would reshape it."""
        target, converter = rename_source_key(
            key, self._renamings, self._converters, self._prefix, self.expected
        )
        if target not in self.expected and key in self.expected:
            return key, None
        return target, converter


def nearest_module(model: nn.Module, key: str) -> tuple[str, nn.Module]:
    path: list[str] = []
    for part in key.split("."):
        if (child := model._modules.get(part)) is None:
            break
        path.append(part)
        model = child
    return ".".join(path), model
