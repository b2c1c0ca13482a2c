"""How a server is set up, and the limits that docs/server.md states."""

from dataclasses import dataclass, field

MAX_JSON_BYTES = 4 << 20
MAX_IMAGE_JSON_BYTES = 32 << 20  # for a model that sees
MAX_AUDIO_BYTES = 25 << 20
MAX_AUDIO_HOURS = 1
MAX_CHOICES = 16
MAX_UPLOAD_SECONDS = 60
MAX_STALL_SECONDS = 30
KEEP_ALIVE_SECONDS = 5
MAX_STORED_RESPONSES = 1024
MAX_STORED_BYTES = 64 << 20


@dataclass(frozen=True)
class Options:
    names: tuple[str, ...]  # that the model answers to; the first is listed
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    max_batch: int = 16
    max_queue: int = 64
    speaker_pipeline: str | None = None  # one of pyannote's, for Whisper
    prompt_cache_key: str | None = field(default=None, repr=False)  # of requests that have none
    is_on_loopback: bool = False
    allowed_hosts: tuple[str, ...] = ()  # names for it, besides localhost and its addresses
