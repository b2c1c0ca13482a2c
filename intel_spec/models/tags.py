"""Chooses among the GGUF files of a repository, by a tag such as Q4_K_M, as llama.cpp does."""

import posixpath
import re
from collections.abc import Iterable

_DEFAULT_TAGS = "Q4_K_M", "Q8_0"
_PROJECTOR = "mmproj"
_SIDE_FILES = _PROJECTOR, "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"
_PROJECTOR_TYPES = "F16", "BF16", "Q8_0", "F32"  # in order of preference
_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


def choose_model(files: Iterable[str], tag: str | None) -> str | None:
    """A tag may also be a file's name. Of a split file, it gives the first part that is listed."""
    files = sorted(files)
    if tag and tag.lower().endswith(".gguf"):
        named = [each for each in files if f"/{each}".lower().endswith(f"/{tag}".lower())]
        return min(named, key=lambda each: (each != tag, len(each)), default=None)
    models = list_models(files)
    if tag:  # a model's own name may hold a word such as imatrix
        return _tagged(models, tag) or _tagged([f for f in files if not _is_projector(f)], tag)
    return next(filter(None, (*(_tagged(models, each) for each in _DEFAULT_TAGS), *models)), None)


def list_models(files: Iterable[str]) -> list[str]:
    """Lists each once, by its first part."""
    models: dict[str, str] = {}
    for file in sorted(files):
        if not any(word in posixpath.basename(file) for word in _SIDE_FILES):
            models.setdefault(_PART.sub("", file), file)
    return list(models.values())


def all_parts(files: Iterable[str], model: str) -> list[str]:
    return sorted(each for each in files if _PART.sub("", each) == _PART.sub("", model))


def choose_projector(files: Iterable[str], model: str) -> str | None:
    """It lies beside the model, or else in the nearest folder above."""

    def rank(file: str) -> tuple[object, ...]:
        return -file.count("/"), *(not _tagged([file], each) for each in _PROJECTOR_TYPES), file

    above = (f for f in files if model.startswith(posixpath.join(posixpath.dirname(f), "")))
    return min(filter(_is_projector, above), key=rank, default=None)


def _is_projector(file: str) -> bool:
    return _PROJECTOR in posixpath.basename(file)


def _tagged(files: list[str], tag: str) -> str | None:
    """A name that ends in the tag wins over a variant such as model-Q4_K_M-abliterated."""
    ending = re.compile(rf"[-._]{re.escape(tag)}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    shortest = min(filter(ending.search, files), key=len, default=None)
    return shortest or next(filter(word.search, files), None)
