"""Drops a draft model whose logits are not numbers, since the target can do without it."""

import logging
from collections.abc import Hashable, Sequence

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.runner import NotFiniteError
from intel_spec.drafting.combined import Guesser

logger = logging.getLogger(__name__)


class GuardedGuesser:
    """This guesser wraps another, and falls silent once that one's logits are not numbers."""

    def __init__(self, guesser: Guesser, model_name: str) -> None:
        self._guesser, self._model_name = guesser, model_name
        self._is_dropped = False

    def backlog(self, request: DraftRequest, draft: Draft) -> int | None:
        return None if self._is_dropped else self._guesser.backlog(request, draft)

    def is_cold(self, request: DraftRequest) -> bool:
        return self._guesser.is_cold(request)

    def skip_to(self, request: DraftRequest, first: int) -> None:
        self._guesser.skip_to(request, first)

    def guess(self, unfinished: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        try:
            return self._guesser.guess(unfinished)
        except NotFiniteError:
            cause = NotFiniteError(f"The draft {self._model_name}")
            logger.warning("%s Decoding goes on without it.", cause)
            self._is_dropped = True
            return [[] for _ in unfinished]

    def release(self, sequence: Hashable) -> None:
        self._guesser.release(sequence)
