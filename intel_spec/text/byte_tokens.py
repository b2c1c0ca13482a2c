"""A vocabulary as bytes, in which any two tokenizers can be compared."""

import bisect
import codecs
import json
import re
from typing import Any

# Byte-level BPE spells the printable bytes as themselves, and numbers the others from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# SentencePiece puts a space before a text. After a line break, it spells the text as it is.
_ANCHOR = "\n"


class ByteVocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.pieces = _read_pieces(tokenizer)
        # Of two spellings, such as "a" and <0x61>, the tokenizer uses the later.
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.starts_with_bos = self.bos is not None and tokenizer.encode("a")[0] == self.bos
        self._sorted = sorted(self.ids)
        self._longest = max(map(len, self._sorted))
        self._anchor = len(self._encode(_ANCHOR))

    def piece(self, token: int) -> bytes:
        return self.pieces[token] if token < len(self.pieces) else b""

    def has_longer(self, data: bytes) -> bool:
        """Whether some token begins with these bytes and goes on."""
        after = bisect.bisect_right(self._sorted, data)
        return after < len(self._sorted) and self._sorted[after].startswith(data)

    def split(self, data: bytes) -> list[tuple[int, int]]:
        """Tokens that spell the bytes, each with its length. Characters may be cut."""
        try:
            text = codecs.getincrementaldecoder("utf-8")().decode(data)
        except UnicodeDecodeError as error:
            before, broken, after = data[: error.start], data[error.start : error.end], error.end
            return self.split(before) + self._match(broken) + self._match_then_split(data[after:])
        whole = text.encode()
        for anchor, skipped in (("", 0), (_ANCHOR, self._anchor)) if text else ():
            tokens = self._encode(anchor + text)[skipped:]
            if b"".join(map(self.piece, tokens)) == whole:
                spelled = [(token, len(self.piece(token))) for token in tokens]
                return spelled + self._match(data[len(whole) :])
        return self._match(data)

    def _match_then_split(self, data: bytes) -> list[tuple[int, int]]:
        """Text with many broken characters is not worth a call of the tokenizer for each."""
        return (
            self._match(data)
            if "\ufffd" in data[:-3].decode(errors="replace")
            else self.split(data)
        )

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _match(self, data: bytes) -> list[tuple[int, int]]:
        """By longest match. A byte that no token has gets a stand-in."""
        tokens, at = [], 0
        while at < len(data):
            lengths = range(min(self._longest, len(data) - at), 0, -1)
            length = next((n for n in lengths if data[at : at + n] in self.ids), 1)
            unknown = self._tokenizer.unk_token_id or 0
            tokens.append((self.ids.get(data[at : at + length], unknown), length))
            at += length
        return tokens


def _read_pieces(tokenizer: Any) -> list[bytes]:
    """A control token is its own spelling."""
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    backend = getattr(tokenizer, "backend_tokenizer", None)
    decoder = json.loads(backend.decoder.__getstate__()) if backend and backend.decoder else {}
    is_byte_level = "ByteLevel" in str(decoder) or "Ġthe" in vocabulary
    pieces = [b""] * (max(vocabulary.values()) + 1)
    for text, token in vocabulary.items():
        if found := _FALLBACK_BYTE.fullmatch(text):
            pieces[token] = bytes.fromhex(found[1])
        elif is_byte_level and text not in added and _BYTE_OF.keys() >= set(text):
            pieces[token] = bytes(map(_BYTE_OF.__getitem__, text))
        else:
            pieces[token] = (text if is_byte_level else text.replace("▁", " ")).encode()
    return pieces


def differing_ids(first: Any, second: Any) -> dict[int, tuple[str, str]]:
    """The ids with two meanings. A token that only one side has is harmless."""
    ours, theirs = ({n: token for token, n in t.get_vocab().items()} for t in (first, second))
    return {n: (ours[n], token) for n, token in theirs.items() if ours.get(n, token) != token}
