"""Every private name of transformers that we call or override, to check on each upgrade."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import transformers
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from intel_spec.errors import UsageError, summarize
from intel_spec.modeling.generation.scoring import Callbacks
from intel_spec.modeling.generation.settings import Settings, fill_config, to_config


class Host(GenerationMixin):  # type: ignore[misc]
    """A host is as much of a model as the methods of GenerationMixin ask for."""

    device = torch.device("cpu")

    def __init__(
        self, config: Any, forward: Callable[..., Any], tokenizer: Callable[[], Any] = lambda: None
    ) -> None:
        self.config, self.forward, self._own_tokenizer = config, forward, tokenizer

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.forward(*arguments, **keywords)

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **_: Any) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def prepare(self, settings: Settings, length: int, new_tokens: int, padding: int) -> Any:
        """The config for prompts of `length` tokens, from which `padding` more were cut."""
        config = to_config(settings)
        config.max_length = length + new_tokens
        config.min_length = max(0, (settings["min_length"] or 0) - padding)
        if settings["min_new_tokens"] is not None:
            config.min_length = length + settings["min_new_tokens"]
        config.decoder_start_token_id = config.decoder_start_token_id or 0  # already in the prompt
        self._prepare_special_tokens(config, True, self.device)
        return config

    def processors(
        self, config: GenerationConfig, length: int, source: torch.Tensor, callbacks: Callbacks
    ) -> LogitsProcessorList:
        with _as_usage_error():
            return self._get_logits_processor(
                config,
                length,
                source,
                callbacks.prefix_allowed_tokens_fn,
                LogitsProcessorList(callbacks.logits_processor or ()),
                self.device,
                negative_prompt_ids=callbacks.negative_prompt_ids,
                negative_prompt_attention_mask=callbacks.negative_prompt_attention_mask,
            )

    def criteria(self, config: GenerationConfig, callbacks: Callbacks) -> Any:
        custom = transformers.StoppingCriteriaList(callbacks.stopping_criteria or ())
        lacks_tokenizer = config.stop_strings and callbacks.tokenizer is None
        tokenizer = self._own_tokenizer() if lacks_tokenizer else callbacks.tokenizer
        with _as_usage_error():
            return self._get_stopping_criteria(config, custom, tokenizer)

    def search_beams(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """`step` gives the beams' logits. The rest are the ids, processors, criteria and config."""
        # It needs no more of the config, and would ask an encoder-decoder for its attentions.
        sizes = SimpleNamespace(
            is_encoder_decoder=False, get_text_config=self.config.get_text_config
        )
        return Host(sizes, step)._beam_search(*arguments, False, use_cache=True)


class PipelineHooks:
    """This mixin has what a pipeline calls on its model as it starts."""

    _pipeline_task: ClassVar[str]
    generation_config: GenerationConfig

    def can_generate(self) -> bool:
        from transformers.pipelines import base

        # They log an error for any class that is not on one of their lists.
        known = getattr(base, "SUPPORTED_PEFT_TASKS", {}).setdefault(self._pipeline_task, [])
        if type(self).__name__ not in known:
            known.append(type(self).__name__)
        return True

    def _prepare_generation_config(
        self, generation_config: GenerationConfig, use_model_defaults: bool = True, **keywords: Any
    ) -> tuple[GenerationConfig, dict[str, Any]]:
        config = fill_config(generation_config, self.generation_config)
        return config, config.update(**keywords)


class WhisperHooks:
    """This mixin goes before Whisper's, and leaves the times of tokens to `token_times`."""

    def _prepare_generation_config(self, config: Any, **keywords: Any) -> tuple[Any, Any]:
        return config, keywords

    def _extract_token_timestamps(
        self: Any, generate_outputs: Any, alignment_heads: Any, num_frames: Any, num_input_ids: int
    ) -> Any:
        align = super()._extract_token_timestamps  # type: ignore[misc]
        sequences = generate_outputs.sequences
        return self.token_times(align, sequences, alignment_heads, num_frames, num_input_ids)


def split_words(tokenizer: Any, tokens: list[int], language: str) -> Iterator[tuple[str, Any]]:
    """Each word of Whisper's tokens, with their places."""
    from transformers.models.whisper.tokenization_whisper import _combine_tokens_into_words

    texts, _, places = _combine_tokens_into_words(tokenizer, tokens, language)
    return zip(texts, places, strict=True)


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise UsageError(f"{summarize(error)}. Correct that option.") from error
