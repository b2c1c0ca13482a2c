"""The fields of a transcription request. test_server.py runs a whole server."""

import io

import numpy as np
import pytest
import soundfile
from openai.types.audio import TranscriptionDiarized, TranscriptionWord

from intel_spec import SpeculativeModelForSpeechSeq2Seq
from intel_spec.modeling.transcriber import Transcriber
from intel_spec.serving.openai.speech_routes import SpeechService
from intel_spec.serving.transport.metrics import Metrics
from intel_spec.serving.transport.options import ServerOptions
from support.speech import client_of, encoded, warble

SPELLINGS = ["timestamp_granularities", "timestamp_granularities[]"]


def wav(samples):
    soundfile.write(data := io.BytesIO(), samples, 16_000, format="WAV")
    return "file", data.getvalue()


@pytest.fixture(scope="module")
def post(whisper_bundle):
    model = SpeculativeModelForSpeechSeq2Seq.from_pretrained(whisper_bundle)
    service = SpeechService(Transcriber(model), {}, ServerOptions(("whisper",)), Metrics())

    def send(data, *files):
        files = files or [wav(warble(1))]
        return client_of(service).post("/v1/audio/transcriptions", data=data, files=list(files))

    yield send
    service.stop()


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("values", [["word", "segment"], ["segment", "word"], ["word"]])
def test_words_come_with_their_times(post, name, values):
    reply = post({name: values}).json()
    words = [TranscriptionWord.model_validate(each) for each in reply["words"]]
    assert "".join(word.word for word in words) == "".join(reply["text"].split())
    assert all(0 <= word.start <= word.end <= 1 for word in words)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({SPELLINGS[0]: "letter"}, "no 'letter' timestamps"),
        ({SPELLINGS[1]: "word", "response_format": "srt"}, "no room for words"),
        ({"speakers": 2}, "is for diarized_json"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(post, form, message):
    reply = post(form)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_diarized_json_is_what_openais_client_expects(post):
    form = {"response_format": "diarized_json", "chunking_strategy": "auto", "speakers": 1}
    reply = TranscriptionDiarized.model_validate(post(form).json())
    assert {segment.speaker for segment in reply.segments} == {"A"}


@pytest.mark.parametrize("name", SPELLINGS)
def test_segments_that_were_asked_for_are_not_dropped(post, name):
    assert post({name: "segment"}).json()["segments"]
    assert post({name: "segment", "response_format": "text"}).status_code == 200


def test_a_field_with_two_values_is_refused(post):
    assert "more than one language" in post({"language": ["de", "fr"]}).text
    assert "more than one file" in post({}, wav(warble(1)), wav(warble(2))).text


def test_silence_has_no_text(post):
    assert post({}, wav(np.zeros(160_000))).json() == {"text": ""}


@pytest.mark.parametrize("kind", ["json", "text", "srt", "vtt", "verbose_json", "diarized_json"])
def test_a_file_that_has_lost_sound_gets_no_plain_answer(post, kind):
    data, form = encoded("adts"), {"response_format": kind}
    file = "file", data[: len(data) // 2]
    refusal = post(form, file)
    assert refusal.status_code == 400
    assert refusal.json()["error"]["code"] == "incomplete_audio"
    reply = post(form | {"allow_incomplete": True}, file)
    assert reply.status_code == 200
    assert "cut short after 1.0 s" in reply.headers["x-audio-warnings"]
    if kind.endswith("json"):
        assert reply.json()["incomplete"]
        assert reply.json()["warnings"] == [reply.headers["x-audio-warnings"]]


def test_an_unknown_field_is_named_and_a_known_one_is_refused(post, caplog):
    assert post({"vad_mood": "calm"}).status_code == 200
    assert "ignored: 'vad_mood'" in caplog.text
    assert "is not supported" in post({"known_speaker_names[]": "Ann"}).text
