"""What a caller wants of a transcript."""

from dataclasses import dataclass

MAX_SPEAKERS, MAX_BATCH = 26, 16


@dataclass(frozen=True)
class TranscribeOptions:
    language: str | None = None
    translate: bool = False
    prompt: str | None = None
    word_timestamps: bool = False
    diarize: bool = False
    speakers: int | None = None  # how many there are, if that is known
    batch_size: int = 1  # the windows that are decoded together
    keep_silence: bool = False
