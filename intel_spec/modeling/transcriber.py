"""From samples to a transcript, for the command and the server."""

import re
from typing import Any

import torch
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from intel_spec.audio.files import Samples
from intel_spec.audio.silence import remove_silence
from intel_spec.audio.transcript import Segment, Transcript
from intel_spec.decoding.stats import Stats
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.modeling.speech import SpeculativeModelForSpeechSeq2Seq
from intel_spec.text.loading import reading_tokenizer
from intel_spec.text.pretrained import load_pretrained


class Transcriber:
    def __init__(self, model: SpeculativeModelForSpeechSeq2Seq) -> None:
        self._model = model
        with reading_tokenizer(model.model_save_dir):  # only Whisper's class knows the timestamps
            self._tokenizer = load_pretrained(model.model_save_dir, False, by_class=True)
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
        code = self._language_code(language)
        if getattr(self._model.generation_config, "is_multilingual", False):
            keywords |= {"language": language, "task": "translate" if translate else "transcribe"}
        elif translate or code != "en":
            raise UsageError("This model knows only English. Use a multilingual one.")
        if prompt:
            keywords["prompt_ids"] = self._prompt_ids(prompt)
        duration, sound = len(samples) / self.rate, remove_silence(samples, self.rate)
        if not sound.spans:
            return Transcript(code, duration, [], Stats().to_dict())
        is_long = len(sound.samples) > self._extractor.n_samples
        inputs = self._extractor(
            sound.samples,
            sampling_rate=self.rate,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        output = self._model.generate(
            **inputs, return_timestamps=True, return_segments=True, **keywords
        )
        [found], segments = output["segments"], []
        for each in found:
            if sound.is_in_last_silence(float(each["start"])):
                continue
            start, end = sound.locate(float(each["start"]), float(each["end"]))
            text = self._tokenizer.decode(each["tokens"], skip_special_tokens=True)
            segments.append(Segment(round(start, 3), round(end, 3), text))
        return Transcript(self._language(found), duration, segments, output["stats"].to_dict())

    def _language_code(self, language: str | None) -> str:
        name = (language or "en").lower()
        code: str = TO_LANGUAGE_CODE.get(name, name.strip("<|>"))
        known = getattr(self._model.generation_config, "lang_to_id", None)
        if known and f"<|{code}|>" not in known:
            raise UsageError(
                f"Unsupported language: {language}. Give a name or a code, such as de."
            )
        return code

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
