"""A transcript, and the formats that it is written in."""

import html
import json
from dataclasses import asdict, dataclass
from typing import Any

FORMATS = ("text", "srt", "vtt", "json")


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    language: str
    duration: float
    segments: list[Segment]
    stats: dict[str, float]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def to_dict(self) -> dict[str, Any]:
        return {"text": self.text, **asdict(self)}

    def format(self, kind: str) -> str:
        if kind == "json":
            return json.dumps(self.to_dict(), ensure_ascii=False) + "\n"
        if kind == "text":
            return self.text + "\n"
        cues = ["WEBVTT\n"] if kind == "vtt" else []
        spoken = [segment for segment in self.segments if segment.text.strip()]
        for number, segment in enumerate(spoken, 1):
            times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
            text = " ".join(segment.text.split())  # a blank line would end the cue
            if kind == "vtt":
                cues.append(f"{times}\n{html.escape(text, quote=False)}\n")
            else:
                cues.append(f"{number}\n{times.replace('.', ',')}\n{text.replace('-->', '->')}\n")
        return "\n".join(cues)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
