"""Reads a model's tokenizer files. Only one without a tokenizer.json needs transformers."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from intel_spec.errors import ModelError, summarize
from intel_spec.options import check_depth
from intel_spec.text.template import template_of
from intel_spec.text.tokenizer import FastTokenizer, Tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_EXTRA_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CURE = "Copy the model's tokenizer files there, or export it again."


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    """tokenizer.json means what it says, whichever class its config names."""
    with reading_tokenizer(folder):
        if not (folder / "tokenizer.json").is_file():
            from intel_spec.text.pretrained import load_pretrained, wrap

            return wrap(load_pretrained(folder, trust_remote_code))
        text = (folder / "tokenizer.json").read_text(encoding="utf-8-sig")
        backend, config = tokenizers.Tokenizer.from_str(text), _read_config(folder)
        roles = _add_named_tokens(backend, config)
        roles = _roles_by_id(backend, _read(folder / "config.json"), config) | roles
        templates = _read_templates(folder) or config.get("chat_template")
        # A processor keeps its template in a file of its own.
        templates = templates or _read(folder / "chat_template.json").get("chat_template")
        template = template_of(templates, roles, config.get("default_messages") or ())
        return FastTokenizer(backend, roles, template)


@contextlib.contextmanager
def reading_tokenizer(folder: Path) -> Iterator[None]:
    if not has_tokenizer(folder):
        raise ModelError(f"{folder} has no tokenizer. {_CURE}")
    try:
        yield
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ModelError(
            f"The tokenizer in {folder} does not load ({summarize(error)}). {_CURE}"
        ) from error


def _read(file: Path) -> dict[str, Any]:
    try:
        entries = dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    check_depth(entries, file.name)
    return entries


def _read_config(folder: Path) -> dict[str, Any]:
    """Older checkpoints name their control tokens in a file of its own."""
    config = _read(folder / "tokenizer_config.json")
    is_older = "added_tokens_decoder" not in config
    return config | _read(folder / "special_tokens_map.json") if is_older else config


def _read_templates(folder: Path) -> dict[str, str]:
    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    return {name: f.read_text(encoding="utf-8-sig") for name, f in files.items() if f.is_file()}


def _add_named_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    """Adds the tokens that only the config knows, and returns those that it gives a role."""
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda e: int(e[0]))
    known = set(map(repr, backend.get_added_tokens_decoder().values()))
    added = [_as_token(entry) for _, entry in listed]
    backend.add_tokens([each for each in added if repr(each) not in known])

    roles = {name: each for name, each in config.items() if name.endswith("_token")}
    others: list[AddedToken] = []
    for extra in filter(None, map(config.get, _EXTRA_LISTS)):
        if isinstance(extra, dict):
            roles |= extra
        else:
            others += map(_as_token, extra)
    named = {name: _as_token(each) for name, each in roles.items() if isinstance(each, str | dict)}
    known = {each.content for each in backend.get_added_tokens_decoder().values()}
    new = [each for each in (*named.values(), *others) if each.content not in known]
    backend.add_special_tokens(new)
    return {name: each.content for name, each in named.items()}


def _as_token(entry: str | dict[str, Any]) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})


def _roles_by_id(
    backend: tokenizers.Tokenizer, model: dict[str, Any], config: dict[str, Any]
) -> dict[str, str]:
    """GPT-2's files leave these to its class in transformers, but the model's config has them."""
    added = backend.get_added_tokens_decoder()
    ids = {role: model.get(f"{role}_id") for role in ("bos_token", "eos_token")}
    return {
        role: added[token].content
        for role, token in ids.items()
        if role not in config and isinstance(token, int) and token in added
    }
