"""Makes a draft of the model object that a caller passes as `assistant_model`."""

import contextlib
import hashlib
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from intel_spec.errors import IntelSpecError, UsageError
from intel_spec.export.conversion.checkpoint import save_model
from intel_spec.export.conversion.text_files import copy_tokenizer
from intel_spec.modeling.generation.settings import config_entries
from intel_spec.models.sources import Hub, Source, find_source
from intel_spec.models.storage.writing import writing
from intel_spec.runtime.opening.models import Models
from intel_spec.runtime.opening.pair import Pair
from intel_spec.runtime.request.speculation import FIXED_LOOKAHEAD
from intel_spec.text.byte_tokens import differing_ids
from intel_spec.text.loading import has_tokenizer, load_tokenizer
from intel_spec.text.pretrained import wrap
from intel_spec.text.tokenizer import Tokenizer


def assistant_settings(assistant: Any) -> dict[str, Any]:
    """transformers reads the lookahead from the assistant's own generation config."""
    entries = config_entries(getattr(assistant, "generation_config", None))
    return {name: entries[name] for name in FIXED_LOOKAHEAD if name in entries}


class Assistants:
    """This makes a draft of each assistant on its first use, and keeps what that learns."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._pairs: weakref.WeakKeyDictionary[Any, Pair] = weakref.WeakKeyDictionary()

    def pick(
        self, assistant: Any, tokenizers: tuple[Any, Any], settings: Mapping[str, Any]
    ) -> Pair:
        exit_layers = settings["assistant_early_exit"]
        if assistant is None:
            if tokenizers[1] is not None:
                raise UsageError("assistant_tokenizer needs an assistant_model. Drop it.")
            return self._models.pair_for(settings["speculate"], exit_layers)
        if exit_layers:
            raise UsageError("assistant_early_exit needs no assistant_model. Drop one.")
        if not hasattr(assistant, "save_pretrained"):
            raise UsageError(
                "assistant_model must be a loaded model. For a name, load with draft_model."
            )
        if assistant not in self._pairs:
            self._pairs[assistant] = _pair_with(assistant, tokenizers, self._models)
        return self._pairs[assistant]


def _pair_with(assistant: Any, tokenizers: Sequence[Any], models: Models) -> Pair:
    """It gets a runner of its own, so the object stays as it is and free for other uses.

    `tokenizers` are the target's and the assistant's, or None where the caller gave none.
    """
    trusted, target = models.trusted, models.pair().target
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        if hasattr(assistant, "draft_engine"):  # one of ours
            source = find_source(assistant.model_save_dir, trusted)
        else:
            source = _save(assistant, tokenizers[1], Path(name), trusted)
        draft = models.load_draft(source)
        ours = _tokenizer(tokenizers[0], models.folder.path, trusted)
        theirs = _tokenizer(tokenizers[1], source.folder.path, trusted)
    draft.limit_cache(target.prefixes.kept_tokens, bool(models.options.cache_size))
    if ours and theirs and differing_ids(ours, theirs):
        return Pair(target, draft, (ours, theirs))
    return Pair(target, draft)


def _tokenizer(given: Any, folder: Path, trusted: bool) -> Tokenizer | None:
    if given is not None:
        return wrap(given)
    return load_tokenizer(folder, trusted) if has_tokenizer(folder) else None


def _save(assistant: Any, tokenizer: Any, folder: Path, trusted: bool) -> Source:
    """What it is now, which may no longer be what it was loaded from."""
    name = getattr(assistant.config, "name_or_path", "")
    with writing(folder):
        save_model(assistant, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        elif name:
            with contextlib.suppress(IntelSpecError):  # it is then taken to share the target's
                origin = find_source(name, trusted, Hub(local_files_only=True))
                load_tokenizer(origin.folder.path, trusted)
                copy_tokenizer(origin, folder)
    source = replace(find_source(folder, trusted), name=name or "the assistant")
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
