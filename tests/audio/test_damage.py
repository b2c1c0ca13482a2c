"""The caller is told of each loss that a container shows, and of no other."""

import functools
import io
import json

import av
import numpy as np
import pytest
import soundfile

from intel_spec.audio.files import decode_audio
from support.speech import Pipe, encoded, warble

RATE, SECONDS = 16_000, 8
FILES = {
    **{
        kind: (kind, {}) for kind in ("mp3", "adts", "ogg", "flac", "webm", "mpegts", "wav", "aiff")
    },
    **{f"piped {kind}": (kind, {"piped": True}) for kind in ("mp3", "ogg", "flac", "webm", "wav")},
    "fragments": ("mp4", {"piped": True, "movflags": "empty_moov", "frag_duration": "700000"}),
    "m4a": ("ipod", {}),
    "video": ("mp4", {"video": True}),
}
BY_LIBSNDFILE = "OGG", "MP3", "FLAC", "W64", "RF64", "CAF", "AU"
KINDS = [*FILES, *BY_LIBSNDFILE]
INDEX_AT_THE_END = ["m4a", "video"]  # so that a cut one does not open at all
BARE_SAMPLES = ["wav", "piped wav", "aiff", "W64", "RF64", "CAF", "AU"]
OLD_TAG = b"TAG" + bytes(125)


@functools.cache
def whole(kind):
    if kind in FILES:
        return encoded(FILES[kind][0], SECONDS, **FILES[kind][1])
    soundfile.write(data := io.BytesIO(), warble(SECONDS), RATE, format=kind)
    return data.getvalue()


def holed(data, is_zeroed):
    start, length = len(data) * 3 // 5, len(data) // 23
    return data[:start] + (bytes(length) if is_zeroed else b"") + data[start + length :]


def read(data):
    return decode_audio(io.BytesIO(data), "It", RATE)


def kinds(but):
    return pytest.mark.parametrize("kind", [each for each in KINDS if each not in but])


@pytest.mark.parametrize("share", [0.81, 0.92, 0.97])
@kinds(but=[*INDEX_AT_THE_END, "piped wav"])
def test_a_cut_is_told(kind, share):
    audio = read(whole(kind)[: int(share * len(whole(kind)))])
    assert audio.is_incomplete
    [warning] = audio.warnings
    assert warning.startswith("It is cut short after ")
    assert float(warning.split()[-2]) == pytest.approx(len(audio) / RATE, abs=0.1)


@kinds(but=BARE_SAMPLES)
def test_a_stretch_of_zeros_is_told(kind):
    assert read(holed(whole(kind), True)).is_incomplete


@kinds(but=[*INDEX_AT_THE_END, "piped wav"])
def test_a_missing_stretch_is_told(kind):
    assert read(holed(whole(kind), False)).is_incomplete


@pytest.mark.parametrize("kind", ["FLAC", "ogg", "piped webm", "m4a", "mpegts"])
def test_what_follows_a_hole_keeps_its_time(kind):
    audio = read(holed(whole(kind), True))
    assert len(audio) / RATE == pytest.approx(SECONDS, abs=0.1)
    assert "damaged at" in audio.warnings[0]


@kinds(but=["AU"])
def test_whole_and_joined_files_raise_no_alarm(kind):
    data = whole(kind)
    for each, count in (data, 1), (data + data, 2), (data + OLD_TAG, 1), (data + b"\r\n", 1):
        audio = read(each)
        assert (audio.warnings, audio.is_incomplete) == ((), False)
        assert len(audio) / RATE == pytest.approx(count * SECONDS, abs=0.25)


def test_covers_between_joined_mp3s_are_no_loss():
    cover = np.random.default_rng(0).bytes(1 << 14)
    tagged = b"ID3\3\0\0\0\1\0\0" + cover + whole("piped mp3") + OLD_TAG
    assert not read(tagged * 2).warnings


def test_a_cut_file_that_another_follows_is_told():
    for kind in "mp3", "ogg", "wav":
        assert read(whole(kind)[: len(whole(kind)) * 3 // 4] + whole(kind)).is_incomplete


@pytest.mark.parametrize("kind", ["wav", "flac", "ogg", "adts"])
def test_a_file_of_another_kind_at_the_end_is_told(kind):
    assert read(whole(kind) + whole("mp3")).is_incomplete


def test_an_mp3_that_is_cut_between_frames_is_told_by_its_count():
    with av.open(io.BytesIO(whole("mp3"))) as container:
        position = list(container.demux())[-12].pos
    assert read(whole("mp3")[:position]).is_incomplete


def test_an_ogg_without_its_last_page_may_be_whole():
    audio = read(whole("ogg")[: whole("ogg").rindex(b"OggS")])
    assert "may be cut short" in audio.warnings[0]
    assert not audio.is_incomplete


def test_a_pause_of_the_recorder_is_no_loss_and_keeps_its_length():
    with av.open(Pipe(data := io.BytesIO()), "w", format="webm") as container:
        track = container.add_stream("libopus", rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(warble(2, 48_000)[None], "fltp", "mono")
        frame.rate, frame.pts = 48_000, 0
        for number, packet in enumerate(track.encode(frame) + track.encode(None)):
            if not 25 <= number < 75:
                container.mux(packet)
    audio = read(data.getvalue())
    assert not audio.warnings
    assert len(audio) / RATE == pytest.approx(2, abs=0.05)


def test_the_command_gives_what_is_left_and_fails(cli, whisper_bundle, tmp_path):
    (file := tmp_path / "a.ogg").write_bytes(whole("ogg")[: len(whole("ogg")) // 2])
    status, out, err = cli("transcribe", "-m", whisper_bundle, file, "--format", "json")
    transcript = json.loads(out)
    assert (status, transcript.get("incomplete"), bool(transcript["text"])) == (1, True, True)
    assert "cut short" in transcript["warnings"][0]
    assert transcript["warnings"][0] in err
