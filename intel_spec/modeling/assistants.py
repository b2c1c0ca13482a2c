"""Makes a draft of the model object that a caller passes as `assistant_model`."""

import contextlib
import hashlib
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from intel_spec.backends.loaded import LoadedModel
from intel_spec.errors import IntelSpecError
from intel_spec.export.conversion.checkpoint import save_model
from intel_spec.export.conversion.text_files import copy_tokenizer
from intel_spec.modeling.generation.keywords import LOOKAHEAD_KEYWORDS
from intel_spec.modeling.generation.settings import config_entries
from intel_spec.modeling.loading import Prepared, Selection
from intel_spec.modeling.pair import Pair
from intel_spec.models.sources import Hub, Source, find_source
from intel_spec.models.writing import writing
from intel_spec.text.byte_tokens import differing_ids
from intel_spec.text.tokenizer import has_tokenizer, load_tokenizer


def assistant_settings(assistant: Any) -> dict[str, Any]:
    """transformers reads the lookahead from the assistant's own generation config."""
    entries = config_entries(getattr(assistant, "generation_config", None))
    return {name: entries[name] for name in LOOKAHEAD_KEYWORDS if name in entries}


def pair_with(
    assistant: Any,
    tokenizers: Sequence[Any],
    selection: Selection,
    prepared: Prepared,
    target: LoadedModel,
) -> Pair:
    """It gets a runner of its own, so the object stays as it is and free for other uses.

    `tokenizers` are the target's and the assistant's, or None where the caller gave none.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        if hasattr(assistant, "draft_engine"):  # one of ours
            source = find_source(assistant.model_save_dir, selection.trusted)
        else:
            source = _save(assistant, tokenizers[1], Path(name), selection)
        draft = selection.load_draft(source, prepared)
        ours, theirs = (
            load_tokenizer(path, selection.trusted)
            if given is None and has_tokenizer(path)
            else given
            for given, path in zip(
                tokenizers, (target.folder.path, source.folder.path), strict=True
            )
        )
    draft.limit_cache(target.prefixes.kept_tokens, bool(selection.asked.cache_size))
    differ = ours is not None and theirs is not None and differing_ids(ours, theirs)
    return Pair(target, draft, (ours, theirs) if differ else ())


def _save(assistant: Any, tokenizer: Any, folder: Path, selection: Selection) -> Source:
    """What it is now, which may no longer be what it was loaded from."""
    name = getattr(assistant.config, "name_or_path", "")
    with writing(folder):
        save_model(assistant, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        elif name:
            with contextlib.suppress(IntelSpecError):  # it is then taken to share the target's
                origin = find_source(name, selection.trusted, Hub(local_files_only=True))
                load_tokenizer(origin.folder.path, selection.trusted)
                copy_tokenizer(origin, folder)
    source = replace(find_source(folder, selection.trusted), name=name or "the assistant")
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
