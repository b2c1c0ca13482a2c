"""SpeculativeModelForCausalLM."""

from typing import Any

import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from intel_spec.errors import UsageError
from intel_spec.modeling.base import SpeculativeModel
from intel_spec.modeling.forward import (
    TokenCache,
    after_past,
    compute_logits,
    cross_entropy,
    pop_past,
    refuse_others,
)
from intel_spec.modeling.generation.inputs import Batch, as_id_matrix, check_implied
from intel_spec.modeling.generation.outputs import SpeculativeOutput
from intel_spec.modeling.generation.settings import Settings, eos_ids, is_contrastive
from intel_spec.models.layers.description import Tap


class SpeculativeModelForCausalLM(SpeculativeModel):
    """A causal language model that decodes with a draft, and gives the text it would alone."""

    _pipeline_task = "text-generation"

    def generate(
        self,
        inputs: Any = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        *,
        input_ids: Any = None,
        attention_mask: Any = None,
        **keywords: Any,
    ) -> torch.Tensor | SpeculativeOutput:
        """As in transformers, plus `speculate`, `seed`, `verification` and `prediction`."""
        with self._taking_a_turn(keywords.get("streamer")):
            if inputs is not None and input_ids is not None:
                raise UsageError("generate needs one prompt. Pass input_ids, by name or position.")
            pop_past(keywords)
            implied = {name: keywords.pop(name, None) for name in _MODEL_INPUTS}
            keywords |= {
                "logits_processor": logits_processor,
                "stopping_criteria": stopping_criteria,
            }
            call = self._new_call(generation_config, keywords)
            ids = _prompt(input_ids if inputs is None else inputs, call.settings)
            if attention_mask is None:
                attention_mask = _infer_mask(ids, call.settings)
            scopes = [self._scope(call.settings["use_cache"])] * len(ids)
            batch = Batch.of(ids, attention_mask, scopes)
            check_implied(implied, batch.mask)
            if is_contrastive(call.settings):
                layers = self.config.get_text_config().num_hidden_layers
                output = call.contrast(self._models.tapped(Tap(layers - 1, "normed")), batch)
            else:
                output = call.run(batch)
        return output if call.settings["return_dict_in_generate"] else output.sequences

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        labels: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        """The target's logits, and with `labels` their loss."""
        new = as_id_matrix("input_ids", input_ids)
        ids, attention_mask = after_past(new, attention_mask, pop_past(others))
        batch = Batch.of(ids, attention_mask, [self._scope(use_cache)] * len(ids))
        check_implied(others, batch.mask)
        refuse_others(others)
        with self._lock:
            last = min(logits_to_keep or new.shape[1], new.shape[1])
            logits = compute_logits(self._pair.target, batch, last)
        output = CausalLMOutputWithPast(
            None if labels is None else cross_entropy(logits, labels, shift=1),
            logits,
            None if use_cache is False else TokenCache(ids, batch.mask),
        )
        return output.to_tuple() if return_dict is False else output


_MODEL_INPUTS = ("token_type_ids", "position_ids", "inputs_embeds")


def _prompt(given: Any, settings: Settings) -> torch.Tensor:
    if given is None and settings["bos_token_id"] is None:
        raise UsageError(
            "generate needs a prompt. Pass input_ids, or a bos_token_id to start from."
        )
    return as_id_matrix("input_ids", [[settings["bos_token_id"]]] if given is None else given)


def _infer_mask(ids: torch.Tensor, settings: Settings) -> torch.Tensor | None:
    """As transformers does, where padding has a token of its own."""
    pad = settings["pad_token_id"]
    if pad is None or pad in eos_ids(settings) or (ids == pad).all(1).any():
        return None
    return ids.ne(pad)
