"""How a server is set up, and the limits that docs/server.md states."""

from collections.abc import Sequence
from dataclasses import dataclass

from intel_spec.options import SWITCH, TEXT, OptionGroup, between, flag, list_of, option

MAX_JSON_BYTES = 4 << 20
MAX_IMAGE_JSON_BYTES = 32 << 20  # for a model that sees
MAX_AUDIO_BYTES = 25 << 20
MAX_AUDIO_HOURS = 1
MAX_CHOICES = 16
MAX_TOOLS = 1024
MAX_NOTICES = 512
MAX_UPLOAD_SECONDS = 60
MAX_STALL_SECONDS = 30
KEEP_ALIVE_SECONDS = 5
MAX_STORED_RESPONSES = 1024
MAX_STORED_BYTES = 64 << 20

KEY_VARIABLE = "INTEL_SPEC_API_KEY"

_MOST = 1_000_000
_TEXTS = list_of("a list of texts", TEXT.allows)


@dataclass(frozen=True)
class ServerOptions(OptionGroup):
    """The options of a server: where it listens, whom it answers, and how many at once."""

    spell = staticmethod(flag)

    names: tuple[str, ...]  # that the model answers to; the first is listed
    speaker_pipeline: str | None = None  # one of pyannote's, for Whisper
    is_on_loopback: bool = False

    host: str = option("127.0.0.1", TEXT, "default: %(default)s")
    port: int = option(
        8000, between(0, 65535), "default: %(default)s; 0 takes a free one", metavar="PORT"
    )
    api_key: str | None = option(
        None,
        TEXT,
        f"default: ${KEY_VARIABLE}, which other users cannot see; else none",
        is_secret=True,
    )
    cors_origins: Sequence[str] = option(
        (), _TEXTS, "let its pages call; repeatable", metavar="ORIGIN", flags=("--cors-origin",)
    )
    allowed_hosts: Sequence[str] = option(
        (),
        _TEXTS,
        "a name under which a server with no key answers, besides localhost; repeatable",
        metavar="NAME",
        flags=("--allowed-host",),
    )
    prompt_cache_key: str | None = option(
        None,
        TEXT,
        "for requests that have none, which then share all that is cached",
        metavar="NAME",
        is_secret=True,
    )
    max_batch: int = option(16, between(1, _MOST), "answers at once (default: 16)")
    max_queue: int = option(64, between(0, _MOST), "waiting requests (default: %(default)s)")
    drain_seconds: int = option(120, between(1, _MOST), "after SIGTERM (default: %(default)s)")
    ray: bool = option(False, SWITCH, "run as a Ray Serve deployment")
    replicas: int | None = option(
        None,
        between(1, _MOST),
        "default: one for each NUMA node, or each share of Gaudis",
        needs="ray",
    )
