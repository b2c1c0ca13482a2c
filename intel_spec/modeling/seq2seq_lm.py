"""SpeculativeModelForSeq2SeqLM, and what it shares with the speech model."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import Seq2SeqLMOutput

from intel_spec.decoding.loop import check_ids
from intel_spec.decoding.runner import EncoderInput
from intel_spec.decoding.scopes import Scope
from intel_spec.errors import UsageError
from intel_spec.modeling.base import SpeculativeModel
from intel_spec.modeling.forward import IGNORED_LABEL, compute_logits, cross_entropy, refuse_others
from intel_spec.modeling.generation.call import Call
from intel_spec.modeling.generation.inputs import Batch, as_id_matrix
from intel_spec.modeling.generation.outputs import SpeculativeOutput
from intel_spec.modeling.generation.settings import is_contrastive
from intel_spec.runtime.session import Session

MAX_INPUT_TOKENS = 8192  # the encoder's attention grows with the square


class EncoderDecoderModel(SpeculativeModel):
    """This is the base of the model classes whose decoder attends to an encoder."""

    def _decoder_logits(self, scopes: Sequence[Scope], keywords: dict[str, Any]) -> Seq2SeqLMOutput:
        ids, labels = keywords.pop("decoder_input_ids", None), keywords.pop("labels", None)
        if ids is None and labels is not None:
            ids = as_id_matrix("labels", labels).roll(1, dims=1)
            ids[ids == IGNORED_LABEL], ids[:, 0] = 0, self.config.decoder_start_token_id
        mask = keywords.pop("decoder_attention_mask", None)
        batch = decoder_batch(as_id_matrix("decoder_input_ids", ids), mask, scopes)
        refuse_others({k: v for k, v in keywords.items() if k not in ("return_dict", "use_cache")})
        with self._lock:
            logits = compute_logits(self._pair.target, batch, batch.width)
        loss = None if labels is None else cross_entropy(logits, labels, shift=0)
        return Seq2SeqLMOutput(loss=loss, logits=logits)

    def _new_call(self, given: GenerationConfig | None, keywords: dict[str, Any]) -> Call:
        call = super()._new_call(given, keywords)
        if call.settings["guidance_scale"] not in (None, 1):
            raise UsageError("guidance_scale is for causal models. Drop it.")
        if is_contrastive(call.settings):
            raise UsageError("penalty_alpha is for causal models. Drop it.")
        return call


class _T5Session(Session):
    encoder_decoder = "t5"


class SpeculativeModelForSeq2SeqLM(EncoderDecoderModel):
    """A T5 model that decodes with a draft, and gives the text it would alone."""

    _pipeline_task = "text2text-generation"
    _session_class = _T5Session

    def generate(
        self,
        inputs: Any = None,
        generation_config: GenerationConfig | None = None,
        *,
        input_ids: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        **keywords: Any,
    ) -> torch.Tensor | SpeculativeOutput:
        """As SpeculativeModelForCausalLM's. The sequences are the decoder's alone."""
        with self._taking_a_turn(keywords.get("streamer")):
            if (inputs is None) == (input_ids is None):
                raise UsageError("generate needs one prompt. Pass input_ids, by name or position.")
            call = self._new_call(generation_config, keywords)
            source = as_id_matrix("input_ids", input_ids if inputs is None else inputs)
            scopes = self._scopes(source, attention_mask)
            first = call.settings["decoder_start_token_id"]
            ids = torch.full(
                (len(source), 1), self.config.decoder_start_token_id if first is None else first
            )
            if decoder_input_ids is not None:
                given = as_id_matrix("decoder_input_ids", decoder_input_ids)
                lacks_start = len(given) == len(ids) and bool((given[:, :1] != ids).all())
                ids = torch.cat([ids, given], dim=1) if lacks_start else given
                if lacks_start and decoder_attention_mask is not None:
                    mask = as_id_matrix("decoder_attention_mask", decoder_attention_mask)
                    decoder_attention_mask = torch.nn.functional.pad(mask, (1, 0), value=1)
            output = call.run(decoder_batch(ids, decoder_attention_mask, scopes, source))
            assert output.stats
            output.stats.encoder_seconds = sum(
                s.encoder_input.seconds for s in scopes if s.encoder_input
            )
        return output if call.settings["return_dict_in_generate"] else output.sequences

    def forward(self, input_ids: Any = None, attention_mask: Any = None, **keywords: Any) -> Any:
        """The logits after each of `decoder_input_ids`, and with `labels` their loss."""
        scopes = self._scopes(as_id_matrix("input_ids", input_ids), attention_mask)
        return self._decoder_logits(scopes, keywords)

    def _scopes(self, ids: torch.Tensor, attention_mask: Any) -> list[Scope]:
        texts = Batch.of(ids, attention_mask, []).prompts()
        for text in texts:
            if not 0 < len(text) <= MAX_INPUT_TOKENS:
                raise UsageError(f"An input has {len(text)} tokens. Give 1 to {MAX_INPUT_TOKENS}.")
            check_ids(text, self._pair.limits)
        return [Scope(EncoderInput(torch.tensor([text]).numpy())) for text in texts]


def decoder_batch(
    ids: torch.Tensor, mask: Any, scopes: Sequence[Scope], source: torch.Tensor | None = None
) -> Batch:
    if len(ids) != len(scopes):
        raise UsageError("decoder_input_ids and the inputs differ in rows. Give one for each.")
    return Batch.of(ids, mask, scopes, source)
