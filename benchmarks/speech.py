"""Whisper with a draft, against itself, optimum-intel and transformers. espeak-ng speaks."""

import argparse
import functools
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from optimum.intel import OVModelForSpeechSeq2Seq
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from intel_spec import SpeculativeModelForSpeechSeq2Seq
from intel_spec.audio.files import Samples, read_audio

RATE = 16_000
STORY = """The keeper of the lighthouse repaired clocks in the winter, when few ships came by.
People from the village brought him whatever had stopped, and he never asked them for money.
He kept the small parts in jars along the window, sorted by size and by colour.
One evening a girl came up the path with a watch that had belonged to her grandfather.
It had fallen into the sea many years ago, and the salt had eaten most of its wheels.
He told her that it would take until spring, and that she would have to help him.
So she came every day after school, and learned to hold the tools with a steady hand.
They made each wheel again from a sheet of brass, and counted every tooth twice.
When the first boats went out in April, the watch was running, though a little fast.
Her mother said that this was right, because the old man had always been early too.
Years later she opened a shop of her own in the city, near the railway station.
She still keeps the jars along the window, and she still does not charge children.
The lighthouse has an electric lamp now, and nobody lives there any more.
But on a quiet night you can hear something ticking behind the locked door.
The harbour master says that it is only the water dripping from the roof.
He has been saying so for twenty years, and he has never gone in to look.
Last summer the town decided to turn the building into a small museum.
They asked her to write a few words for the sign beside the entrance.
She thought about it for a week, and then sent them a single sentence.
It says that nothing is too broken for a person who has the whole winter.
Visitors often take a picture of it before they climb the stairs to see the view.
From the top you can see three islands, and on a clear day the mountains beyond them."""

Seconds = tuple[float, float]  # in all, and in encoders
Run = Callable[[dict[str, Any]], tuple[list[Any], Seconds]]


def speak(text: str) -> Samples:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "speech.wav"
        subprocess.run(["espeak-ng", "-s", "138", "-w", file, text], check=True)
        return read_audio(file, RATE)


def timed(model: Any, encoder_seconds: Callable[[Any], float], **keywords: Any) -> Run:
    def run(inputs: dict[str, Any]) -> tuple[list[Any], Seconds]:
        started = time.perf_counter()
        output = model.generate(**inputs, **keywords)
        seconds = time.perf_counter() - started, encoder_seconds(output)
        segments = output["segments"][0]
        return [
            (float(s["start"]), float(s["end"]), s["tokens"].tolist()) for s in segments
        ], seconds

    return run


def ours(model: Any, **keywords: Any) -> Run:
    return timed(model, lambda output: output["stats"].encoder_seconds, **keywords)


def optimum(bundle: Path) -> Run:
    model, spent = OVModelForSpeechSeq2Seq.from_pretrained(bundle), []
    forward = model.encoder.forward

    @functools.wraps(forward)
    def timed_forward(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        output = forward(*arguments, **keywords)
        spent.append(time.perf_counter() - started)
        return output

    model.encoder.forward = timed_forward
    return timed(model, lambda _: sum(spent.pop() for _ in range(len(spent))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--checkpoint", help="compare its fp32 export with transformers instead")
    arguments = parser.parse_args()
    load = SpeculativeModelForSpeechSeq2Seq.from_pretrained
    if name := arguments.checkpoint:
        model = load(name, weight_format="fp32", draft_model=arguments.bundle / "draft")
        original = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
        modes = {
            "transformers": timed(original, lambda _: 0.0),
            "three": ours(model, num_assistant_tokens=3),
        }
    else:
        model = load(arguments.bundle)
        modes = {
            "plain": ours(model, speculate=False),
            "default": ours(model),
            "three": ours(model, num_assistant_tokens=3),
            "optimum-intel": optimum(arguments.bundle),
        }
    extractor = WhisperProcessor.from_pretrained(arguments.bundle).feature_extractor
    clips = {
        "warm-up": speak("Good morning, this is only a test of the microphone."),
        "speech": speak(" ".join(STORY.splitlines()[:3])),
        "silence": np.zeros(10 * RATE, np.float32),
        "two minutes": speak(STORY)[: 120 * RATE],
    }
    for clip, samples in clips.items():
        padding = "longest" if len(samples) > 30 * RATE else "max_length"
        inputs = extractor(
            samples,
            sampling_rate=RATE,
            truncation=False,
            padding=padding,
            return_attention_mask=True,
            return_tensors="pt",
        )
        options = {"language": "en", "return_timestamps": True, "return_segments": True}
        results = {mode: run({**inputs, **options}) for mode, run in modes.items()}
        expected = next(iter(results.values()))[0]
        for mode, (segments, (total, encoders)) in results.items():
            tokens = sum(len(each[2]) for each in segments)
            print(
                f"{clip} ({len(samples) / RATE:.0f} s), {mode}: {tokens} tokens, decoder "
                f"{total - encoders:.2f} s, in all {total:.2f} s, equal: {segments == expected}",
                flush=True,
            )


if __name__ == "__main__":
    main()
