"""Makes a draft of the model object that a caller passes as `assistant_model`."""

import contextlib
import copy
import hashlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from intel_spec.backends.loaded import LoadedModel
from intel_spec.errors import IntelSpecError
from intel_spec.export.sources import Hub, Source, find_source
from intel_spec.modeling.loading import Choice, Prepared
from intel_spec.modeling.settings import LOOKAHEAD_KEYWORDS, config_entries
from intel_spec.text.tokenizer import load_tokenizer


def assistant_settings(assistant: Any) -> dict[str, Any]:
    """transformers reads the lookahead from the assistant's own generation config."""
    entries = config_entries(getattr(assistant, "generation_config", None))
    return {name: entries[name] for name in LOOKAHEAD_KEYWORDS if name in entries}


def load_assistant(assistant: Any, tokenizer: Any, choice: Choice, target: Prepared) -> LoadedModel:
    """It gets a runner of its own, so the object stays as it is and free for other uses."""
    if hasattr(assistant, "draft_engine"):  # one of ours
        return choice.load_draft(find_source(assistant.model_save_dir, choice.trusted), target)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        return choice.load_draft(_save(assistant, tokenizer, Path(name), choice), target)


def _save(assistant: Any, tokenizer: Any, folder: Path, choice: Choice) -> Source:
    """What it is now, which may no longer be what it was loaded from."""
    name = getattr(assistant.config, "name_or_path", "")
    double = copy.copy(assistant)  # saving writes to the configs
    for config in "config", "generation_config":
        setattr(double, config, copy.deepcopy(getattr(assistant, config)))
    double.save_pretrained(folder)
    if tokenizer is None and name:
        with contextlib.suppress(IntelSpecError):  # it is then taken to share the target's
            origin = find_source(name, choice.trusted, Hub(local_files_only=True))
            tokenizer = load_tokenizer(origin.folder.path, choice.trusted)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    source = replace(find_source(folder, choice.trusted), name=name or "the assistant")
    return (
        replace(source, digest=_digest(folder))
        if isinstance(assistant, torch.nn.Module)
        else source
    )


def _digest(folder: Path) -> str:
    """So that a later run finds its export in the cache."""
    digests = []
    for file in sorted(folder.glob("*.*")):
        with file.open("rb") as handle:
            digests.append(hashlib.file_digest(handle, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()
