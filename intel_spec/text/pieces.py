"""The bytes that each token stands for."""

import re
from typing import Any

# Byte-level BPE spells the printable bytes as themselves, and numbers the others from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Pieces:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._added = {token: each.content for token, each in added.items()}
        self.controls = {token for token, each in added.items() if each.special}
        backend = getattr(tokenizer, "backend_tokenizer", None)
        decoder = backend.decoder.__getstate__() if backend and backend.decoder else b""
        self._is_byte_level = b"ByteLevel" in decoder or "Ġthe" in tokenizer.get_vocab()
        self._anchor = tokenizer.encode("a", add_special_tokens=False)

    def __call__(self, token: int, starts_text: bool = False) -> bytes:
        """SentencePiece drops the space of the token that starts a text."""
        name = self._tokenizer.convert_ids_to_tokens(token) or ""
        if found := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(found[1])
        if self._is_byte_level:
            is_mapped = token not in self._added and _BYTE_OF.keys() >= set(name)
            return bytes(map(_BYTE_OF.__getitem__, name)) if is_mapped else name.encode()
        before = [] if starts_text else self._anchor
        return self._decode([*before, token])[len(self._decode(before)) :].encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
