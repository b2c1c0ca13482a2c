"""Which files of a folder an export wrote, and whether they are still as it wrote them."""

import contextlib
import filecmp
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from intel_spec.environment import cache_root
from intel_spec.errors import GET_AGAIN, ModelError, UsageError
from intel_spec.models.storage.bundle import (
    ALL_GRAPHS,
    DRAFT_FOLDER,
    MANIFEST,
    OUTPUT_IDS,
    TEMPLATES_FOLDER,
    Json,
    ModelFolder,
    describe_bundle,
    file_sizes,
)

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "normalizer.json", "tekken.json", "qwen.tiktoken"),
    *("tokenizer.model", "tokenizer.model.v[0-9]", "tiktoken.model", "spiece.model"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json"),
    f"{TEMPLATES_FOLDER}/*.jinja",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_GRAPHS = (*ALL_GRAPHS, "openvino_tokenizer.xml", "openvino_detokenizer.xml")
_OPENVINO_FILES = (
    *(graph.removesuffix("xml") + suffix for graph in _GRAPHS for suffix in ("xml", "bin")),
    "openvino_config.json",
)
# What an export is taken to have written where no manifest lists it.
_USUAL_FILES = (
    *(*_OPENVINO_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES),
    *("config.json", GENERATION_CONFIG, OUTPUT_IDS),
)
_SHARD_INDEX = "model.safetensors.index.json"
CHECKPOINT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
_BINARY_SUFFIXES = (".bin", ".safetensors", ".model")


def names_in(folder: Path, patterns: Iterable[str]) -> set[str]:
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix() for file in files}


def copy_files(names: Iterable[str], source: Path, destination: Path) -> None:
    """Copies, since a link would let damage to a bundle reach the cache."""
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, destination / name)


def holds_checkpoint(folder: Path) -> bool:
    return bool(names_in(folder, CHECKPOINT_FILES))


def model_files(folder: ModelFolder) -> set[str]:
    """Names what goes with an exported model when it is copied."""
    listed = folder.record.get("checksums")
    if listed is None:
        foreign = names_in(folder.path, ["*.safetensors"] if folder.is_ir else [])
        return names_in(folder.path, ("*", *TOKENIZER_FILES)) - {MANIFEST} - foreign
    present = {name for name in (*listed, *folder.record["files"]) if (folder.path / name).exists()}
    return present | names_in(folder.path, (*_USUAL_FILES, "*.py"))


def exported_files(path: Path) -> set[str]:
    """Names the files in a folder that an export wrote. All others are their owner's."""
    try:
        bundle = describe_bundle(path)
        target, draft = bundle.target, bundle.draft
    except ModelError:  # a bundle with a damaged manifest is the likeliest to be exported again
        target, draft = ModelFolder(path), ModelFolder(path / DRAFT_FOLDER)
    names = _written_into(target)
    if not (names or target.record):
        return set()
    if draft and not draft.path.is_symlink():
        names |= {f"{DRAFT_FOLDER}/{name}" for name in _written_into(draft)}
    return {name for name in (*names, MANIFEST) if os.path.lexists(path / name)}


def listed_files(path: Path) -> set[str]:
    """Names the files that a folder's manifest lists, whether or not they are there."""
    bundle = describe_bundle(path)
    drafts = bundle.draft.record.get("checksums", ()) if bundle.draft else ()
    return {*bundle.target.record.get("checksums", ()), *(f"{DRAFT_FOLDER}/{n}" for n in drafts)}


def yield_to_owner(new: Path, destination: Path, replaceable: set[str]) -> None:
    """Takes out of a new bundle what its destination's owner has there under the same name.

    That is refused if the model would then run with another file than its own.
    """
    for part in ".", DRAFT_FOLDER:
        needed = names_in(new / part, (*_USUAL_FILES, "*.py", "*.safetensors", _SHARD_INDEX))
        for name in names_in(new / part, ("*", *TOKENIZER_FILES)):
            relative = Path(part, name).as_posix()
            ours, theirs = new / relative, destination / relative
            if relative in replaceable or not os.path.lexists(theirs):
                continue
            is_same = theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False)
            if name in needed and not (is_same and is_editable(name)):
                raise in_the_way(theirs)
            ours.unlink()


def in_the_way(file: Path) -> UsageError:
    return UsageError(
        f"{file} is in the way: the bundle needs that name, and no export wrote the file. "
        "Move it, or choose another folder."
    )


def describe_files(folder: Path) -> Json:
    """Makes the entries of a manifest that list the files of one model."""
    names = sorted(names_in(folder, ("*", *TOKENIZER_FILES)) - {MANIFEST})
    return {"files": file_sizes(folder), "checksums": {n: checksum(folder / n) for n in names}}


def checksum(file: Path) -> str:
    """Computes a SHA-256 that stays the same when Git changes a text file's line endings."""
    with file.open("rb") as handle:
        if file.suffix in _BINARY_SUFFIXES:
            return hashlib.file_digest(handle, "sha256").hexdigest()
        return hashlib.sha256(handle.read().replace(b"\r\n", b"\n")).hexdigest()


def is_editable(name: str) -> bool:
    """People edit configs and templates, so only a change to weights or a graph is damage."""
    return not name.endswith((*_BINARY_SUFFIXES, ".xml"))


def changed_files(folder: ModelFolder) -> list[Path]:
    """Reads every file that has a checksum, and returns those that are gone or differ."""
    try:
        return [
            folder.path / name
            for name, recorded in folder.record.get("checksums", {}).items()
            if not (folder.path / name).is_file() or checksum(folder.path / name) != recorded
        ]
    except OSError as error:
        raise ModelError(
            f"Cannot read {error.filename or folder.path}: {error.strerror}. Check its permissions."
        ) from None


def stamp(file: Path) -> tuple[str, int, int, int]:
    """Changes when a file is written or replaced, even by a tool that keeps its times."""
    status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def verify_weights(folder: ModelFolder) -> None:
    """Reads each file of weights once for each state that it is in.

    One that is missing, cut short or closed to us is left to the errors of loading.
    """
    for name, size in folder.record.get("files", {}).items():
        file, recorded = folder.path / name, folder.record.get("checksums", {}).get(name)
        if not recorded or file.suffix not in _BINARY_SUFFIXES:
            continue
        is_damaged = False
        with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
            state = hashlib.sha256(repr((stamp(file), recorded)).encode()).hexdigest()[:32]
            if (mark := cache_root() / "verified" / state).exists() or file.stat().st_size != size:
                continue
            if not (is_damaged := checksum(file) != recorded):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        if is_damaged:
            raise damaged([file])


def check_copy(original: ModelFolder, checksums: dict[str, str]) -> None:
    """New checksums must not vouch for weights that were damaged before they were copied."""
    for name, recorded in original.record.get("checksums", {}).items():
        if not is_editable(name) and checksums.get(name, recorded) != recorded:
            raise damaged([original.path / name])


def damaged(files: list[Path]) -> ModelError:
    return ModelError(
        f"{' and '.join(map(str, files))} {'is' if len(files) == 1 else 'are'} damaged: the "
        f"checksum in the manifest does not match. {GET_AGAIN}"
    )


def _written_into(folder: ModelFolder) -> set[str]:
    if "checksums" in folder.record:
        return set(folder.record["checksums"])
    if folder.record:
        index = [_SHARD_INDEX] if folder.has_safetensors else []
        return names_in(folder.path, (*_USUAL_FILES, *index)) | set(folder.record["files"])
    graphs = (folder.path / name for name in names_in(folder.path, ["openvino_*model.xml"]))
    if not any(each.stat().st_size and each.with_suffix(".bin").is_file() for each in graphs):
        return set()
    # An IR may have been exported into its checkpoint's folder, whose configs are the owner's.
    return names_in(folder.path, _OPENVINO_FILES if holds_checkpoint(folder.path) else _USUAL_FILES)
