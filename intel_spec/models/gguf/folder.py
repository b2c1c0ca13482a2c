"""Gives a GGUF file a folder in the cache with its config and tokenizer, as other models have."""

import contextlib
import hashlib
import json
import logging
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from intel_spec.environment import cache_root, own_version
from intel_spec.errors import ModelError
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.storage.bundle import GGUF_POINTER, Json, ModelFolder, read_json
from intel_spec.models.storage.recency import mark_used
from intel_spec.models.storage.room import made_where_possible
from intel_spec.models.storage.writing import writing

if TYPE_CHECKING:
    from intel_spec.models.gguf.architectures import Tensors

logger = logging.getLogger(__name__)

# It changes the folder's files, which it takes by their names. Its repr tells it from another.
Amendment = Callable[[dict[str, str]], dict[str, str]]


def folder_for(
    file: Path, projector: Path | None = None, amend: Amendment | None = None
) -> ModelFolder:
    """Only the first start builds the tokenizer. Without a `projector`, one beside it is taken."""
    beside = (each for each in file.parent.glob("*.gguf") if "mmproj" in each.name.lower())
    projectors = [each.absolute() for each in ([projector] if projector else sorted(beside))]
    folder = _cached_folder(file, projectors, amend)
    if keys := read_json(folder.path / GGUF_POINTER).get("unused_keys"):
        shown = ", ".join(key[:100] for key in keys[:20])
        logger.warning(
            "%s runs without these keys, which intel-spec cannot honour: %s.", file, shown
        )
    return folder


def takes_projector(folder: ModelFolder) -> bool:
    """Whether the model has none, and could see with one."""
    return not folder.projector and "projectors" in read_json(folder.path / GGUF_POINTER)


def preview_files(sizes: dict[Path, int], metadata: Json, tensors: "Tensors") -> dict[str, str]:
    """Gives the folder's files for a model of which only the header is here."""
    with _refusing(next(iter(sizes))):
        return files_of(metadata, tensors) | {GGUF_POINTER: json.dumps(_pointer(sizes, tensors))}


def _cached_folder(file: Path, projectors: list[Path], amend: Amendment | None) -> ModelFolder:
    key = hashlib.sha256(ascii((str(file.absolute()), amend)).encode()).hexdigest()[:16]
    name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', file.stem)[:60]}-{key}"
    folder = ModelFolder(cache_root() / "gguf" / name)
    with contextlib.suppress(ModelError, OSError, KeyError):
        pointer = read_json(folder.path / GGUF_POINTER)
        sees_the_same = pointer.get("projectors") in (None, _stamp_projectors(projectors))
        if sees_the_same and pointer["stamp"] == _stamp(folder.gguf_files):
            mark_used(folder.path)
            return folder
    with _refusing(file):
        files = _files(file.absolute(), projectors)
    files = amend(files) if amend else files
    what, size = f"the config and the tokenizer of {file.name}", sum(map(len, files.values()))
    return made_where_possible(what, "gguf", size, partial(_write, name, files))


@contextlib.contextmanager
def _refusing(file: Path) -> Iterator[None]:
    try:
        yield
    except UndescribedError as reason:
        raise ModelError(f"intel-spec cannot run {file}: {reason}. Use its checkpoint.") from None


def _write(name: str, files: dict[str, str]) -> ModelFolder:
    with writing(folder := cache_root() / "gguf" / name):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            for each, text in files.items():  # the pointer comes last, and says that all is there
                Path(work, each).write_text(text, encoding="utf-8")
                Path(work, each).replace(folder / each)
    return ModelFolder(folder)


def _stamp(parts: list[Path]) -> list[object]:
    return [own_version(), *([each.stat().st_size, each.stat().st_mtime_ns] for each in parts)]


def _stamp_projectors(files: list[Path]) -> Json:
    return {str(each): _stamp([each]) for each in files if each.is_file()}


def files_of(metadata: Json, tensors: "Tensors") -> dict[str, str]:
    """Gives the texts of the configs and the tokenizer by their names, and touches no disk."""
    from intel_spec.models.gguf.config import config_of
    from intel_spec.models.gguf.rotations import read_rotations
    from intel_spec.models.gguf.sampling import sampling_of
    from intel_spec.models.gguf.tokenizer import Vocabulary

    describe(config := config_of(metadata, tensors))
    read_rotations(metadata, tensors)
    vocabulary = Vocabulary(metadata)
    entries = {
        "config.json": config,
        "generation_config.json": vocabulary.token_ids() | sampling_of(metadata)[0],
        "tokenizer.json": vocabulary.tokenizer(),
        "tokenizer_config.json": vocabulary.tokenizer_config(),
    }
    return {name: json.dumps(each, ensure_ascii=False) for name, each in entries.items()}


def _pointer(sizes: dict[Path, int], tensors: "Tensors") -> Json:
    weights = sum(math.prod(each.shape) for each in tensors.values())
    floats = sum(math.prod(t.shape) for t in tensors.values() if t.kind in ("F32", "F16", "BF16"))
    has_floats = 10 * floats > 9 * weights
    return {"files": list(map(str, sizes)), "bytes": sum(sizes.values()), "has_floats": has_floats}


def _files(file: Path, projectors: list[Path]) -> dict[str, str]:
    from intel_spec.models.gguf.file import parts_of, read_gguf
    from intel_spec.models.gguf.keys import foreign_keys
    from intel_spec.models.gguf.projector import can_see, choose_projector
    from intel_spec.models.gguf.sampling import sampling_of

    stamp, others = _stamp(parts := parts_of(file)), _stamp_projectors(projectors)
    metadata, tensors = read_gguf(parts)
    files = files_of(metadata, tensors)
    pointer = _pointer({each: each.stat().st_size for each in parts}, tensors) | {"stamp": stamp}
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
