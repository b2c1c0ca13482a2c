"""What FFmpeg adds to the plain formats of test_audio.py, and what it must not do."""

import io

import av
import numpy as np
import pytest
import soundfile

from intel_spec.audio import files
from intel_spec.audio.files import decode_audio, read_audio
from intel_spec.errors import UsageError
from support.speech import CODECS, encoded, warble

RATE = 16_000


def decode(data, **options):
    audio = decode_audio(io.BytesIO(data), "upload", RATE, **options)
    assert not audio.warnings
    return audio[:]


def holds_warble(samples, seconds):
    wanted = warble(seconds)[RATE // 4 : -RATE // 4]
    return np.correlate(samples, wanted).max() / (wanted @ wanted) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", CODECS)
def test_each_format_gives_its_sound(kind):
    samples = decode(encoded(kind))
    assert len(samples) / RATE == pytest.approx(2, abs=0.1)
    assert holds_warble(samples, 2)


@pytest.mark.parametrize("second", [{}, {"rate": 24_000, "layout": "stereo"}])
@pytest.mark.parametrize("kind", CODECS)
def test_joined_files_are_read_to_the_end(kind, second):
    samples = decode(encoded(kind, 20) + encoded(kind, 1, **second))
    assert len(samples) / RATE == pytest.approx(21, abs=0.25)
    assert holds_warble(samples[20 * RATE :], 1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_variable_rate_mp3_without_a_length_header(order):
    halves = [np.random.default_rng(0).uniform(-0.5, 0.5, 3 * 44_100), np.zeros(12 * 44_100)]
    sound = np.concatenate(halves[::order])
    soundfile.write(
        data := io.BytesIO(),
        sound,
        44_100,
        format="MP3",
        bitrate_mode="VARIABLE",
        compression_level=0,
    )
    bare = data.getvalue()[data.getvalue().index(b"\xff\xfb", 4) :]
    assert b"Xing" not in bare
    # From a quiet beginning FFmpeg guesses a length that is past this limit.
    assert len(decode(bare, max_hours=16 / 3600)) / RATE == pytest.approx(15, abs=0.1)


def test_a_video_gives_its_sound_at_the_time_of_its_picture():
    samples = decode(encoded("mp4", video=True, delay=3))
    assert len(samples) / RATE == pytest.approx(5, abs=0.1)
    assert holds_warble(samples[-round(2.1 * RATE) :], 2)
    with pytest.raises(UsageError, match="no sound"):
        decode(encoded("mp4", seconds=0, video=True))


@pytest.mark.parametrize("kind", ["mp3", "adts", "ipod", "webm", "flac", "wav"])
def test_a_long_file_is_refused_before_it_is_decoded(kind, monkeypatch):
    with pytest.raises(UsageError, match="over the limit"):
        decode(encoded(kind) * 2, max_hours=0.001)
    monkeypatch.setattr(files, "_as_mono", lambda *_: pytest.fail("It was decoded."))
    with pytest.raises(UsageError, match="over the limit"):
        decode(encoded(kind, 5), max_hours=0.001)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile private.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nprivate.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(encoded("mpegts"))
    (playlist := tmp_path / name).write_text(text)
    with av.open(name) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    for guard in [files._OPTIONS, *({key: value} for key, value in files._OPTIONS.items())]:
        monkeypatch.setattr(files, "_OPTIONS", guard)
        with pytest.raises(UsageError, match="no audio"):
            read_audio(playlist, RATE)
