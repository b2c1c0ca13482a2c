"""Turns text and chats into tokens, and tokens into bytes."""

import abc
import functools
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from intel_spec.errors import UsageError
from intel_spec.text.template import ChatTemplate, Message

# No one can type it, and no normalizer changes it.
_MARK = str(uuid.uuid4().int)
# Byte-level BPE spells the printable bytes as themselves, and numbers the others from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer(abc.ABC):
    """A tokenizer serves any thread. Its control tokens are those that the files call special."""

    def __init__(
        self, added: Mapping[int, Any], roles: Mapping[str, str], template: ChatTemplate | None
    ) -> None:
        """`added` holds the AddedToken of each id, and `roles` names tokens such as eos_token."""
        self.template = template
        self.added = {each.content: token for token, each in added.items()}
        self.controls = {token: each.content for token, each in added.items() if each.special}
        self.bos, self.eos, self.unknown = (
            self.id_of(roles[role]) if role in roles else None
            for role in ("bos_token", "eos_token", "unk_token")
        )

    def encode(self, text: str, starts_text: bool = True) -> list[int]:
        """Control tokens count. A text's start gets what the model expects, unless it has that."""
        tokens = self._encode(text, starts_text)
        return tokens[1:] if starts_text and tokens[:2] == self._doubled_start else tokens

    @abc.abstractmethod
    def _encode(self, text: str, adds_controls: bool) -> list[int]: ...

    @abc.abstractmethod
    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """Encodes texts, in which control tokens stay text, with control tokens between them."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int], shows_controls: bool = False) -> str: ...

    @abc.abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abc.abstractmethod
    def id_of(self, name: str) -> int | None: ...

    @abc.abstractmethod
    def name_of(self, token: int) -> str: ...

    def piece(self, token: int, starts_text: bool = False) -> bytes:
        """Gives the bytes of a token. SentencePiece drops the space of one that starts a text."""
        name = self.name_of(token)
        if found := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(found[1])
        if self._is_byte_level:
            is_mapped = name not in self.added and _BYTE_OF.keys() >= set(name)
            return bytes(map(_BYTE_OF.__getitem__, name)) if is_mapped else name.encode()
        before = [] if starts_text else self._anchor
        return self.decode([*before, token], True)[len(self.decode(before, True)) :].encode()

    def encode_turn(self, text: str) -> list[int]:
        """Encodes a user's turn if the model has a chat template, and else the text as it is."""
        chat = [{"role": "user", "content": text}]
        return self.encode_chat(chat) if self.template else self.encode(text)

    def encode_chat(self, messages: Sequence[Message], /, **variables: Any) -> list[int]:
        """Applies the chat template. A control token that was typed in a message stays text."""
        marked = self.marked(variables) | {"add_generation_prompt": True}
        return self.encode_marked(self.require_template().render(self.marked(messages), **marked))

    def require_template(self) -> ChatTemplate:
        if not self.template:
            raise UsageError("This model has no chat template. Give it plain text to continue.")
        return self.template

    def encode_marked(self, text: str) -> list[int]:
        """Encodes what a template has made of `marked` values."""
        if _MARK not in text:
            return self.encode(text, starts_text=False)
        parts = enumerate(self._control_pattern.split(text))
        return self.encode_parts(
            [self.added[part] if n % 2 else part.replace(_MARK, "") for n, part in parts]
        )

    @functools.cached_property
    def turn_ends(self) -> frozenset[int]:
        """Holds the tokens with which the tokenizer and its template end an assistant's turn."""
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]
        try:
            after = self.template.render(chat).partition(_MARK)[2].lstrip() if self.template else ""
        except UsageError:
            after = ""
        ends = [token for token, name in self.controls.items() if after.startswith(name)]
        return frozenset(ends if self.eos is None else [*ends, self.eos])

    @functools.cached_property
    def between_turns(self) -> list[int]:
        """Lists the control tokens that the template puts between an answer and a user's turn."""
        turns = ("user", "Hi"), ("assistant", _MARK), ("user", _MARK)
        chat = [{"role": role, "content": content} for role, content in turns]
        try:
            text = self.template.render(chat) if self.template else ""
        except UsageError:
            return []
        between = text.partition(_MARK)[2].rpartition(_MARK)[0]
        return [self.added[name] for name in self._control_pattern.findall(between)]

    def marked(self, value: Any) -> Any:
        """A mark inside each typed control token tells it from the template's own."""
        if isinstance(value, str):
            return self._control_pattern.sub(
                lambda found: found[0][0] + _MARK + found[0][1:], value
            )
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(each) for key, each in value.items()}
        return list(map(self.marked, value)) if isinstance(value, list | tuple) else value

    @functools.cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.controls.values(), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        return self.id_of("Ġthe") is not None

    @functools.cached_property
    def _doubled_start(self) -> list[int] | None:
        first = self._encode("a", adds_controls=True)[:1]
        is_added = first != self._encode("a", adds_controls=False)[:1]
        return [*first, *first] if is_added else None

    @functools.cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a", starts_text=False)


class FastTokenizer(Tokenizer):
    """This tokenizer runs on the tokenizers library, and owns the `backend` that it is given."""

    def __init__(
        self, backend: tokenizers.Tokenizer, roles: Mapping[str, str], template: ChatTemplate | None
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        super().__init__(backend.get_added_tokens_decoder(), roles, template)

    def _encode(self, text: str, adds_controls: bool) -> list[int]:
        return _encode(self.backend, text, adds_controls)

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        # In one piece, since SentencePiece would put a space before each of several.
        text = "".join(part if isinstance(part, str) else _alias(part) for part in parts)
        real = {self._aliased.token_to_id(_alias(token)): token for token in self.controls}
        return [real.get(token, token) for token in _encode(self._aliased, text, False)]

    def decode(self, tokens: Sequence[int], shows_controls: bool = False) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=not shows_controls))

    def vocabulary(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    def id_of(self, name: str) -> int | None:
        token: int | None = self.backend.token_to_id(name)
        return token

    def name_of(self, token: int) -> str:
        return self.backend.id_to_token(token) or ""

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        decoder = self.backend.decoder.__getstate__() if self.backend.decoder else b""
        return b"ByteLevel" in decoder or self.id_of("Ġthe") is not None

    @functools.cached_property
    def _aliased(self) -> tokenizers.Tokenizer:
        """This copy takes control tokens for text, and knows each under an alias."""
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        copy.encode_special_tokens = True
        aliases = [
            tokenizers.AddedToken(
                _alias(token), lstrip=each.lstrip, rstrip=each.rstrip, normalized=each.normalized
            )
            for token, each in self.backend.get_added_tokens_decoder().items()
            if each.special
        ]
        copy.add_tokens(aliases)
        return copy


def _alias(token: int) -> str:
    return f"<{_MARK}:{token}>"


def _encode(backend: tokenizers.Tokenizer, text: str, adds_controls: bool) -> list[int]:
    """Only a batch lets other threads run meanwhile."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("The text holds half of a character. Pass valid Unicode.") from None
    return list(backend.encode_batch_fast([text], add_special_tokens=adds_controls)[0].ids)
