"""From samples to a transcript, for the command and the server."""

import re
from typing import Any

import torch
from transformers import WhisperFeatureExtractor

from intel_spec.audio.files import Samples
from intel_spec.audio.transcript import Segment, Transcript
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.modeling.speech import SpeculativeModelForSpeechSeq2Seq
from intel_spec.text.tokenizer import load_tokenizer


class Transcriber:
    def __init__(self, model: SpeculativeModelForSpeechSeq2Seq) -> None:
        self._model = model
        self._tokenizer = load_tokenizer(model.model_save_dir)
        try:
            self._extractor = WhisperFeatureExtractor.from_pretrained(model.model_save_dir)
        except OSError as error:
            raise ModelError(
                f"{model.model_save_dir} has no feature extractor ({summarize(error)}). "
                "Export the model again."
            ) from error
        self.rate: int = self._extractor.sampling_rate

    def transcribe(
        self,
        samples: Samples,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        **keywords: Any,
    ) -> Transcript:
        is_long = len(samples) > self._extractor.n_samples
        inputs = self._extractor(
            samples,
            sampling_rate=self.rate,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        if getattr(self._model.generation_config, "is_multilingual", False):
            keywords |= {"language": language, "task": "translate" if translate else "transcribe"}
        elif translate or (language or "en").lower() not in ("en", "english"):
            raise UsageError("This model knows only English. Use a multilingual one.")
        if prompt:
            keywords["prompt_ids"] = self._prompt_ids(prompt)
        output = self._model.generate(
            **inputs, return_timestamps=True, return_segments=True, **keywords
        )
        duration, [found] = len(samples) / self.rate, output["segments"]
        segments = [
            Segment(
                round(min(float(each["start"]), duration), 3),
                round(min(float(each["end"]), duration), 3),
                self._tokenizer.decode(each["tokens"], skip_special_tokens=True),
            )
            for each in found
        ]
        return Transcript(self._language(found), duration, segments, output["stats"].to_dict())

    def _prompt_ids(self, text: str) -> torch.Tensor:
        ids = self._tokenizer.encode(
            f" {text.strip()}", add_special_tokens=False, split_special_tokens=True
        )
        start = self._tokenizer.convert_tokens_to_ids("<|startofprev|>")
        if len(ids) > (most := self._model.config.max_target_positions // 2 - 1):
            raise UsageError(f"The prompt has {len(ids)} tokens. Shorten it to {most}.")
        return torch.tensor([start, *ids])

    def _language(self, segments: list[dict[str, Any]]) -> str:
        """The one that the first window was decoded in."""
        codes = getattr(self._model.generation_config, "lang_to_id", None) or {}
        result = segments[0]["result"] if segments else torch.zeros(0)
        tokens = (result["sequences"] if isinstance(result, dict) else result).tolist()
        return next((re.sub(r"[<|>]", "", code) for code, n in codes.items() if n in tokens), "en")
