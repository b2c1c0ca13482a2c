"""Trains a head into the cache, as a checkpoint that the speculators library and vLLM load."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from intel_spec.export.base.cache import cache_entry, make_key
from intel_spec.export.direct.checkpoint import DirectCheckpoint
from intel_spec.export.surgery import train_once
from intel_spec.export.writing.corpus import Corpus, write_lessons
from intel_spec.models.families import language_config
from intel_spec.models.head_folders import BuiltInFolder, as_draft_of
from intel_spec.models.readers.heads import MTP_NAMES
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import Json
from intel_spec.progress import stage
from intel_spec.training.head import likeliest_tokens
from intel_spec.training.heads.design import new_config, speculators_config
from intel_spec.training.heads.trainable import TrainableHead
from intel_spec.training.heal import teach
from intel_spec.training.lessons import Healing


def train_head(
    start: Source, target: Source, corpus: Corpus, healing: Healing
) -> tuple[Source, Json]:
    """`start` is the target's built-in head, or else the plan of a new one."""
    head, is_built_in = start.head, isinstance(start.folder, BuiltInFolder)
    assert head
    key = make_key(target.fingerprint(), repr(head), corpus.key, asdict(healing))

    def build(folder: Path, state: Path) -> Json:
        lessons, whole = write_lessons(corpus, healing), DirectCheckpoint.open(target, None)
        model, ids = whole.description, list(range(head.vocabulary))
        edges = (
            whole.tensors[f"{e.tied_to or e.name}.weight"].floats()
            for e in (model.embedding, model.output)
        )
        embeddings, output = edges
        if head.has_reduced_vocabulary:
            ends = target.folder.eos_token_ids
            ids = likeliest_tokens(lessons.training, head.output.rows, head.vocabulary, ends)
        held = DirectCheckpoint.open(start, None).tensors if is_built_in else {}
        weights = {name: torch.from_numpy(each.floats()) for name, each in held.items()}
        with stage("Training the head"):
            trainable = TrainableHead(head, weights, (embeddings, output), ids)
            outcome = teach(trainable, lessons, healing, state)
        tensors = {
            n.removeprefix("model."): each.detach().cpu() for n, each in trainable.named.items()
        }
        if is_built_in:
            config = speculators_config(target, "mtp", language_config(target.folder.config))
            tensors = {_as_speculators_mtp(name): each for name, each in tensors.items()}
        else:
            config = new_config(target, model, head.output.rows)
            tensors["embed_tokens.weight"] = torch.from_numpy(embeddings)  # the library wants them
        if head.has_reduced_vocabulary:
            tensors["lm_head.weight"] = torch.from_numpy(output[ids])
            tensors["d2t"] = torch.tensor(ids) - torch.arange(len(ids))
            tensors["t2d"] = torch.from_numpy(np.isin(np.arange(head.vocabulary), ids))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        return outcome

    trained, outcome = train_once(start, cache_entry("drafts", f"{target.name}-head", key), build)
    return as_draft_of(replace(trained, digest=key), target), outcome


def _as_speculators_mtp(name: str) -> str:
    ours = next(each for each in MTP_NAMES if name.startswith(each))
    return name.replace(ours, MTP_NAMES[ours], 1)
