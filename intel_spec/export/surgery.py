"""Makes a pruned or healed draft, as an ordinary checkpoint in the cache."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from intel_spec.export.base.cache import build_once, cache_entry, make_key
from intel_spec.export.conversion.checkpoint import save_checkpoint
from intel_spec.export.writing.corpus import Corpus, write_lessons
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import Json, ModelFolder, read_json
from intel_spec.progress import say, stage
from intel_spec.training.heal import heal
from intel_spec.training.inference import load_checkpoint
from intel_spec.training.lessons import Healing
from intel_spec.training.prune import drop_layers

_NOTES = "intel_spec_draft.json"


def prune(draft: Source, layers: list[int]) -> Source:
    def build(folder: Path) -> None:
        with stage(f"Cutting layers {', '.join(map(str, layers))}"):
            model = load_checkpoint(draft)
            drop_layers(model, layers)
            save_checkpoint(model, draft, folder)
        _complete(folder, {"dropped_layers": layers})

    entry = cache_entry("drafts", draft.name, make_key(draft.fingerprint(), layers))
    say(f"Its checkpoint is in {build_once(entry, build, _is_whole)}.")
    return _as_source(draft, entry)


def distil(draft: Source, corpus: Corpus, healing: Healing) -> tuple[Source, Json]:
    entry = cache_entry(
        "drafts", draft.name, make_key(draft.fingerprint(), corpus.key, asdict(healing))
    )

    def build(folder: Path, state: Path) -> Json:
        lessons = write_lessons(corpus, healing)
        with stage("Healing the draft"):
            model = load_checkpoint(draft)
            outcome = heal(model, lessons, healing, state)
            save_checkpoint(model, draft, folder)
        return outcome

    return train_once(draft, entry, build)


def train_once(
    draft: Source, entry: Path, build: Callable[[Path, Path], Json]
) -> tuple[Source, Json]:
    """`build` gets a folder for the checkpoint and a file for its state, and returns its notes."""
    state = entry.with_name(f"{entry.name}.healing")
    build_once(entry, lambda folder: _complete(folder, build(folder, state)), _is_whole)
    state.unlink(missing_ok=True)
    return _as_source(draft, entry), read_json(entry / _NOTES)


def _complete(folder: Path, notes: Json) -> None:
    (folder / _NOTES).write_text(json.dumps(notes), encoding="utf-8")


def _is_whole(entry: Path) -> bool:
    return (entry / _NOTES).is_file()


def _as_source(draft: Source, entry: Path) -> Source:
    return replace(draft, folder=ModelFolder(entry), revision=None, listing=None)
