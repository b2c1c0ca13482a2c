"""A tiny random Whisper with the real tokenizer, and something for it to hear."""

import io

import numpy as np
import torch
import transformers

from support.tiny import perturb

WHISPER = "openai/whisper-tiny"


def save_whisper(folder):
    sizes = {
        f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in _SIZES.items()
    }
    torch.manual_seed(0)
    config = transformers.WhisperConfig.from_pretrained(WHISPER, d_model=64, init_std=0.2, **sizes)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    perturb(model, 0.0)
    model.generation_config = transformers.GenerationConfig.from_pretrained(WHISPER, max_length=24)
    model.generation_config.alignment_heads = [[0, 0]]
    model.save_pretrained(folder)
    transformers.WhisperProcessor.from_pretrained(WHISPER).save_pretrained(folder)
    return folder


_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}


def warble(seconds, rate=16_000):
    times = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * 400 * times + 90 * np.sin(times * 3))).astype(np.float32)


CODECS = {
    "mp3": "libmp3lame",
    "adts": "aac",
    "ipod": "aac",
    "mp4": "aac",
    "mpegts": "aac",
    "webm": "libopus",
    "ogg": "libopus",
    "flac": "flac",
    "wav": "pcm_s16le",
    "aiff": "pcm_s16be",
}


class Pipe:
    """A writer cannot go back in it to fill in a length."""

    def __init__(self, stream):
        self.write = stream.write


def encoded(
    kind, seconds=2, rate=48_000, layout="mono", video=False, delay=0, piped=False, **options
):
    import av

    data = io.BytesIO()
    with av.open(Pipe(data) if piped else data, "w", format=kind, options=options) as container:
        if video:
            picture = container.add_stream("mpeg4", rate=1, width=16, height=16)
        if seconds:
            track = container.add_stream(CODECS[kind], rate=rate, layout=layout)
            channels = np.stack([warble(seconds, rate)] * track.layout.nb_channels)
            frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
            frame.rate, frame.pts = rate, delay * rate
            container.mux(track.encode(frame) + track.encode(None))
        if video:
            black = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            container.mux(picture.encode(black) + picture.encode(None))
    return data.getvalue()


def client_of(service):
    """Serves the speech routes alone, in this process."""
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    from intel_spec.serving.transport.errors import ApiError

    (app := FastAPI()).include_router(service.router)
    app.add_exception_handler(ApiError, lambda _, error: error.response("/v1/audio"))
    return TestClient(app)
