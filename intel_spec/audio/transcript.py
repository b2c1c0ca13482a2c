"""A transcript, and the formats that it is written in."""

import html
import itertools
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

FORMATS = ("text", "srt", "vtt", "json")


@dataclass(frozen=True)
class Word:
    """This is one spoken word, with its seconds in the recording."""

    start: float
    end: float
    text: str  # with the space before it


@dataclass(frozen=True)
class Segment:
    """A segment is a stretch of speech that makes one subtitle."""

    start: float
    end: float
    text: str
    speaker: str | None = None
    words: list[Word] | None = None


@dataclass(frozen=True)
class Transcript:
    """A transcript is all that was heard in one recording."""

    language: str
    duration: float
    segments: list[Segment]
    stats: dict[str, float]
    warnings: tuple[str, ...] = ()
    incomplete: bool = False  # some of the file's sound is lost

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def noting(self, warnings: tuple[str, ...], incomplete: bool) -> "Transcript":
        """Adds what the reading of the file has shown."""
        return replace(self, warnings=warnings + self.warnings, incomplete=incomplete)

    def to_dict(self) -> dict[str, Any]:
        """Leaves out the speakers and the words, unless they were asked for."""
        known = asdict(self, dict_factory=lambda items: {k: v for k, v in items if v is not None})
        return {"text": self.text, **known}

    def format(self, kind: str) -> str:
        if kind == "json":
            return json.dumps(self.to_dict(), ensure_ascii=False) + "\n"
        if kind == "text":
            turns = itertools.groupby(self.segments, lambda segment: segment.speaker)
            lines = (
                _label(who) + "".join(each.text for each in said).strip() for who, said in turns
            )
            return "\n".join(lines) + "\n"
        cues = ["WEBVTT\n"] if kind == "vtt" else []
        spoken = [segment for segment in self.segments if segment.text.strip()]
        for number, segment in enumerate(spoken, 1):
            times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
            text = " ".join(segment.text.split())  # a blank line would end the cue
            if kind == "vtt":
                voice = f"<v Speaker {segment.speaker}>" if segment.speaker else ""
                cues.append(f"{times}\n{voice}{html.escape(text, quote=False)}\n")
            else:
                text = _label(segment.speaker) + text.replace("-->", "->")
                cues.append(f"{number}\n{times.replace('.', ',')}\n{text}\n")
        return "\n".join(cues)


def _label(speaker: str | None) -> str:
    return f"Speaker {speaker}: " if speaker else ""


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
