"""Whisper on a tiny random model. audio/test_speakers.py runs a real one on speech."""

import json
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
import transformers

from intel_spec import SpeculativeModelForSpeechSeq2Seq
from intel_spec.audio.files import read_audio
from intel_spec.audio.options import TranscribeOptions
from intel_spec.engines.openvino.seq2seq.encoder import Encoder
from intel_spec.errors import UsageError
from intel_spec.modeling.transcriber import Transcriber
from support.checks import assert_accepted_and_rejected, pair_of
from support.speech import warble

load = SpeculativeModelForSpeechSeq2Seq.from_pretrained
THREE = {"num_assistant_tokens": 3}
SEGMENTS = {"return_timestamps": True, "return_segments": True}


@pytest.fixture(scope="module")
def floats(whisper, whisper_bundle):
    return load(whisper, weight_format="fp32", draft_model=whisper_bundle / "draft")


@pytest.fixture(scope="module")
def original(whisper):
    return transformers.WhisperForConditionalGeneration.from_pretrained(whisper)


@pytest.fixture(scope="module")
def hear(whisper):
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(whisper)

    def features(*clips):
        padding = "longest" if max(map(len, clips)) > 480_000 else "max_length"
        options = {"truncation": False, "return_attention_mask": True, "return_tensors": "pt"}
        return extractor(list(clips), sampling_rate=16_000, padding=padding, **options)

    return features


def timed(output):
    return [
        [(float(s["start"]), float(s["end"]), s["tokens"].tolist()) for s in row]
        for row in output["segments"]
    ]


@pytest.mark.parametrize(
    ("seconds", "options"),
    [
        ([3], {}),
        ([3], {"language": "french", "task": "translate", "num_beams": 2}),
        ([70], {"condition_on_prev_tokens": True}),
        ([40, 9], {"logprob_threshold": -99.0, "no_speech_threshold": 0.6, "temperature": (0.0,)}),
    ],
)
def test_fp32_gives_the_segments_of_transformers(floats, original, hear, seconds, options):
    inputs = {**hear(*map(warble, seconds)), **SEGMENTS, **options}
    output = floats.generate(**inputs, **THREE)
    assert timed(output) == timed(original.generate(**inputs))
    if "num_beams" not in options:
        assert_accepted_and_rejected(output["stats"])


@pytest.mark.parametrize("seconds", [3, 40])
def test_tokens_get_the_times_of_transformers(floats, whisper, hear, seconds):
    original = transformers.WhisperForConditionalGeneration.from_pretrained(whisper)  # it changes
    inputs = {**hear(warble(seconds)), **SEGMENTS, "return_token_timestamps": True}
    ours, theirs = (
        [time for segment in each["segments"][0] for time in segment["token_timestamps"].tolist()]
        for each in (floats.generate(**inputs, **THREE), original.generate(**inputs))
    )
    assert len(set(theirs)) > 2
    assert ours == pytest.approx(theirs, abs=0.03)


def test_heads_of_a_deeper_model_are_refused(floats, hear, monkeypatch):
    monkeypatch.setattr(floats.generation_config, "alignment_heads", [[3, 0]])
    with pytest.raises(UsageError, match="alignment_heads"):
        floats.generate(**hear(warble(1)), return_token_timestamps=True)


def test_a_batch_of_windows_gives_the_text_of_single_ones(library, whisper_bundle):
    transcriber, samples = Transcriber(load(whisper_bundle, kernels="native")), warble(100)
    alone, together = (
        transcriber.transcribe(samples, TranscribeOptions(word_timestamps=True, batch_size=size))
        for size in (1, 3)
    )
    assert alone.segments[-1].start > 60
    assert together.segments == alone.segments


def test_memory_does_not_grow_with_the_recording(whisper_bundle, tmp_path):
    transcriber, peaks = Transcriber(load(whisper_bundle)), []
    for seconds in 1, 90, 450:  # the first warms up
        soundfile.write(file := tmp_path / "a.wav", warble(seconds), 16_000)
        tracemalloc.start()
        transcript = transcriber.transcribe(
            read_audio(file, 16_000), TranscribeOptions("en"), max_new_tokens=2
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert transcript.duration == seconds
    assert peaks[2] - peaks[1] < warble(360).nbytes / 10


def test_the_pipeline_and_the_plain_forms_of_output(floats, original, whisper, hear):
    processor = transformers.WhisperProcessor.from_pretrained(whisper)

    def run(model):
        parts = {name: getattr(processor, name) for name in ("tokenizer", "feature_extractor")}
        pipe = transformers.pipeline("automatic-speech-recognition", model=model, **parts)
        options = {"return_timestamps": True, "generate_kwargs": {"max_new_tokens": 12}}
        features = hear(warble(2)).input_features
        full = model.generate(features, return_dict_in_generate=True)
        tensors = model.generate(features), model.detect_language(features), full.sequences
        return pipe(warble(2), **options), [each.tolist() for each in tensors]

    assert run(floats) == run(original)


@pytest.mark.parametrize("shares", [True, False])
def test_each_encoder_runs_once_for_a_window(library, whisper_bundle, hear, monkeypatch, shares):
    model, runs, real = load(whisper_bundle, kernels="native"), [], Encoder.compile
    if not shares:  # its draft has the target's encoder, as Distil-Whisper has
        pair_of(model).draft.runner._encoder._key = b"another"
    monkeypatch.setattr(Encoder, "compile", lambda encoder: runs.append(encoder) or real(encoder))
    inputs = {**hear(np.zeros(16_000)), **SEGMENTS, "force_unique_generate_call": True}
    fast = model.generate(**inputs, **THREE)
    assert len(runs) == len(set(runs)) == 2 - shares
    assert timed(fast) == timed(model.generate(**inputs, speculate=False))
    assert_accepted_and_rejected(fast["stats"])


def test_the_command_goes_on_past_a_bad_file(cli, whisper_bundle, tmp_path):
    good, empty = tmp_path / "good.flac", tmp_path / "empty.wav"
    soundfile.write(good, warble(2, 44_100), 44_100)
    empty.touch()
    status, out, err = cli(
        "transcribe", "-m", whisper_bundle, empty, good, "--format", "json", "--language", "de"
    )
    transcript = json.loads(out)
    assert (status, transcript["language"], transcript["duration"]) == (1, "de", 2)
    assert transcript["text"]
    assert f"{empty} is empty" in err
    to_files = "transcribe", "-m", whisper_bundle, good, "--format", "vtt", "--output-dir", tmp_path
    assert cli(*to_files, "--translate", "--prompt", "Names")[0] == 0
    assert (tmp_path / "good.vtt").read_text().startswith("WEBVTT\n\n00:00:")
    assert "--overwrite" in cli(*to_files)[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_features": torch.zeros(1, 128, 3000)}, r"\[batch, 80, frames\]"),
        ({"language": "klingon"}, "Unsupported language"),
    ],
)
def test_a_bad_call_is_refused(floats, options, message):
    with pytest.raises(UsageError, match=message):
        floats.generate(**{"input_features": torch.zeros(1, 80, 3000)} | options)
