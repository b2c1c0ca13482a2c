"""Loads a model's tokenizer, and turns what a user typed into a prompt."""

import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from intel_spec.errors import ModelError, UsageError, summarize

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    cure = "Copy the model's tokenizer files there, or export it again."
    if not has_tokenizer(folder):
        raise ModelError(f"{folder} has no tokenizer. {cure}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ModelError(
            f"The tokenizer in {folder} does not load ({summarize(error)}). {cure}"
        ) from error
    # Without its vocabulary file, transformers builds a tokenizer of the special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ModelError(f"The tokenizer in {folder} has no vocabulary. {cure}")
    return tokenizer


def encode_prompt(tokenizer: PreTrainedTokenizerBase, text: str, raw: bool = False) -> list[int]:
    """As a user's turn where the model has a chat template, and as it stands otherwise."""
    if raw or not tokenizer.chat_template:
        return list(tokenizer.encode(text, verbose=False))
    return encode_chat(tokenizer, [{"role": "user", "content": text}])


def encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any] | None = None,
) -> list[int]:
    """Applies the chat template. A control token that was typed in a message stays text."""
    controls = {
        token.content: token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special
    }
    longest_first = sorted(controls, key=len, reverse=True)
    control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
    # A mark inside each typed control token tells it from the template's own.
    mark = uuid.uuid4().hex

    def marked(value: Any) -> Any:
        if isinstance(value, str):
            return control.sub(lambda found: found[0][0] + mark + found[0][1:], value)
        if isinstance(value, Mapping):
            return {marked(key): marked(each) for key, each in value.items()}
        return list(map(marked, value)) if isinstance(value, list | tuple) else value

    try:
        text = tokenizer.apply_chat_template(
            marked(messages), tokenize=False, add_generation_prompt=True, **marked(variables or {})
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise UsageError(
            f"The model's chat template refuses it ({summarize(error)}). Correct the messages."
        ) from None
    options = {"add_special_tokens": False, "verbose": False}
    if mark not in text:
        return list(tokenizer.encode(text, **options))
    ids: list[int] = []
    for piece in control.split(text):
        if piece in controls:
            ids.append(controls[piece])
        else:
            ids += tokenizer.encode(piece.replace(mark, ""), split_special_tokens=True, **options)
    return ids
