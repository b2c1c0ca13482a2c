"""Drafts a whole block in one pass, and hands its guesses out one by one."""

import math
from collections.abc import Sequence
from dataclasses import replace

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.head_runner import Outcome, Rows
from intel_spec.decoding.runner import sigmoid
from intel_spec.drafting.heads.base import HeadGuesser, after
from intel_spec.drafting.model import LaterLogits, guesses_from


class BlockGuesser(HeadGuesser):
    """This guesser runs a head that fills a block of masks."""

    def _reaches(self, request: DraftRequest, draft: Draft) -> bool:
        return len(draft) < self.head.block_guesses

    def _begin(self, asks: Sequence[DraftRequest], unread: Sequence[Rows]) -> list[Outcome]:
        self.runner.run("read", unread)
        masks, scored = self.head.masks, self.head.block_guesses
        blocks = [after(rows, [rows.tokens[-1], *masks], None, scored) for rows in unread]
        return self.runner.run("step", blocks)

    def _guess(self, asks: Sequence[tuple[DraftRequest, Draft]]) -> list[Draft]:
        return [self._guess_one(*ask) for ask in asks]

    def _guess_one(self, request: DraftRequest, draft: Draft) -> Draft:
        progress, row = self._progress_of(request), len(draft)
        [block] = progress.outcomes
        if not self.head.follower:
            return guesses_from(LaterLogits(block.logits, row), self.token_ids, request, draft)
        before = draft[-1].token if draft else request.tokens[-1]
        [own] = self.runner.run("follow", [progress.rows(0, [before], block.states[row : row + 1])])
        bias, plain = own.logits.row(0), block.logits.row(row)
        values = plain + (bias if len(bias) == len(plain) else bias[self.token_ids])
        guesses = guesses_from(
            replace(own.logits, values=values[None]), self.token_ids, request, draft
        )
        if not (guesses and own.states.size):
            return guesses
        chance = sigmoid(own.states.item())
        return [replace(guesses[0], confidence=0.0 if math.isnan(chance) else chance)]
