"""SpeculativeModelForSpeechSeq2Seq. Windows, languages and timestamps are transformers' own."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from transformers import GenerationConfig
from transformers.generation.utils import GenerateBeamEncoderDecoderOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from intel_spec.decoding.runner import EncoderInput, Floats
from intel_spec.decoding.scopes import Scope
from intel_spec.decoding.stats import Stats
from intel_spec.errors import IntelSpecError, UsageError, summarize
from intel_spec.modeling.generation.call import Call
from intel_spec.modeling.generation.inputs import Batch
from intel_spec.modeling.generation.internals import Host, WhisperHooks
from intel_spec.modeling.generation.settings import eos_ids, fill_config, pad_id
from intel_spec.modeling.seq2seq_lm import EncoderDecoderModel, decoder_batch
from intel_spec.runtime.session import Session

_STRIDES = 1, 2  # of the encoder's two convolutions
_TOKENS_PER_FRAME = 0.04  # four for each second of speech
_AUDIBLE = 0.25  # 10 dB, on the scale of the features
# What the search for each window sets in its config.
_PER_WINDOW = (
    *("do_sample", "temperature", "num_beams", "num_return_sequences", "max_length"),
    *("max_new_tokens", "suppress_tokens", "begin_suppress_tokens"),
    *("return_dict_in_generate", "output_scores"),
)
_OF_WHISPER = set(inspect.signature(WhisperGenerationMixin.generate).parameters) - {
    *("self", "kwargs", "input_features", "generation_config", "synced_gpus"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
}


class _WhisperSession(Session):
    encoder_decoder = "whisper"


class SpeculativeModelForSpeechSeq2Seq(EncoderDecoderModel):
    """A Whisper model that decodes with a draft, and gives the transcript it would alone."""

    main_input_name = "input_features"
    input_modalities = ("audio", "text")
    _pipeline_task = "automatic-speech-recognition"
    _session_class = _WhisperSession
    _kept_windows: "_Windows | None" = None

    def generate(
        self,
        input_features: Any = None,
        generation_config: GenerationConfig | None = None,
        **keywords: Any,
    ) -> Any:
        """As Whisper's in transformers. Wherever that returns a mapping, it also holds `stats`."""
        with self._taking_a_turn(keywords.get("streamer")):
            features = self._check(keywords.pop("inputs", input_features))
            own = {name: keywords.pop(name) for name in _OF_WHISPER & keywords.keys()}
            if (start := keywords.pop("decoder_input_ids", None)) is not None:
                own["decoder_input_ids"] = start
            call = self._new_call(generation_config, keywords)
            config = fill_config(generation_config or GenerationConfig(), self.generation_config)
            vars(config).update({name: call.settings[name] for name in _PER_WINDOW})
            config.eos_token_id = call.settings["eos_token_id"]
            config.pad_token_id = pad_id(call.settings)
            if own.get("return_token_timestamps"):
                _check_alignment_heads(getattr(config, "alignment_heads", None), self.config)
            search: Any = _Search(self, call)
            try:
                output = search.generate(
                    features, config, list(call.callbacks.logits_processor or ()), **own
                )
            except ValueError as error:
                if isinstance(error, IntelSpecError) or search.has_begun:
                    raise
                raise UsageError(f"{summarize(error)}. Correct that option.") from error
        if isinstance(output, dict):
            output["stats"] = search.stats()
        return output

    def detect_language(self, input_features: Any) -> torch.Tensor:
        """The token of each row's language."""
        with self._lock:
            search = _Search(self, self._new_call(None, {}))
            return torch.as_tensor(search.detect_language(self._check(input_features)))

    def forward(self, input_features: Any = None, **keywords: Any) -> Any:
        """The logits after each of `decoder_input_ids`, and with `labels` their loss."""
        keywords.pop("attention_mask", None)  # Whisper hears its padding, as silence
        with self._lock:
            scopes = self._windows().scopes(self._check(input_features))
            return self._decoder_logits(scopes, keywords)

    @contextlib.contextmanager
    def keeping_windows(self) -> Iterator[None]:
        """Within it, no encoder runs again for a window of the call before."""
        with self._lock:
            self._kept_windows = self._windows()
            try:
                yield
            finally:
                self._kept_windows = None

    def _windows(self) -> "_Windows":
        return self._kept_windows or _Windows(self.config)

    def _check(self, given: Any) -> torch.Tensor:
        bins = self.config.num_mel_bins
        features = torch.as_tensor(given) if hasattr(given, "shape") else torch.zeros(0)
        if features.ndim != 3 or features.shape[1] != bins or not features.numel():
            raise UsageError(
                f"input_features must be shaped [batch, {bins}, frames]. "
                "Pass what the model's own feature extractor returns."
            )
        return features.float().cpu()


def _check_alignment_heads(heads: Any, config: Any) -> None:
    """A distilled model may have kept the list of a deeper one."""
    layers, count = range(config.decoder_layers), range(config.decoder_attention_heads)
    if not (heads and all(layer in layers and head in count for layer, head in heads)):
        raise UsageError(
            "Word timestamps need alignment_heads that fit the model in its generation config. "
            "Copy them from the Whisper that it was tuned from."
        )


class _Windows:
    """Knows a window again, so that no encoder runs twice for it."""

    def __init__(self, config: Any) -> None:
        self._frames = _STRIDES[1] * config.max_source_positions
        self._latest: list[Scope] = []
        self._earlier_seconds = 0.0

    @property
    def encoder_seconds(self) -> float:
        return self._earlier_seconds + sum(_input(scope).seconds for scope in set(self._latest))

    def scopes(self, features: torch.Tensor) -> list[Scope]:
        missing = max(0, self._frames - features.shape[-1])
        rows = torch.nn.functional.pad(features[..., : self._frames], (0, missing)).numpy()
        scopes: list[Scope] = []
        for row in rows[:, None]:
            same = (s for s in self._latest + scopes if np.array_equal(_input(s).features, row))
            scopes.append(
                next(same, None) or Scope(EncoderInput(row.copy(), _expected_tokens(row[0])))
            )
        self._earlier_seconds += sum(_input(s).seconds for s in set(self._latest) - set(scopes))
        self._latest = scopes
        return scopes


def _expected_tokens(features: Floats) -> int:
    """From the frames that are louder than silence and padding."""
    levels = features.max(axis=0)
    return round(_TOKENS_PER_FRAME * int((levels > levels.min() + _AUDIBLE).sum()))


def _input(scope: Scope) -> EncoderInput:
    assert scope.encoder_input
    return scope.encoder_input


class _WindowDecoder(Host):
    """Stands where GenerationMixin does, beneath Whisper's search."""

    def __init__(self, model: SpeculativeModelForSpeechSeq2Seq, call: Call) -> None:
        self._windows = windows = model._windows()
        self._earlier_seconds = windows.encoder_seconds

        # Not a method, which would keep the encoder's states in a cycle until it is collected.
        def logits(input_features: torch.Tensor, **keywords: Any) -> Any:
            return model._decoder_logits(windows.scopes(input_features), keywords)

        super().__init__(model.config, logits)
        self.generation_config = model.generation_config
        first, second = (SimpleNamespace(stride=(each,)) for each in _STRIDES)
        self.model = SimpleNamespace(
            encoder=SimpleNamespace(conv1=first, conv2=second), config=SimpleNamespace()
        )
        self.has_begun = False
        self._call = call
        self._stats: list[Stats] = []
        self._latest: Batch | None = None

    def generate(
        self, features: torch.Tensor, generation_config: GenerationConfig, **keywords: Any
    ) -> Any:
        self.has_begun = True
        settings = self._call.settings | {n: getattr(generation_config, n) for n in _PER_WINDOW}
        callbacks = replace(self._call.callbacks, logits_processor=keywords["logits_processor"])
        ids, mask = keywords["decoder_input_ids"], keywords.get("decoder_attention_mask")
        batch = decoder_batch(ids, mask, self._windows.scopes(features))
        self._latest = batch
        output = replace(self._call, settings=settings, callbacks=callbacks).run(batch)
        assert output.stats
        self._stats.append(output.stats)
        if not settings["return_dict_in_generate"]:
            return output.sequences
        names = "sequences", "sequences_scores", "scores", "logits", "beam_indices"
        return GenerateBeamEncoderDecoderOutput(**{name: output.get(name) for name in names})

    def stats(self) -> Stats:
        seconds = self._windows.encoder_seconds - self._earlier_seconds
        return replace(Stats.of_series(self._stats), encoder_seconds=seconds)

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **_: Any) -> dict[str, Any]:
        return {"decoder_input_ids": input_ids}


class _Search(WhisperHooks, WhisperGenerationMixin, _WindowDecoder):  # type: ignore[misc]
    def token_times(
        self, align: Any, sequences: Any, alignment_heads: Any, num_frames: Any, num_input_ids: int
    ) -> torch.Tensor:
        """Hands transformers the attention of each row's own tokens, so that none sees padding."""
        batch, runner = self._latest, cast(Any, self._call.pair.target.runner)
        assert batch
        ends = eos_ids(self._call.settings)
        times, heads = torch.zeros(sequences.shape), [(0, n) for n in range(len(alignment_heads))]
        for row, answer in enumerate(sequences[:, num_input_ids:].tolist()):
            source = row * len(batch.ids) // len(sequences)
            prompt, scope = batch.prompts()[source], batch.scopes[source]
            assert scope
            length = next((n for n, token in enumerate(answer) if token in ends), len(answer) - 1)
            weights = runner.aligner.attention(
                _input(scope), prompt + answer[:length], alignment_heads
            )
            layers = [torch.from_numpy(weights)[None]] * self.config.decoder_layers
            [own] = align(
                GenerateBeamEncoderDecoderOutput(sequences[:1], cross_attentions=(layers,)),
                heads,
                num_frames=None if num_frames is None else num_frames[source : source + 1],
                num_input_ids=len(prompt),
            )
            times[row, num_input_ids:] = own[-1]
            times[row, num_input_ids : num_input_ids + length] = own[len(prompt) : -1]
        return times
