"""Turn speech into text, with a Whisper model."""

import argparse
from pathlib import Path
from typing import Any

from intel_spec.audio.options import RATE, TranscribeOptions
from intel_spec.audio.transcript import FORMATS
from intel_spec.cli.arguments.flags import add_flags
from intel_spec.cli.arguments.model import add_model_arguments, add_speaker_pipeline, load_whisper
from intel_spec.errors import UsageError
from intel_spec.progress import say
from intel_spec.runtime.request.options import SpeculationOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="audio or video")
    add_model_arguments(parser)
    group = parser.add_argument_group("transcript")
    add_flags(group, TranscribeOptions, *TranscribeOptions.declared(), is_strict=True)
    add_speaker_pipeline(add := group.add_argument)
    add("--format", choices=FORMATS, default="text", help="all but text have timestamps")
    add("--output-dir", type=Path, metavar="DIR", help="write a file there for each input")
    add("--overwrite", action="store_true", help="replace such files")
    group = parser.add_argument_group("speculation", "By default, measured costs decide.")
    either = group.add_mutually_exclusive_group()
    add_flags(either, SpeculationOptions, "speculate", "num_assistant_tokens")


def run(arguments: argparse.Namespace) -> int:
    from intel_spec.audio.files import read_audio

    options = _options(arguments)
    places, failures, transcriber = _output_files(arguments), 0, None
    for file, place in zip(arguments.files, places, strict=True):
        try:
            audio = read_audio(file, RATE)
        except UsageError as error:  # the other files still deserve their transcripts
            say(f"intel-spec: error: {error}")
            failures += 1
            continue
        for warning in audio.warnings:
            say(f"intel-spec: warning: {warning}")
        failures += audio.is_incomplete
        transcriber = transcriber or _load(arguments)
        transcript = transcriber.transcribe(
            audio,
            options,
            speculate=arguments.speculate,
            num_assistant_tokens=arguments.num_assistant_tokens,
        )
        for warning in transcript.warnings:
            say(f"intel-spec: warning: {file}: {warning}")
        transcript = transcript.noting(audio.warnings, audio.is_incomplete)
        _write(transcript.format(arguments.format), place)
        if not transcript.segments:
            say(f"{file}: {transcript.duration:.0f} s with no speech")
            continue
        counts = "{new_tokens} tokens, {accepted_tokens} from the draft".format(**transcript.stats)
        say(f"{file}: {transcript.duration:.0f} s in {transcript.language}, {counts}")
    return int(failures > 0)


def _options(arguments: argparse.Namespace) -> TranscribeOptions:
    if arguments.speaker_pipeline and not arguments.diarize:
        raise UsageError("--speaker-pipeline needs --diarize. Add that, or drop it.")
    if arguments.word_timestamps and arguments.format != "json":
        raise UsageError("Only JSON has room for the times of words. Add --format json.")
    return TranscribeOptions.among(vars(arguments))


def _load(arguments: argparse.Namespace) -> Any:
    from intel_spec.modeling.transcriber import Transcriber

    return Transcriber(load_whisper(arguments), arguments.speaker_pipeline)


def _output_files(arguments: argparse.Namespace) -> list[Path | None]:
    files, folder = arguments.files, arguments.output_dir
    if not folder:
        if len(files) > 1 and arguments.format in ("srt", "vtt"):
            raise UsageError("Subtitles need a file for each input. Add --output-dir.")
        if arguments.overwrite:
            raise UsageError("--overwrite is for --output-dir. Add that, or drop it.")
        return [None] * len(files)
    suffix = "txt" if arguments.format == "text" else arguments.format
    places = [folder / f"{file.stem}.{suffix}" for file in files]
    for place in places:
        if places.count(place) > 1:
            raise UsageError(f"Two inputs would both be written to {place}. Rename one.")
        if place.exists() and not arguments.overwrite:
            raise UsageError(f"{place} already exists. Add --overwrite, or choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make {folder}: {error.strerror}. Choose another.") from None
    return places


def _write(text: str, place: Path | None) -> None:
    if place is None:
        print(text, end="", flush=True)
        return
    try:
        place.write_text(text, encoding="utf-8")
    except OSError as error:
        print(text, end="", flush=True)
        raise UsageError(f"Cannot write {place}: {error.strerror}. Its text is above.") from None
