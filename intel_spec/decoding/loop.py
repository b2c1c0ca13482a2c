"""The one decoding loop, for every drafter, device and batch size."""

import time

from intel_spec.decoding.drafter import Draft, Drafter
from intel_spec.decoding.generation import Generation, Request
from intel_spec.decoding.runner import Limits, Runner, Slot
from intel_spec.errors import UsageError


class Loop:
    """Sequences join and leave between rounds."""

    def __init__(self, target: Runner, drafter: Drafter | None = None) -> None:
        self._target = target
        self._drafter = drafter
        self.active: list[Generation] = []
        self._slots: dict[Generation, Slot] = {}  # the others wait their turn

    def add(self, request: Request) -> Generation:
        _check(request, self._target.limits)
        generation = Generation(request, self._target.limits.context)
        self.active.append(generation)
        return generation

    def cancel(self, generation: Generation) -> None:
        if generation in self.active:
            generation.finish_reason = generation.finish_reason or "cancelled"
            self._retire(generation)

    def close(self) -> None:
        for generation in list(self.active):
            self.cancel(generation)

    def step(self) -> dict[Generation, list[int]]:
        """One round: draft, check in one pass, commit. Returns each sequence's new tokens."""
        for generation in self.active[len(self._slots) : self._target.limits.slots]:
            self._slots[generation] = self._target.open()
        started = time.perf_counter()
        drafts = self._draft()
        drafted = time.perf_counter()
        logits = self._target.forward(
            [each.feed(self._slots[each], draft) for each, draft in drafts.items()]
        )
        checked = time.perf_counter()

        committed = {}
        for (generation, draft), rows in zip(drafts.items(), logits, strict=True):
            tokens = committed[generation] = generation.verify(draft, rows)
            generation.record(draft, len(tokens), drafted - started, checked - drafted)
            if generation.finish_reason:
                self._retire(generation)
            elif generation.request.lookahead and generation.stats.decoded_tokens:
                generation.request.lookahead.observe(draft, accepted=len(tokens) - 1)
        return committed

    def _draft(self) -> dict[Generation, Draft]:
        drafts: dict[Generation, Draft] = {each: [] for each in self._slots}
        requests = {each: ask for each in drafts if (ask := each.draft_request(len(drafts)))}
        if self._drafter and requests:
            drafts.update(zip(requests, self._drafter.propose([*requests.values()]), strict=True))
        return drafts

    def _retire(self, generation: Generation) -> None:
        self.active.remove(generation)
        if generation in self._slots:
            self._target.release(self._slots.pop(generation))
        if self._drafter:
            self._drafter.release(generation)


def _check(request: Request, limits: Limits) -> None:
    length = len(request.prompt)
    if not length:
        raise UsageError("The prompt is empty. Give at least one token.")
    if length >= limits.context:
        raise UsageError(
            f"The prompt has {length} tokens, and the context of {limits.context} "
            f"must also hold the answer. Shorten the prompt to at most {limits.context - 1}"
            + (", or raise max_context." if limits.widths else ".")
        )
    for token in min(request.prompt), max(request.prompt):
        if not 0 <= token < limits.vocabulary:
            raise UsageError(
                f"Token id {token} is outside the model's vocabulary of {limits.vocabulary}. "
                "Use the model's own tokenizer."
            )
    if request.max_new_tokens < 1:
        raise UsageError(f"max_new_tokens is {request.max_new_tokens}. It must be at least 1.")
