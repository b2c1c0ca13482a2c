"""Speakers and the times of words. The real Whisper hears Piper's voices, and a telephone call."""

import importlib
import json
import os
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import librosa
import numpy as np
import pytest
import soundfile
import torch
import transformers

from intel_spec import SpeculativeModelForSpeechSeq2Seq
from intel_spec.audio.options import TranscribeOptions
from intel_spec.audio.speakers.activity import packaged_file
from intel_spec.audio.speakers.labels import Turn, label_speakers, load_turn_finder
from intel_spec.audio.speakers.voices import MOMENT, VoiceEncoder
from intel_spec.audio.transcript import Segment, Transcript, Word
from intel_spec.modeling.transcriber import Transcriber
from support.pyannote import real_class, unpack_wheels
from support.speech import WHISPER, warble
from support.voices import RATE, STORY, conversation, say

TURNS = [0, 1, 0, 2, 1, 1, 2, 0, 2]
WORDS = [Word(0, 1, " Yes"), Word(1, 2, " or"), Word(2.4, 3, " no?")]


@pytest.fixture
def transcribe(cli, exported, tmp_path_factory):
    def run(samples, *flags):
        soundfile.write(file := tmp_path_factory.mktemp("sound") / "a.wav", samples, RATE)
        flags = "--diarize", "--word-timestamps", "--format", "json", "--language", "en", *flags
        return json.loads(cli("transcribe", "-m", exported(WHISPER), file, *flags)[1])

    return run


@pytest.fixture(scope="module")
def pyannote(tmp_path_factory):
    return unpack_wheels(tmp_path_factory.mktemp("pyannote"))


@pytest.fixture(scope="module")
def call(pyannote):
    """Two women on the telephone, and their turns as people have labelled them."""
    folder = pyannote / "pyannote/audio/sample"
    lines = map(str.split, (folder / "sample.rttm").read_text().splitlines())
    turns = [Turn(float(row[3]), float(row[3]) + float(row[4]), row[7]) for row in lines]
    return soundfile.read(folder / "sample.wav", dtype="float32")[0], turns


def speakers(transcript):
    return {segment["speaker"] for segment in transcript["segments"]}


def test_three_voices_get_three_speakers_and_their_own_words(transcribe):
    samples, ends = conversation(zip(TURNS, STORY, strict=False))
    transcript = transcribe(samples)
    are_right = [
        segment["speaker"] == "ABC"[TURNS[ends.searchsorted((word["start"] + word["end"]) / 2)]]
        for segment in transcript["segments"]
        for word in segment["words"]
    ]
    assert speakers(transcript) == set("ABC")
    assert len(are_right) > 0.9 * len(" ".join(STORY[: len(TURNS)]).split())
    assert np.mean(are_right) >= 0.9


def test_two_people_on_the_telephone_get_their_own_words(transcribe, call):
    samples, turns = call
    transcript, letters = transcribe(samples), {}

    def true_letter(word):
        turn = max(turns, key=lambda t: min(t.end, word["end"]) - max(t.start, word["start"]))
        return letters.setdefault(turn.speaker, "AB"[len(letters) % 2])

    are_right = [
        segment["speaker"] == true_letter(word)
        for segment in transcript["segments"]
        for word in segment["words"]
    ]
    assert speakers(transcript) == set("AB")
    assert len(are_right) > 65  # of 81
    assert max(np.mean(are_right), 1 - np.mean(are_right)) >= 0.85


@pytest.mark.parametrize("person", ["speaker90", "speaker91"])
def test_either_of_them_alone_is_one_speaker(call, person):
    samples, turns = call[0].copy(), call[1]
    for start, end, who in turns:
        if who != person:
            samples[round(start * RATE) : round(end * RATE)] = 0
    assert len({turn.speaker for turn in load_turn_finder(None)(samples, None)}) == 1


@pytest.mark.parametrize("voice", range(3))
def test_one_voice_gets_one_speaker_unless_more_are_asked_for(voice):
    samples, find_turns = (
        conversation((voice, text) for text in STORY[:4])[0],
        load_turn_finder(None),
    )
    assert [len({turn.speaker for turn in find_turns(samples, n)}) for n in (None, 2)] == [1, 2]


@pytest.mark.parametrize("voices", [[1, 1, 1], [1, 0, 2]])
def test_a_short_recording_gets_no_speaker_too_many(voices):
    turns = load_turn_finder(None)(conversation(zip(voices, STORY[2:], strict=False))[0], None)
    assert len({turn.speaker for turn in turns}) == len(set(voices))


def test_silence_gets_no_text(transcribe):
    assert transcribe(np.zeros(10 * RATE))["segments"] == []


def test_words_are_timed_as_by_transformers(exported):
    samples = conversation(zip(TURNS, STORY[:4], strict=False))[0]
    options = {"return_timestamps": "word", "generate_kwargs": {"language": "en", "num_beams": 1}}
    theirs = transformers.pipeline("automatic-speech-recognition", WHISPER)(samples, **options)
    model = SpeculativeModelForSpeechSeq2Seq.from_pretrained(exported(WHISPER))
    transcript = Transcriber(model).transcribe(
        samples, TranscribeOptions("en", word_timestamps=True)
    )
    ours = [word for segment in transcript.segments for word in segment.words]
    errors = [
        np.abs(np.subtract((word.start, word.end), other["timestamp"])).max()
        for word, other in zip(ours, theirs["chunks"], strict=True)
    ]
    assert np.mean(np.array(errors) <= 0.1) >= 0.95


def test_the_voice_encoder_computes_what_its_makers_do():
    file = packaged_file("resemblyzer", "pretrained.pt")
    weights = torch.load(file, "cpu", weights_only=False)["model_state"]
    parts = {
        "lstm": torch.nn.LSTM(40, 256, 3, batch_first=True),
        "linear": torch.nn.Linear(256, 256),
    }
    assert not torch.nn.ModuleDict(parts).load_state_dict(weights, strict=False).missing_keys
    moment = say(0, STORY[0])[:MOMENT]
    moment = moment * 10 ** (-24 / 20) / np.sqrt(np.mean(moment**2))
    mels = librosa.feature.melspectrogram(y=moment, sr=RATE, n_fft=400, hop_length=160, n_mels=40)
    expected = parts["linear"](parts["lstm"](torch.tensor(mels.T))[0][-1]).relu().detach()
    assert VoiceEncoder().encode([moment])[0] == pytest.approx(
        (expected / expected.norm()).numpy(), abs=1e-3
    )


def test_loudness_does_not_change_a_voice():
    moment = say(0, STORY[0])[:MOMENT]
    loud, quiet = VoiceEncoder().encode([moment, moment / 100])
    assert loud @ quiet > 0.999


def test_speakers_change_between_words_and_subtitles_carry_them():
    turns = [Turn(0, 1.7, "second"), Turn(1.7, 2.2, "first")]
    segments = label_speakers([Segment(0, 3, " Yes or no?", None, WORDS)], turns)
    assert [(each.speaker, each.start, each.end) for each in segments] == [
        ("A", 0, 2),
        ("B", 2.4, 3),
    ]
    transcript = Transcript("en", 3, segments, {})
    assert transcript.format("text") == "Speaker A: Yes or\nSpeaker B: no?\n"
    assert "00:00:03,000\nSpeaker B: no?\n" in transcript.format("srt")
    assert "00:00:03.000\n<v Speaker B>no?\n" in transcript.format("vtt")


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_pyannote_pipeline_finds_the_turns(
    cli, whisper_bundle, pyannote, tmp_path, monkeypatch, is_wrapped
):
    monkeypatch.syspath_prepend(pyannote)
    core, module = importlib.import_module("pyannote.core"), "pipelines/speaker_diarization.py"
    found = core.Annotation()
    found[core.Segment(0, 2)] = "SPEAKER_00"
    if is_wrapped:  # as every pipeline answers but a legacy one
        found = real_class(pyannote, module, "DiarizeOutput")(core.Annotation(), found)
    diarization = real_class(pyannote, module, "SpeakerDiarization")
    apply = create_autospec(diarization, instance=True).apply
    apply.return_value = found
    pipelines = create_autospec(real_class(pyannote, "core/pipeline.py", "Pipeline"))
    pipelines.return_value.side_effect = apply  # a call hands its keywords on to it
    pipelines.from_pretrained.side_effect = {"open": pipelines.return_value}.get
    monkeypatch.setitem(sys.modules, "pyannote.audio", SimpleNamespace(Pipeline=pipelines))
    monkeypatch.delenv("PYANNOTE_METRICS_ENABLED", raising=False)
    soundfile.write(file := tmp_path / "a.wav", warble(2), RATE)
    command = "transcribe", "-m", whisper_bundle, file, "--diarize", "--speakers", 2
    assert cli(*command, "--speaker-pipeline", "open")[1].startswith("Speaker A: ")
    [sound], keywords = apply.call_args
    assert (sound["waveform"].shape, sound["sample_rate"]) == ((1, 2 * RATE), RATE)
    assert keywords == {"num_speakers": 2}
    assert os.environ["PYANNOTE_METRICS_ENABLED"] == "false"
    assert "accept the model's terms" in cli(*command, "--speaker-pipeline", "gated")[2]


@pytest.mark.parametrize(
    ("flags", "cure"),
    [(["--speakers", 2], "--diarize"), (["--word-timestamps"], "--format json")],
)
def test_a_flag_that_would_do_nothing_is_refused(cli, flags, cure):
    assert cure in cli("transcribe", "-m", "whisper", "a.wav", *flags)[2]
