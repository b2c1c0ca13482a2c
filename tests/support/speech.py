"""A tiny random Whisper with the real tokenizer, and something for it to hear."""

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
