"""What each key of PEFT's LoraConfig means for a merge. A key that is not known here is refused."""

import math
import re
from dataclasses import dataclass
from typing import Any

from intel_spec.errors import UsageError, summarize
from intel_spec.models.families.pipo import PAD_KEY
from intel_spec.models.storage.bundle import Json

MERGE_ELSEWHERE = "Merge it with PEFT's merge_and_unload, and export the result."

_FOLLOWED = {
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("compressor_type", PAD_KEY),
}
_WITHOUT_EFFECT = {
    *("peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    # These act only in training, or through a key that is judged on its own.
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    # These act only through further tensors, which are judged by name.
    *("bias", "modules_to_save", "ensure_weight_tying"),
}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    # The others, such as PiSSA, also change the model's own weights, and do not save the change.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_OFF: tuple[Any, ...] = (None, False, [])
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


@dataclass(frozen=True)
class LoraConfig:
    """A config says which modules an adapter changes, and how strongly."""

    adapter: str  # its name
    values: Json

    def __post_init__(self) -> None:
        if self.values.get("peft_type", "LORA") != "LORA":
            raise UsageError(f"{self.adapter} is not a LoRA adapter. {MERGE_ELSEWHERE}")
        for key, value in self.values.items():
            if key not in _FOLLOWED | _WITHOUT_EFFECT and value not in _ALLOWED.get(key, _OFF):
                raise UsageError(
                    f"{self.adapter} sets {key} to {value!r:.60}, which is not supported. "
                    + MERGE_ELSEWHERE
                )

    def scale(self, module: str, rank: int) -> float:
        """`module` is named as in the adapter's own tensors, since its patterns mean that name."""
        try:
            fits = self._targets(module) and rank == self._own(module, "rank", "r", _DEFAULT_RANK)
            alpha = float(self._own(module, "alpha", "lora_alpha", _DEFAULT_ALPHA))
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"The config of {self.adapter} is not valid ({summarize(error)}). "
                "Save the adapter again."
            ) from None
        if not (fits and math.isfinite(alpha)):
            raise UsageError(
                f"{self.adapter} holds factors of rank {rank} for {module}, which its config does "
                "not call for. Check its r, lora_alpha and target_modules, or save it again."
            )
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)

    def _own(self, module: str, kind: str, general: str, default: int) -> Any:
        patterns = (self.values.get(f"{kind}_pattern") or {}).items()
        own = (value for each, value in patterns if re.fullmatch(rf"(.*\.)?({each})", module))
        return next(own, self.values.get(general, default))

    def _targets(self, module: str) -> bool:
        targets = self.values.get("target_modules") or []
        if _names(self.values.get("exclude_modules") or [], module):
            return False
        if targets == "all-linear":
            return module != "lm_head"
        if isinstance(targets, str) or module in targets:
            return _names(targets, module)
        return _names(targets, module) and self._is_in_a_chosen_layer(module)

    def _is_in_a_chosen_layer(self, module: str) -> bool:
        layers, lists = self.values.get("layers_to_transform"), self.values.get("layers_pattern")
        if layers in (None, []):
            return True
        for name in [lists] if lists and isinstance(lists, str) else lists or ["[^.]*"]:
            if found := re.search(rf"(?:^|\.){name}\.(?P<layer>\d+)\.", module):
                return int(found["layer"]) in (layers if isinstance(layers, list) else [layers])
        return False


def _names(choice: str | list[str], module: str) -> bool:
    """A choice is a regular expression, or a list of the ends of names."""
    if isinstance(choice, str):
        return bool(re.fullmatch(choice, module))
    return any(f".{module}".endswith(f".{each}") for each in choice)
