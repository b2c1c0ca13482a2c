"""Trains a target and a draft for block diffusion, on texts made of a fixed set of phrases.

python benchmarks/small_diffusion.py FOLDER
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

VOCABULARY, MASK, BLOCK, LENGTH, BATCH = 256, 255, 4, 96, 6
# Their width, layers and steps.
SIZES = {"target": (256, 4, 500), "draft": (64, 2, 700)}
_ENDS = np.cumsum(np.random.default_rng(0).integers(3, 12, 30)).tolist()
PHRASES = [range(*ends) for ends in itertools.pairwise([0, *_ENDS])]


def text(chance: np.random.Generator, length: int) -> list[int]:
    """Each phrase is followed by the next one, or a third of the time by another."""
    tokens, number = [], int(chance.integers(len(PHRASES)))
    while len(tokens) < length + BLOCK:
        tokens += PHRASES[number]
        number = _followers(number)[int(chance.random() < 1 / 3)]
    return tokens[(first := int(chance.integers(BLOCK))) : first + length]


def is_valid(tokens: list[int]) -> bool:
    allowed = {pair for phrase in PHRASES for pair in itertools.pairwise(phrase)}
    allowed |= {(p[-1], PHRASES[m][0]) for n, p in enumerate(PHRASES) for m in _followers(n)}
    return allowed.issuperset(itertools.pairwise(tokens))


def _followers(number: int) -> tuple[int, int]:
    return (number + 1) % len(PHRASES), (7 * number + 11) % len(PHRASES)


def train(width: int, layers: int, steps: int) -> transformers.PreTrainedModel:
    """A masked copy of each block sees itself, and the clean blocks before it."""
    sizes = {"num_attention_heads": width // 32, "num_key_value_heads": width // 64, "head_dim": 32}
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        **sizes,
    )
    model, chance = transformers.Qwen3ForCausalLM(config), np.random.default_rng(width)
    optimizer, blocks = torch.optim.AdamW(model.parameters()), torch.arange(LENGTH) // BLOCK
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3 / width, total_steps=steps)
    same, earlier = blocks == blocks[:, None], blocks < blocks[:, None]
    seen = torch.cat(
        [torch.cat([same, earlier], 1), torch.cat([same & earlier, same | earlier], 1)]
    )
    given = {
        "attention_mask": seen[None, None],
        "position_ids": torch.arange(LENGTH).repeat(2)[None],
    }
    for _ in range(steps):
        clean = torch.tensor([text(chance, LENGTH) for _ in range(BATCH)])
        hidden = torch.rand(clean.shape) < 1.3 * torch.rand(BATCH, LENGTH // BLOCK)[:, blocks]
        logits = model(torch.cat([clean.masked_fill(hidden, MASK), clean], 1), **given).logits
        (
            loss := torch.nn.functional.cross_entropy(logits[:, :LENGTH][hidden], clean[hidden])
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    print(f"Width {width}, {layers} layers: the last loss is {loss.item():.3f}.")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    for name, sizes in SIZES.items():
        train(*sizes).save_pretrained(folder / name)
        config = json.loads((file := folder / name / "config.json").read_bytes())
        own = {"model_type": "sdar", "block_size": BLOCK, "mask_token_id": MASK}
        file.write_text(json.dumps(config | own), encoding="utf-8")
        words = models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0")
        Tokenizer(words).save(str(folder / name / "tokenizer.json"))


if __name__ == "__main__":
    main()
