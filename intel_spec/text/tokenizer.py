"""Loads a model's tokenizer, and turns what a user typed into a prompt."""

import functools
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from intel_spec.errors import ModelError, UsageError, summarize

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
# No one can type it, and no normalizer changes it.
_MARK = str(uuid.uuid4().int)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    cure = "Copy the model's tokenizer files there, or export it again."
    if not has_tokenizer(folder):
        raise ModelError(f"{folder} has no tokenizer. {cure}")
    # The class that a config names may rebuild the tokenizer against what tokenizer.json says.
    # Whisper's is needed, since it knows the timestamps.
    is_whole = (folder / "tokenizer.json").is_file() and not any(folder.glob("preprocessor*"))
    kind = PreTrainedTokenizerFast if is_whole else AutoTokenizer
    try:
        tokenizer = kind.from_pretrained(folder, trust_remote_code=trust_remote_code)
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
    mark = _MARK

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
    if not tokenizer.is_fast:
        ids: list[int] = []
        for piece in control.split(text):
            plain = piece.replace(mark, "")
            is_control = piece in controls
            ids += tokenizer.encode(plain, split_special_tokens=not is_control, **options)
        return ids
    # In one piece, since SentencePiece would put a space before each of several.
    aliased = _with_aliases(tokenizer)
    text = "".join(
        _alias(controls[piece]) if piece in controls else piece.replace(mark, "")
        for piece in control.split(text)
    )
    real = {aliased.token_to_id(_alias(token)): token for token in controls.values()}
    return [real.get(token, token) for token in aliased.encode(text, add_special_tokens=False).ids]


def turn_ends(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The tokens with which the tokenizer and its template end an assistant's turn."""
    ends = {tokenizer.eos_token_id} - {None}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]
    try:
        after = tokenizer.apply_chat_template(chat, tokenize=False).partition(_MARK)[2]
    except (TemplateError, TypeError, ValueError):
        return ends
    added = tokenizer.added_tokens_decoder.items()
    return ends | {
        n for n, each in added if each.special and after.lstrip().startswith(each.content)
    }


def _alias(token: int) -> str:
    return f"<{_MARK}:{token}>"


@functools.lru_cache(4)
def _with_aliases(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """A copy that takes control tokens for text, and knows each under an alias."""
    copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.encode_special_tokens = True
    for token, each in tokenizer.added_tokens_decoder.items():
        if each.special:
            flags = {name: getattr(each, name) for name in ("lstrip", "rstrip", "normalized")}
            copy.add_tokens([AddedToken(_alias(token), **flags)])
    return copy
