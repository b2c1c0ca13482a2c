"""Gives a GGUF file a folder in the cache with its config and tokenizer, as other models have."""

import contextlib
import hashlib
import json
import math
import re
import tempfile
from pathlib import Path

from intel_spec.environment import cache_root, own_version
from intel_spec.errors import ModelError, summarize
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.storage.bundle import GGUF_POINTER, Json, ModelFolder, read_json
from intel_spec.models.storage.writing import writing

_ENDS = "eos", "eot", "eom"
_ENDING_TOKENS = "<|call|>", "<|return|>", "<turn|>"  # gpt-oss's and Gemma 4's, which have no role
_MOST_FLOATS = 1 << 25  # in one matrix


def folder_for(file: Path) -> ModelFolder:
    """Only the first start builds the tokenizer, which takes seconds."""
    name = hashlib.sha256(str(file.absolute()).encode(errors="replace")).hexdigest()[:16]
    folder = ModelFolder(
        cache_root() / "gguf" / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', file.stem)[:60]}-{name}"
    )
    with contextlib.suppress(ModelError, OSError, KeyError):
        if read_json(folder.path / GGUF_POINTER)["stamp"] == _stamp(folder.gguf_files):
            return folder
    try:
        files = _files(file.absolute())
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


def _is_heavy(name: str, shape: tuple[int, ...]) -> bool:
    """Quantized files keep routers and other small matrices as floats, and so can the executor."""
    is_integral = name.endswith(("embd.weight", "_exps.weight")) or name == "output.weight"
    return is_integral or math.prod(shape) > _MOST_FLOATS


def _files(file: Path) -> dict[str, str]:
    from intel_spec.models.gguf.config import config_of
    from intel_spec.models.gguf.file import FLOAT_TYPES, parts_of, read_gguf
    from intel_spec.models.gguf.tokenizer import tokenizer_of

    stamp = _stamp(parts := parts_of(file))
    metadata, tensors = read_gguf(parts)
    describe(config := config_of(metadata, tensors))
    try:
        tokenizer, tokenizer_config = tokenizer_of(metadata)
    except UndescribedError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise UndescribedError(f"its tokenizer does not load ({summarize(error)})") from error
    ids = {role: metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", *_ENDS)}
    named = [*(ids[role] for role in _ENDS), *map(tokenizer.token_to_id, _ENDING_TOKENS)]
    ends = list(dict.fromkeys(each for each in named if each is not None))
    has_floats = any(
        _is_heavy(name, t.shape) and t.kind in FLOAT_TYPES for name, t in tensors.items()
    )
    entries: Json = {
        "config.json": config,
        "generation_config.json": {"bos_token_id": ids["bos"], "eos_token_id": ends or None},
        "tokenizer_config.json": tokenizer_config,
        GGUF_POINTER: {"files": list(map(str, parts)), "stamp": stamp, "has_floats": has_floats},
    }
    return {"tokenizer.json": tokenizer.to_str()} | {k: json.dumps(v) for k, v in entries.items()}
