"""The hook by which transformers lets us change a model between building it and loading its weights."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..runtime.ops import NAMESPACE

# The registry is global, and a process may hold two copies of this package.
_METHOD = f"{NAMESPACE}_nvfp4"


@register_quantization_config(_METHOD)
class BeforeLoading(QuantizationConfigMixin):
    """As a `quantization_config`, calls `prepare` with the model while it is still on the meta device."""

    def __init__(self, prepare: Callable[[PreTrainedModel], None]) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.prepare = prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: BeforeLoading

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self.quantization_config.prepare(model)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        # What remains is an ordinary model, as after `quantize_model`: it can be cast, copied and saved.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False
