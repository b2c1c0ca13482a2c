"""Gives a GGUF file a folder in the cache with its config and tokenizer, as other models have."""

import contextlib
import hashlib
import json
import logging
import math
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from intel_spec.environment import cache_root, own_version
from intel_spec.errors import ModelError
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.storage.bundle import GGUF_POINTER, Json, ModelFolder, read_json
from intel_spec.models.storage.writing import writing

if TYPE_CHECKING:
    from intel_spec.models.gguf.architectures import Tensors

logger = logging.getLogger(__name__)

_MOST_FLOATS = 1 << 25  # in one matrix


def folder_for(file: Path, projector: Path | None = None) -> ModelFolder:
    """Only the first start builds the tokenizer. Without a `projector`, one beside it is taken."""
    beside = (each for each in file.parent.glob("*.gguf") if "mmproj" in each.name.lower())
    projectors = [each.absolute() for each in ([projector] if projector else sorted(beside))]
    folder = _cached_folder(file, projectors)
    if keys := read_json(folder.path / GGUF_POINTER).get("unused_keys"):
        shown = ", ".join(key[:100] for key in keys[:20])
        logger.warning(
            "%s runs without these keys, which intel-spec cannot honour: %s.", file, shown
        )
    return folder


def _cached_folder(file: Path, projectors: list[Path]) -> ModelFolder:
    name = hashlib.sha256(str(file.absolute()).encode(errors="replace")).hexdigest()[:16]
    folder = ModelFolder(
        cache_root() / "gguf" / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', file.stem)[:60]}-{name}"
    )
    with contextlib.suppress(ModelError, OSError, KeyError):
        pointer = read_json(folder.path / GGUF_POINTER)
        sees_the_same = pointer.get("projectors") in (None, _stamp_projectors(projectors))
        if sees_the_same and pointer["stamp"] == _stamp(folder.gguf_files):
            return folder
    try:
        files = _files(file.absolute(), projectors)
    except UndescribedError as reason:
        raise ModelError(f"intel-spec cannot run {file}: {reason}. Use its checkpoint.") from None
    with writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.path.parent) as work:
            for each, text in files.items():  # the pointer comes last, and says that all is there
                Path(work, each).write_text(text, encoding="utf-8")
                Path(work, each).replace(folder.path / each)
    return ModelFolder(folder.path)


def _stamp(parts: list[Path]) -> list[object]:
    return [own_version(), *([each.stat().st_size, each.stat().st_mtime_ns] for each in parts)]


def _stamp_projectors(files: list[Path]) -> Json:
    return {str(each): _stamp([each]) for each in files if each.is_file()}


def _is_heavy(name: str, shape: tuple[int, ...]) -> bool:
    """Quantized files keep routers and other small matrices as floats, and so can the executor."""
    is_integral = name.endswith(("embd.weight", "_exps.weight")) or name == "output.weight"
    return is_integral or math.prod(shape) > _MOST_FLOATS


def files_of(metadata: Json, tensors: "Tensors") -> dict[str, str]:
    """Gives the texts of the configs and the tokenizer by their names, and touches no disk."""
    from intel_spec.models.gguf.config import config_of
    from intel_spec.models.gguf.sampling import sampling_of
    from intel_spec.models.gguf.tokenizer import Vocabulary

    describe(config := config_of(metadata, tensors))
    vocabulary = Vocabulary(metadata)
    entries = {
        "config.json": config,
        "generation_config.json": vocabulary.token_ids() | sampling_of(metadata)[0],
        "tokenizer.json": vocabulary.tokenizer(),
        "tokenizer_config.json": vocabulary.tokenizer_config(),
    }
    return {name: json.dumps(each, ensure_ascii=False) for name, each in entries.items()}


def _files(file: Path, projectors: list[Path]) -> dict[str, str]:
    from intel_spec.models.gguf.file import FLOAT_TYPES, parts_of, read_gguf
    from intel_spec.models.gguf.keys import foreign_keys
    from intel_spec.models.gguf.projector import can_see, choose_projector
    from intel_spec.models.gguf.sampling import sampling_of

    stamp, others = _stamp(parts := parts_of(file)), _stamp_projectors(projectors)
    metadata, tensors = read_gguf(parts)
    files = files_of(metadata, tensors)
    has_floats = any(
        _is_heavy(name, t.shape) and t.kind in FLOAT_TYPES for name, t in tensors.items()
    )
    pointer: Json = {"files": list(map(str, parts)), "stamp": stamp, "has_floats": has_floats}
    pointer["unused_keys"] = sampling_of(metadata)[1] + foreign_keys(metadata)
    if can_see(metadata):
        pointer["projectors"] = others
    try:
        projector = choose_projector(file, metadata, json.loads(files["config.json"]), projectors)
    except UndescribedError as reason:
        pointer["blindness"] = str(reason)
    else:
        pointer["projector"] = str(projector.file)
        files["config.json"] = json.dumps(projector.config)
        files["preprocessor_config.json"] = json.dumps(projector.preprocessor)
    return files | {GGUF_POINTER: json.dumps(pointer)}
