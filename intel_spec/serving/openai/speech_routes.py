"""/v1/audio/transcriptions and /v1/audio/translations. Recordings take turns."""

import asyncio
import io
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Form, Request, UploadFile
from pydantic import Field, StringConstraints
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from intel_spec.audio.files import decode_audio
from intel_spec.audio.options import MAX_BATCH, MAX_SPEAKERS, TranscribeOptions
from intel_spec.audio.transcript import Transcript
from intel_spec.decoding.stats import Stats
from intel_spec.modeling.transcriber import Transcriber
from intel_spec.serving.answers.delivery import WatchfulResponse
from intel_spec.serving.openai.protocol import Fraction
from intel_spec.serving.transport.errors import ApiError, check_model
from intel_spec.serving.transport.metrics import Metrics
from intel_spec.serving.transport.options import MAX_AUDIO_HOURS, ServerOptions
from intel_spec.serving.transport.shapes import Shape, set_aside_unknown

_GRANULARITIES = "timestamp_granularities"
_OPENAIS_MODELS = ("whisper-1", "gpt-4o-transcribe-diarize")  # which its clients name by habit


class TranscriptionForm(Shape):
    """The form that comes with an uploaded recording."""

    refused: ClassVar[Mapping[str, str]] = {
        "include[]": "Drop it",
        "known_speaker_names[]": "Drop it, and rename the speakers of the transcript",
    }

    file: UploadFile
    model: str | None = None
    language: Annotated[str, StringConstraints(max_length=32)] | None = None
    prompt: Annotated[str, StringConstraints(max_length=8192)] | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"] = "json"
    temperature: Fraction = 0
    # OpenAI's clients add brackets to the name of a list, and others do not.
    timestamp_granularities: list[str] = Field([], max_length=8)
    bracketed_granularities: list[str] = Field([], max_length=8, alias="timestamp_granularities[]")
    stream: Literal["false", "False"] = "false"
    chunking_strategy: Literal["auto"] = "auto"
    speakers: Annotated[int, Field(ge=1, le=MAX_SPEAKERS)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 1
    allow_incomplete: bool = False

    @property
    def granularities(self) -> set[str]:
        return {*self.timestamp_granularities, *self.bracketed_granularities} - {""}

    def output_format(self) -> str:
        """Gives the format that holds the timestamps which were asked for."""
        asked, kind = self.granularities, self.response_format
        if others := asked - {"segment", "word"}:
            message = f"There are no {min(others)[:40]!r} timestamps. Ask for 'segment' or 'word'."
            raise ApiError(400, message, _GRANULARITIES)
        if "word" in asked and not kind.endswith("json"):
            raise ApiError(
                400, f"{kind} has no room for words. Ask for verbose_json.", _GRANULARITIES
            )
        return "verbose_json" if asked and kind == "json" else kind

    def options(self, translate: bool) -> TranscribeOptions:
        diarize = self.response_format == "diarized_json"
        if self.speakers and not diarize:
            raise ApiError(400, "speakers is for diarized_json. Ask for that format.", "speakers")
        words = "word" in self.granularities
        return TranscribeOptions(
            self.language or None,
            translate,
            self.prompt,
            words,
            diarize,
            self.speakers,
            self.batch_size,
        )


def _as_json(transcript: Transcript, kind: str, has_words: bool) -> dict[str, Any]:
    whole, words = transcript.to_dict(), []
    if kind == "json":
        names = ("text", "warnings", "incomplete") if transcript.warnings else ("text",)
        return {name: whole[name] for name in names}
    for number, segment in enumerate(whole["segments"]):
        who = {"speaker": segment["speaker"]} if "speaker" in segment else {}
        words += [
            {"word": each.pop("text").strip(), **each, **who} for each in segment.pop("words", ())
        ]
        segment |= (
            {"id": f"seg_{number}", "type": "transcript.text.segment"} if who else {"id": number}
        )
    task = {"task": "transcribe"} if kind == "diarized_json" else {}
    return whole | task | ({"words": words} if has_words else {})


Upload = Annotated[TranscriptionForm, Form(media_type="multipart/form-data")]


async def _refuse_repeats(request: Request) -> None:
    """FastAPI would keep only the last value of a field."""
    first: dict[str, Any] = {}
    for name, value in (await request.form()).multi_items():
        if first.setdefault(name, value) != value and not name.startswith(_GRANULARITIES):
            raise ApiError(400, f"The form has more than one {name}. Send only one.", name)


class _TranscriptResponse(WatchfulResponse):
    def __init__(
        self,
        worker: ThreadPoolExecutor,
        work: Callable[..., Transcript],
        kind: str,
        has_words: bool,
    ) -> None:
        super().__init__()
        self._worker, self._work, self._kind = worker, work, kind
        self._has_words, self._is_abandoned = has_words, False

    def abandon(self) -> None:
        self._is_abandoned = True

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        transcript = await asyncio.wrap_future(self._worker.submit(self._work, self._go_on))
        response: Response
        if self._kind.endswith("json"):
            response = JSONResponse(_as_json(transcript, self._kind, self._has_words))
        else:
            response = PlainTextResponse(transcript.format(self._kind))
        if transcript.warnings:  # text and subtitles have no other place for them
            response.headers["X-Audio-Warnings"] = " ".join(transcript.warnings)
        await response(scope, receive, send)

    def _go_on(self, _: Any) -> None:
        if self._is_abandoned:
            raise CancelledError


class SpeechService:
    """The service of a Whisper model, which transcribes one recording at a time."""

    is_alive = True

    def __init__(
        self,
        transcriber: Transcriber,
        speculation: Mapping[str, Any],
        options: ServerOptions,
        metrics: Metrics,
    ) -> None:
        self._transcriber, self._speculation = transcriber, speculation
        self._options, self._metrics = options, metrics
        self._worker = ThreadPoolExecutor(1, "transcriber")
        self.router = APIRouter()
        self.router.post("/v1/audio/transcriptions")(self.transcribe)
        self.router.post("/v1/audio/translations")(self.translate)

    def stop(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    async def transcribe(self, request: Request, form: Upload) -> Response:
        return await self._respond(request, form, translate=False)

    async def translate(self, request: Request, form: Upload) -> Response:
        return await self._respond(request, form, translate=True)

    async def _respond(
        self, request: Request, form: TranscriptionForm, translate: bool
    ) -> Response:
        await _refuse_repeats(request)
        set_aside_unknown(form)
        kind, wanted = form.output_format(), form.options(translate)
        check_model(None if form.model in _OPENAIS_MODELS else form.model, self._options)
        data = io.BytesIO(await form.file.read())

        def work(before_each_window: Callable[[Any], None]) -> Transcript:
            audio = decode_audio(data, "The file", self._transcriber.rate, MAX_AUDIO_HOURS)
            if audio.is_incomplete and not form.allow_incomplete:
                cure = "Send it whole, or add allow_incomplete=true to transcribe what is left."
                raise ApiError(400, f"{audio.warnings[0]} {cure}", "file", "incomplete_audio")
            transcript = self._transcriber.transcribe(
                audio,
                wanted,
                temperature=round(form.temperature, 4),
                monitor_progress=before_each_window,
                **self._speculation,
            )
            counts: dict[str, Any] = {
                each.name: transcript.stats[each.name] for each in fields(Stats)
            }
            self._metrics.add(Stats(**counts), "stop")
            return transcript.noting(audio.warnings, audio.is_incomplete)

        return _TranscriptResponse(self._worker, work, kind, wanted.word_timestamps)
