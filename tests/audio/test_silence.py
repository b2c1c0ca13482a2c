import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile

from intel_spec.audio.files import read_audio
from intel_spec.audio.silence import remove_silence
from support.speech import WHISPER, warble

RATE = 16_000


def hiss(seconds, level=0.003):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def syllables(seconds):
    return warble(seconds) * (np.arange(seconds * RATE) % 6400 < 4000)


SILENCES = {
    "zeros": hiss(10, 0),
    "a moment": hiss(0.01, 0),
    "offset": hiss(10, 0) + 0.05,
    "last bit": np.round(hiss(10, 0.2)) / 2**15,
    "ten minutes of hiss": hiss(600),
    "rumble": np.convolve(hiss(60), np.ones(50, np.float32) / 10, "same"),
    "hum": hiss(10, 1e-4) + 0.01 * np.sin(np.arange(10 * RATE, dtype=np.float32) * 0.02),
    "zeros, then hiss": np.concatenate([hiss(5.05, 0), hiss(5)]),
}


@pytest.mark.parametrize("name", SILENCES)
def test_silence_leaves_nothing(name):
    assert remove_silence(SILENCES[name], RATE).spans == []


@pytest.mark.parametrize(
    "samples", [warble(4), syllables(4) / 1000, syllables(4) / 50 + hiss(4)], ids=range(3)
)
def test_what_is_loud_or_changes_is_kept_whole(samples):
    assert np.array_equal(remove_silence(samples, RATE).samples[:], samples)


def test_times_lead_back_to_the_recording():
    pieces = hiss(40), warble(3), hiss(1.5), warble(1.5), hiss(60), warble(4), hiss(40)
    sound = remove_silence(np.concatenate(pieces), RATE)
    assert sound.spans == [(39.7, 46.3), (105.7, 110.3)]
    assert sound.locate(0.3, 7) == pytest.approx((40, 46.3))
    assert sound.locate(6, 10.9) == pytest.approx((105.7, 110))
    assert sound.locate(2.3, 30) == pytest.approx((42, 110.3))
    assert [sound.is_in_last_silence(second) for second in (10.8, 11)] == [False, True]


def test_the_command_writes_no_subtitle_for_silence(cli, whisper_bundle, tmp_path):
    soundfile.write(file := tmp_path / "a.wav", hiss(10, 0), RATE)
    status, out, err = cli("transcribe", "-m", whisper_bundle, file, "--format", "srt")
    assert (status, out) == (0, "")
    assert "no speech" in err
    assert (
        "Unsupported language"
        in cli("transcribe", "-m", whisper_bundle, file, "--language", "xx")[2]
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_a_real_whisper_hears_quiet_speech_and_nothing_in_silence(cli, exported, tmp_path):
    spoken = tmp_path / "spoken.wav"
    words = "Good morning, this is only a test of the microphone."
    subprocess.run(["espeak-ng", "-s", "138", "-w", spoken, words], check=True)
    speech = read_audio(spoken, RATE)[:]
    clips = {
        "zeros": hiss(10, 0),
        "hiss": hiss(10),
        "quiet": speech / 100 + hiss(len(speech) / RATE, 1e-4),
        "long": np.concatenate([hiss(35), speech, hiss(70, 0), speech, hiss(40)]),
    }
    for name, samples in clips.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE)
    paths = [tmp_path / f"{name}.wav" for name in clips]
    bundle = exported(WHISPER, draft_model="self")
    out = cli("transcribe", "-m", bundle, *paths, "--format", "json", "--language", "en")[1]
    zeros, noise, quiet, long = map(json.loads, out.splitlines())
    assert zeros["segments"] == noise["segments"] == []
    assert "this is only a test" in quiet["text"]
    assert long["text"].count("this is only a test") == 2
    seconds = len(speech) / RATE
    for segment in long["segments"]:
        start = 35 if segment["start"] < 70 else 105 + seconds
        assert start - 1 < segment["start"] <= segment["end"] < start + seconds + 1
