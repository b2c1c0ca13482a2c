"""From samples to a transcript, for the command and the server."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from intel_spec.audio.options import TranscribeOptions
from intel_spec.audio.recording import Recording
from intel_spec.audio.silence import Sound, is_steady_throughout, keep_all, remove_silence
from intel_spec.audio.speakers.labels import FindTurns, label_speakers, load_turn_finder
from intel_spec.audio.transcript import Segment, Transcript, Word
from intel_spec.audio.windows import Window, cut_windows
from intel_spec.decoding.stats import Stats
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.modeling.fallback import Attempt, Fallback, Found
from intel_spec.modeling.generation.internals import split_words
from intel_spec.modeling.speech import SpeculativeModelForSpeechSeq2Seq
from intel_spec.text.loading import reading_tokenizer
from intel_spec.text.pretrained import load_pretrained

_LEAST_REST_SECONDS = 0.5  # of a window that Whisper has left unfinished, for a second reading
_LOOPS = "The text repeats itself and may be wrong in {} window(s), first from {:.0f} s."


class Transcriber:
    """A transcriber runs a Whisper model over a recording of any length."""

    def __init__(
        self, model: SpeculativeModelForSpeechSeq2Seq, speaker_pipeline: str | None = None
    ) -> None:
        self._model, self._speaker_pipeline = model, speaker_pipeline
        with reading_tokenizer(model.model_save_dir):  # only Whisper's class knows the timestamps
            self._tokenizer = load_pretrained(model.model_save_dir, False, by_class=True)
        try:
            self._extractor = WhisperFeatureExtractor.from_pretrained(model.model_save_dir)
        except OSError as error:
            raise ModelError(
                f"{model.model_save_dir} has no feature extractor ({summarize(error)}). "
                "Export the model again."
            ) from error
        self._fallback = Fallback(model, self._tokenizer)
        self.rate: int = self._extractor.sampling_rate
        if speaker_pipeline:  # a mistake in its name should show at once
            _ = self._find_turns

    def transcribe(
        self, recording: Recording, options: TranscribeOptions, **keywords: Any
    ) -> Transcript:
        """`keywords` go to the model's `generate`."""
        language, duration = self._language_code(options.language), len(recording) / self.rate
        if getattr(self._model.generation_config, "is_multilingual", False):
            task = "translate" if options.translate else "transcribe"
            keywords |= {"language": options.language, "task": task}
        elif options.translate or language != "en":
            raise UsageError("This model knows only English. Use a multilingual one.")
        if options.prompt:
            keywords["prompt_ids"] = self._prompt_ids(options.prompt)
        find_turns = self._find_turns if options.diarize else None
        keywords["return_token_timestamps"] = options.word_timestamps or options.diarize

        sound = (keep_all if options.keep_silence else remove_silence)(recording, self.rate)
        segments, stats, loops = list[Segment](), list[Stats](), list[float]()
        windows = cut_windows(sound.samples, self.rate, self._extractor.n_samples)
        windows = (each for each in windows if not sound.is_in_last_silence(each.start / self.rate))
        while sound.spans:
            must_detect = keywords.get("language", language) is None
            batch = list(itertools.islice(windows, 1 if must_detect else options.batch_size))
            if not batch:
                break
            for window, attempt in self._decode(batch, keywords, stats):
                found = attempt.found
                if attempt.loops:
                    loops.append(sound.locate(*[window.start / self.rate] * 2)[0])
                if found and keywords.get("language", language) is None:
                    language = keywords["language"] = self._language(found)
                spelled = "en" if options.translate else language
                segments += self._segments(window, found, sound, spelled)
        if find_turns and segments:
            segments = label_speakers(segments, find_turns(recording, options.speakers))
        if not options.word_timestamps:
            segments = [replace(each, words=None) for each in segments]
        warnings = (_LOOPS.format(len(loops), loops[0]),) if loops else ()
        return Transcript(language, duration, segments, Stats.of_series(stats).to_dict(), warnings)

    @functools.cached_property
    def _find_turns(self) -> FindTurns:
        return load_turn_finder(self._speaker_pipeline)

    def _decode(
        self, batch: Sequence[Window], keywords: dict[str, Any], stats: list[Stats]
    ) -> Iterator[tuple[Window, Attempt]]:
        """Yields each window with its segments, and then the rest of one that is broken off."""
        inputs = self._extractor(
            [each.samples for each in batch],
            sampling_rate=self.rate,
            return_attention_mask=True,
            return_tensors="pt",
        )
        are_steady = [is_steady_throughout(each.samples, self.rate) for each in batch]
        attempts = self._fallback.decode(inputs, are_steady, keywords, stats)
        first_time = self._model.generation_config.no_timestamps_token_id + 1
        for window, attempt in zip(batch, attempts, strict=True):
            yield window, attempt
            found = attempt.found
            if found and len(last := found[-1]["tokens"]) > 2 and (last[-2:] >= first_time).all():
                done = round(float(found[-1]["end"]) * self.rate)
                if 0 < done < len(window.samples) - _LEAST_REST_SECONDS * self.rate:
                    rest = Window(window.start + done, window.samples[done:])
                    yield from self._decode([rest], keywords, stats)

    def _segments(
        self, window: Window, found: Found, sound: Sound, language: str
    ) -> Iterator[Segment]:
        offset, length = window.start / self.rate, len(window.samples) / self.rate

        def locate(*seconds: Any) -> tuple[float, float]:
            start, end = sound.locate(*(offset + min(float(each), length) for each in seconds))
            return round(start, 3), round(end, 3)

        for each in found:
            if sound.is_in_last_silence(offset + float(each["start"])):
                continue
            tokens, words = each["tokens"].tolist(), None
            if (ends := each.get("token_timestamps")) is not None:
                words = [
                    Word(*locate(ends[first - 1] if first else each["start"], ends[last]), text)
                    for text, first, last in self._words(tokens, language)
                ]
            text = self._tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            yield Segment(*locate(each["start"], each["end"]), text, None, words)

    def _words(self, tokens: list[int], language: str) -> Iterator[tuple[str, int, int]]:
        """Yields each with the places of its first and last tokens."""
        places = [n for n, token in enumerate(tokens) if token < self._tokenizer.eos_token_id]
        spoken = [tokens[n] for n in places]
        for text, group in split_words(self._tokenizer, spoken, LANGUAGES[language]):
            yield text, places[group[0]], places[group[-1]]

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

    def _language(self, segments: Found) -> str:
        """Gives the one that a window was decoded in."""
        codes = getattr(self._model.generation_config, "lang_to_id", None) or {}
        result = segments[0]["result"]
        tokens = (result["sequences"] if isinstance(result, dict) else result).tolist()
        return next((re.sub(r"[<|>]", "", code) for code, n in codes.items() if n in tokens), "en")
