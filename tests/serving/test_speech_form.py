"""The fields of a transcription request. test_server.py runs a whole server."""

import io

import numpy as np
import pytest
import soundfile
from fastapi import FastAPI
from fastapi.testclient import TestClient

from intel_spec import SpeculativeModelForSpeechSeq2Seq
from intel_spec.modeling.transcriber import Transcriber
from intel_spec.serving.metrics import Metrics
from intel_spec.serving.openai.speech_routes import SpeechService
from intel_spec.serving.options import Options
from intel_spec.serving.transport.errors import ApiError
from support.speech import warble

SPELLINGS = ["timestamp_granularities", "timestamp_granularities[]"]


def wav(samples):
    soundfile.write(data := io.BytesIO(), samples, 16_000, format="WAV")
    return "file", data.getvalue()


@pytest.fixture(scope="module")
def post(whisper_bundle):
    model = SpeculativeModelForSpeechSeq2Seq.from_pretrained(whisper_bundle)
    service = SpeechService(Transcriber(model), {}, Options(("whisper",)), Metrics())
    (app := FastAPI()).include_router(service.router)
    app.add_exception_handler(ApiError, lambda _, error: error.response("/v1/audio"))

    def send(data, *files):
        files = files or [wav(warble(1))]
        return TestClient(app).post("/v1/audio/transcriptions", data=data, files=list(files))

    yield send
    service.stop()


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("values", [["word", "segment"], ["segment", "word"], ["word"]])
def test_word_timestamps_are_refused(post, name, values):
    reply = post({name: values, "response_format": "verbose_json"})
    assert reply.status_code == 400
    assert "no 'word' timestamps" in reply.json()["error"]["message"]


@pytest.mark.parametrize("name", SPELLINGS)
def test_segments_that_were_asked_for_are_not_dropped(post, name):
    assert post({name: "segment"}).json()["segments"]
    assert post({name: "segment", "response_format": "text"}).status_code == 200


def test_a_field_with_two_values_is_refused(post):
    assert "more than one language" in post({"language": ["de", "fr"]}).text
    assert "more than one file" in post({}, wav(warble(1)), wav(warble(2))).text


def test_silence_has_no_text(post):
    assert post({}, wav(np.zeros(160_000))).json() == {"text": ""}
