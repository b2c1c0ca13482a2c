"""A window that loops is decoded again. The real Whisper hears Piper's voices."""

import io

import numpy as np
import pytest
import soundfile

from intel_spec import SpeculativeModelForSpeechSeq2Seq
from intel_spec.audio.options import TranscribeOptions
from intel_spec.engines.openvino.seq2seq.encoder import Encoder
from intel_spec.modeling.transcriber import Transcriber
from intel_spec.serving.openai.speech_routes import SpeechService
from intel_spec.serving.transport.metrics import Metrics
from intel_spec.serving.transport.options import ServerOptions
from support.speech import WHISPER, client_of
from support.voices import RATE, STORY, say

LAUGH, MOST_LETTERS = (1, "Ha, ha, ha, ha, ha, ha."), 80
ENGLISH = TranscribeOptions("en", word_timestamps=True)


@pytest.fixture(scope="module")
def transcriber(exported):
    return Transcriber(SpeculativeModelForSpeechSeq2Seq.from_pretrained(exported(WHISPER)))


def test_the_command_decodes_a_loop_again(cli, exported, tmp_path):
    soundfile.write(file := tmp_path / "a.wav", say(*LAUGH), RATE, "FLOAT")
    status, out, _ = cli("transcribe", "-m", exported(WHISPER), file, "--language", "en")
    assert status == 0
    assert 0 < len(out.strip()) < MOST_LETTERS


def test_the_route_decodes_a_loop_again(transcriber):
    soundfile.write(data := io.BytesIO(), say(*LAUGH), RATE, "FLOAT", format="WAV")
    service = SpeechService(
        transcriber, {"max_new_tokens": 60}, ServerOptions(("whisper",)), Metrics()
    )
    reply = client_of(service).post(
        "/v1/audio/transcriptions", data={"language": "en"}, files={"file": data.getvalue()}
    )
    service.stop()
    assert 0 < len(reply.json()["text"]) < MOST_LETTERS


def test_neither_a_batch_nor_a_draft_changes_the_second_attempt(library, exported):
    model = SpeculativeModelForSpeechSeq2Seq.from_pretrained(
        exported(WHISPER), draft_model=exported(WHISPER), kernels="native"
    )
    window = 30 * RATE - 1920  # as a window that ends in silence is cut
    samples = np.concatenate([np.pad(s := say(0, STORY[0]), (0, window - len(s))), say(*LAUGH)])

    def run(batch_size, **keywords):
        options = TranscribeOptions(
            "en", word_timestamps=True, batch_size=batch_size, keep_silence=True
        )
        return Transcriber(model).transcribe(samples, options, max_new_tokens=60, **keywords)

    plain, drafted = run(1, speculate=False), run(2, num_assistant_tokens=3)
    assert plain.stats["new_tokens"] > 60 + len(STORY[0].split())  # it did loop
    assert 0.9 * len(STORY[0]) < len(plain.text) < len(STORY[0]) + MOST_LETTERS
    assert drafted.segments == plain.segments
    assert drafted.stats["drafted_tokens"] > drafted.stats["accepted_tokens"] > 0


def test_no_encoder_runs_again_for_a_second_attempt(transcriber, monkeypatch):
    runs, real = [], Encoder.compile
    monkeypatch.setattr(Encoder, "compile", lambda encoder: runs.append(encoder) or real(encoder))
    transcript = transcriber.transcribe(say(*LAUGH), ENGLISH, max_new_tokens=60)
    assert transcript.stats["new_tokens"] > 60
    assert len(runs) == 1


def test_a_loop_that_no_attempt_escapes_is_told(transcriber):
    ha = transcriber._tokenizer.encode(" ha", add_special_tokens=False)
    transcript = transcriber.transcribe(
        say(*LAUGH), TranscribeOptions("en"), max_new_tokens=30, sequence_bias=[[ha, 50.0]]
    )
    assert "repeats itself" in transcript.warnings[0]


def test_loud_noise_gets_no_words_and_speech_in_it_does(transcriber):
    speech = say(0, STORY[0])
    noise = np.random.default_rng(0).normal(0, 0.05, len(speech)).astype(np.float32)
    assert transcriber.transcribe(noise, TranscribeOptions()).text == ""
    assert "lighthouse" in transcriber.transcribe(noise + speech, TranscribeOptions()).text.lower()
