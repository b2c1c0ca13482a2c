"""Text from tokens as they arrive, at a constant cost for each."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\ufffd"
_PROMPT_CONTEXT = 4


class Detokenizer:
    """Decodes each token after its predecessors, on which a leading space can depend."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context = list(prompt[-_PROMPT_CONTEXT:])
        self._pending: list[int] = []

    def add(self, tokens: Sequence[int]) -> str:
        """The new text. A character that is split across tokens waits for its last byte."""
        text = ""
        for token in tokens:
            self._pending.append(token)
            piece = self._pending_text()
            if piece and not piece.endswith(_INCOMPLETE):
                self._context, self._pending = self._pending, []
                text += piece
        return text

    def finish(self) -> str:
        text, self._pending = self._pending_text(), []
        return text

    def _pending_text(self) -> str:
        known = len(self._decode(self._context))
        return self._decode(self._context + self._pending)[known:]

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))
