"""A text in a draft's own tokens, kept in step with the target's at a constant cost."""

import bisect
import math

from intel_spec.decoding.leases import common_length
from intel_spec.text.byte_tokens import ByteVocabulary

_LOOKBEHIND = 8  # the most tokens that are split again, to reach the start of a word


class Spelling:
    """A spelling holds a draft's tokens, and the bytes that they stand for."""

    def __init__(self, vocabulary: ByteVocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens: list[int] = []
        self.data = bytearray()  # what they spell: the text, and then what the draft has added
        self.unchanged = 0  # tokens that are as they were at the last pass
        self._ends: list[int] = []
        self._confidences: list[float] = []
        if vocabulary.starts_with_bos and vocabulary.bos is not None:
            self.append(vocabulary.bos, b"", 1.0)
        self._fixed = len(self.tokens)

    def append(self, token: int, piece: bytes, confidence: float) -> None:
        self.tokens.append(token)
        self.data += piece
        self._ends.append(len(self.data))
        self._confidences.append(confidence)

    def follow(self, start: int, tail: bytes) -> None:
        """Makes the text go on with `tail` from byte `start`. What agrees with that stays."""
        same = common_length(self.data[start : start + len(tail)], tail, len(tail))
        if same == len(tail):
            return
        kept = self._word_start(bisect.bisect_right(self._ends, start + same))
        offset = self._ends[kept - 1] if kept else 0
        data = bytes(self.data[offset : start + same]) + tail[same:]
        del self.tokens[kept:], self._ends[kept:], self._confidences[kept:], self.data[offset:]
        self.unchanged, at = min(self.unchanged, kept), 0
        for token, length in self._vocabulary.split(data):
            self.append(token, data[at : at + length], 1.0)
            at += length

    def keep_last(self, count: int) -> None:
        """Forgets the earlier tokens, though not their bytes, so that offsets hold."""
        gone = slice(self._fixed, len(self.tokens) - count)
        del self.tokens[gone], self._ends[gone], self._confidences[gone]
        self.unchanged, self._fixed = 0, self._fixed or 1

    def confidence(self, start: int, end: int) -> float:
        """Of the tokens that begin among these bytes."""
        first, last = (bisect.bisect_left(self._ends, at) + 1 for at in (start, end))
        return math.prod(self._confidences[first:last])

    def _word_start(self, count: int) -> int:
        for kept in range(count, max(self._fixed, count - _LOOKBEHIND), -1):
            before, after = (
                self.data[at : at + 1] for at in (self._ends[kept - 1] - 1, self._ends[kept - 1])
            )
            if kept < count and after.isspace() and not before.isspace():
                return kept
        return max(self._fixed, count - _LOOKBEHIND)
