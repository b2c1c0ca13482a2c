"""Tokenizers of transformers: a caller's own, and those that have no tokenizer.json."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from intel_spec.text.template import template_of
from intel_spec.text.tokenizer import FastTokenizer, Tokenizer


def load_pretrained(folder: Path, trust_remote_code: bool, by_class: bool = False) -> Any:
    """The class that a config names may rebuild the tokenizer against what tokenizer.json says."""
    is_whole = (folder / "tokenizer.json").is_file() and not by_class
    kind = PreTrainedTokenizerFast if is_whole else AutoTokenizer
    tokenizer = kind.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # Without its vocabulary file, transformers builds a tokenizer of the control tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError("it has no vocabulary")
    return tokenizer


def wrap(pretrained: Any) -> Tokenizer:
    """Leaves the given tokenizer as it is."""
    roles = {k: v for k, v in pretrained.special_tokens_map.items() if isinstance(v, str)}
    template = template_of(pretrained.chat_template, roles)
    if backend := getattr(pretrained, "backend_tokenizer", None):
        return FastTokenizer(tokenizers.Tokenizer.from_str(backend.to_str()), roles, template)
    return _SlowTokenizer(pretrained, roles, template)


class _SlowTokenizer(Tokenizer):
    def __init__(self, pretrained: Any, *others: Any) -> None:
        self._pretrained, self._ids = pretrained, dict(pretrained.get_vocab())
        self._names = {token: name for name, token in self._ids.items()}
        super().__init__(pretrained.added_tokens_decoder, *others)
        named = set(pretrained.all_special_ids)
        self.controls |= {token: name for name, token in self.added.items() if token in named}

    def _encode(self, text: str, adds_controls: bool) -> list[int]:
        return list(self._pretrained.encode(text, add_special_tokens=adds_controls, verbose=False))

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        split = functools.partial(self._pretrained.tokenize, split_special_tokens=True)
        to_ids = self._pretrained.convert_tokens_to_ids
        encoded = (to_ids(split(part)) if isinstance(part, str) else [part] for part in parts)
        return [token for tokens in encoded for token in tokens]

    def decode(self, tokens: Sequence[int], shows_controls: bool = False) -> str:
        known = [token for token in tokens if token in self._names]
        options = {"skip_special_tokens": not shows_controls, "clean_up_tokenization_spaces": False}
        return str(self._pretrained.decode(known, **options))

    def vocabulary(self) -> dict[str, int]:
        return self._ids

    def id_of(self, name: str) -> int | None:
        return self._ids.get(name)

    def name_of(self, token: int) -> str:
        name = self._names.get(token, "")
        return name if isinstance(name, str) else ""  # tiktoken's are bytes, which decode spells
