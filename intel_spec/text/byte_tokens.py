"""A vocabulary as bytes, in which any two tokenizers can be compared."""

import bisect
import codecs

from intel_spec.text.tokenizer import Tokenizer

# SentencePiece puts a space before a text. After a line break, it spells the text as it is.
_ANCHOR = "\n"


class ByteVocabulary:
    """This maps a tokenizer's tokens to their bytes, and bytes back to tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.pieces = list(map(tokenizer.piece, range(max(tokenizer.vocabulary().values()) + 1)))
        # Of two spellings, such as "a" and <0x61>, the tokenizer uses the later.
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self.bos, self.eos = tokenizer.bos, tokenizer.eos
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
        return self._tokenizer.encode(text, starts_text=False)

    def _match(self, data: bytes) -> list[tuple[int, int]]:
        """By longest match. A byte that no token has gets a stand-in."""
        tokens, at = [], 0
        while at < len(data):
            lengths = range(min(self._longest, len(data) - at), 0, -1)
            length = next((n for n in lengths if data[at : at + n] in self.ids), 1)
            unknown = self._tokenizer.unknown or 0
            tokens.append((self.ids.get(data[at : at + length], unknown), length))
            at += length
        return tokens


def differing_ids(first: Tokenizer, second: Tokenizer) -> dict[int, tuple[str, str]]:
    """The ids with two meanings. A token that only one side has is harmless."""
    ours, theirs = ({n: token for token, n in t.vocabulary().items()} for t in (first, second))
    return {n: (ours[n], token) for n, token in theirs.items() if ours.get(n, token) != token}
