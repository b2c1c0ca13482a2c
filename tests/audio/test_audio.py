import io

import numpy as np
import pytest
import soundfile

from intel_spec.audio.files import decode_audio, read_audio
from intel_spec.audio.transcript import Segment, Transcript
from intel_spec.errors import UsageError
from support.speech import warble


def encoded(kind, rate=16_000, channels=1, seconds=2):
    soundfile.write(
        data := io.BytesIO(), np.stack([warble(seconds, rate)] * channels, 1), rate, format=kind
    )
    return data.getvalue()


@pytest.mark.parametrize(
    ("kind", "rate", "channels"),
    [
        ("WAV", 8000, 1),
        ("WAV", 96_000, 6),
        ("FLAC", 44_100, 2),
        ("MP3", 48_000, 2),
        ("OGG", 22_050, 1),
    ],
)
def test_any_format_rate_and_channels_give_the_same_sound(tmp_path, kind, rate, channels):
    (file := tmp_path / "Aufnahme 1.dat").write_bytes(encoded(kind, rate, channels))
    samples = read_audio(file, 16_000)[:]
    assert len(samples) == 32_000
    assert np.corrcoef(samples, warble(2))[0, 1] > 0.99


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"not audio at all" * 99, "damaged or no audio"),
        (encoded("WAV")[:20], "damaged or no audio"),
        (encoded("WAV", seconds=0), "no sound"),
        (encoded("WAV", seconds=4), "over the limit"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused(data, message):
    with pytest.raises(UsageError, match=message):
        decode_audio(io.BytesIO(data), "upload", 16_000, max_hours=0.001)


def test_a_wav_from_a_pipe_has_no_length_and_is_whole():
    data = encoded("WAV")
    piped = data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
    assert len(decode_audio(io.BytesIO(piped), "upload", 16_000)) == 32_000


def test_subtitles_keep_their_form_whatever_is_said():
    segments = [
        Segment(0, 59.9996, " a <b>\n\n--> c"),
        Segment(60, 61, " "),
        Segment(3661.5, 3662, " d"),
    ]
    transcript = Transcript("en", 3662, segments, {})
    assert transcript.format("srt") == (
        "1\n00:00:00,000 --> 00:01:00,000\na <b> -> c\n\n2\n01:01:01,500 --> 01:01:02,000\nd\n"
    )
    assert transcript.format("vtt").startswith(
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\na &lt;b&gt; --&gt; c\n\n01:01:01.500"
    )
