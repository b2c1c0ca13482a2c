"""Trains PIPO into the cache, as an adapter in its makers' layout."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file

from intel_spec.errors import UsageError
from intel_spec.export.base.cache import cache_entry, make_key
from intel_spec.export.direct.adapter import CONFIG, WEIGHTS, Adapter
from intel_spec.export.surgery import train_once
from intel_spec.export.writing.corpus import Corpus, write_lessons
from intel_spec.models.families.pipo import ADDED, config_entries
from intel_spec.models.readers.names import MTP_PREFIX
from intel_spec.models.readers.safetensors import read_checkpoint
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import Json
from intel_spec.progress import say, stage
from intel_spec.training.heal import teach
from intel_spec.training.inference import load_checkpoint
from intel_spec.training.lessons import Healing
from intel_spec.training.pipo.network import ALPHA, RANK, TARGETS, PairedNetwork
from intel_spec.training.pipo.trainable import TrainablePairs


def train_pipo(
    backbone: Source, pad: int, corpus: Corpus, healing: Healing
) -> tuple[Adapter, Json]:
    def build(folder: Path, state: Path) -> Json:
        lessons = write_lessons(corpus, healing)
        with stage("Training PIPO"):
            torch.manual_seed(0)
            network = PairedNetwork(load_checkpoint(backbone), _built_in(backbone))
            trainable = TrainablePairs(network, pad, backbone.folder.eos_token_ids)
            outcome = teach(trainable, lessons, healing, state) | {"loss": "pipo"}
            if outcome["acceptance_after"] <= outcome["acceptance_before"]:
                state.unlink(missing_ok=True)
                raise UsageError(f"{backbone.name} has learned nothing of pairs. Raise the budget.")
            figures = trainable.figures(lessons.held_out)
        say("  held out: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
        tensors = {f"base_model.model.{n}": w.detach().cpu() for n, w in trainable.named.items()}
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})
        config = {
            "peft_type": "LORA",
            "base_model_name_or_path": backbone.name,
            "r": RANK,
            "lora_alpha": ALPHA,
            "target_modules": TARGETS,
            "modules_to_save": ADDED,
            **config_entries("linear", pad),
        }
        (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        return outcome | figures

    key = make_key(backbone.fingerprint(), pad, corpus.key, asdict(healing))
    entry = cache_entry("drafts", f"{backbone.name}-pipo", key)
    _, outcome = train_once(backbone, entry, build)
    return Adapter.find(str(entry)), outcome


def _built_in(backbone: Source) -> dict[str, torch.Tensor]:
    held = read_checkpoint(backbone.folder.path, backbone.name)
    own = {name: each for name, each in held.items() if name.startswith(MTP_PREFIX)}
    return {
        name.removeprefix(MTP_PREFIX): torch.tensor(each.floats()) for name, each in own.items()
    }
