"""Text from tokens as they arrive, at a constant cost for each."""

import codecs
from collections.abc import Sequence

from intel_spec.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Detokenizer:
    """This spells all but control tokens. A character split across tokens waits for its end."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        """With a `prompt` the text continues it, and so keeps its first space."""
        self._tokenizer, self._starts_text = tokenizer, True
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.add(prompt[-_LONGEST_CHARACTER:])

    def add(self, tokens: Sequence[int]) -> str:
        data = b""
        for token in tokens:
            if token not in self._tokenizer.controls:
                data += self._tokenizer.piece(token, self._starts_text)
                self._starts_text = False
        return self._decoder.decode(data)

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)
