"""Synthetic speech in three of Piper's voices, with the time at which each sentence is said."""

import functools

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

RATE = 16_000
VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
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
From the top you can see three islands, and on a clear day the mountains beyond them.
""".splitlines()


@functools.cache
def _voice(name):
    from piper import PiperVoice

    locale, speaker, quality = name.split("-")
    file = f"en/{locale}/{speaker}/{quality}/{name}.onnx"
    paths = (hf_hub_download("rhasspy/piper-voices", file + end) for end in ("", ".json"))
    return PiperVoice.load(*paths)


@functools.cache
def say(voice, text):
    """With no noise in the synthesis, so that every run hears the same."""
    from piper import SynthesisConfig

    chunks = list(
        _voice(VOICES[voice]).synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    )
    samples = np.concatenate([each.audio_float_array for each in chunks])
    return (0.5 * resample_poly(samples, RATE, chunks[0].sample_rate)).astype(np.float32)


def conversation(lines, pauses=(0.3,)):
    """Takes pairs of a voice and a text. Gives the samples, and the second at which each ends."""
    parts = []
    for number, line in enumerate(lines):
        silence = np.zeros(round(RATE * pauses[number % len(pauses)]), np.float32)
        parts.append(np.concatenate([say(*line), silence]))
    return np.concatenate(parts), np.cumsum([len(each) for each in parts]) / RATE
