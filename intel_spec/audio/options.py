"""What a caller wants of a transcript."""

from dataclasses import dataclass

from intel_spec.options import SWITCH, TEXT, OptionGroup, between, flag, option

MAX_SPEAKERS, MAX_BATCH = 26, 16
RATE = 16_000  # samples a second, for Whisper and for the voices


@dataclass(frozen=True)
class TranscribeOptions(OptionGroup):
    """The options of one transcript."""

    spell = staticmethod(flag)

    language: str | None = option(None, TEXT, "a name or a code (default: detected)")
    translate: bool = option(False, SWITCH, "write English, whatever is spoken")
    prompt: str | None = option(None, TEXT, "words that guide the spelling", metavar="TEXT")
    word_timestamps: bool = option(False, SWITCH, "time each word, for --format json")
    diarize: bool = option(False, SWITCH, "label each segment with its speaker")
    speakers: int | None = option(
        None, between(1, MAX_SPEAKERS), "default: as many as it finds", needs="diarize"
    )
    batch_size: int = option(1, between(1, MAX_BATCH), "decode N windows together")
    keep_silence: bool = option(False, SWITCH, "let the model hear long pauses too")
