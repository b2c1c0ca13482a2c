"""The one decoding loop, for every drafter, device and batch size."""

import time
from collections.abc import Sequence
from functools import partial

from intel_spec.decoding.drafter import Draft, Drafter, DraftRequest
from intel_spec.decoding.generation import Generation, Task
from intel_spec.decoding.prefixes import PrefixCache
from intel_spec.decoding.runner import Limits, Runner
from intel_spec.errors import ContextError, UsageError

# Of prompts in one round while others are decoding, whose next tokens wait for that pass.
_SHARED_CHUNK = 64
# A prompt waits for a neighbour's prefill if it can then skip more than this.
_WORTH_WAITING = 16


class Loop:
    """The loop decodes sequences in rounds, between which they join and leave."""

    def __init__(
        self,
        target: Runner,
        drafter: Drafter | None = None,
        prefixes: PrefixCache | None = None,
        model_name: str = "The model",
    ) -> None:
        self._target, self._model_name = target, model_name
        self._drafter = drafter
        self._prefixes = prefixes or PrefixCache(target)
        self.active: list[Generation] = []

    def add(self, task: Task) -> Generation:
        check_task(task, self._target.limits)
        generation = (task.begin or Generation)(task, self._target.limits, self._model_name)
        self.active.append(generation)
        return generation

    def cancel(self, generation: Generation) -> None:
        if generation in self.active:
            generation.finish("cancelled")
            self.active.remove(generation)
            self._unseat(generation)
            scope = generation.task.scope
            if not any(each.task.scope is scope for each in self.active):
                self._prefixes.end(scope)

    def close(self) -> None:
        for generation in list(self.active):
            self.cancel(generation)

    def vacate(self) -> None:
        """Gives every slot back. The sequences go on later, from what is left of their caches."""
        for generation in self.active:
            self._unseat(generation)

    def step(self) -> dict[Generation, list[int]]:
        """One round: draft, check in one pass, commit. Returns each sequence's new tokens."""
        seated = self._seat()
        shares = self._share_out(seated)
        started = time.perf_counter()
        # Prompts that wait count too, as they join before a draft's reading can pay.
        requests = {each: ask for each in shares if (ask := each.draft_request(len(seated)))}
        drafts = {each: Draft() for each in shares} | self._draft(requests)
        drafted = time.perf_counter()
        feeds = [each.feed(drafts[each], most) for each, most in shares.items()]
        logits = self._target.forward(feeds)
        seconds = drafted - started, time.perf_counter() - drafted

        for generation, feed, rows in zip(shares, feeds, logits, strict=True):
            generation.receive(feed, drafts[generation], rows, seconds)
            if self._drafter and generation in requests:
                self._drafter.learn(requests[generation], drafts[generation], rows)
        ready = [each for each in shares if each.has_logits and not each.task.steered]
        return {generation: self._verify(generation) for generation in ready}

    def _seat(self) -> list[Generation]:
        """The oldest that fit the cache. The others wait, and read their text again later."""
        queue = sorted(self.active, key=lambda each: each.has_logits)
        leases = {each.lease for each in queue if each.lease}
        count = self._prefixes.fitting([len(each.inputs) for each in queue], leases)
        if queue and not count:
            self._prefixes.require_room(len(queue[0].inputs), leases)
            count = 1
        for generation in queue[count:]:
            self._unseat(generation)
        return [each for each in queue[:count] if not each.has_logits]

    def _share_out(self, seated: list[Generation]) -> dict[Generation, int | None]:
        """Who takes part in this pass, and with at most how much of a prompt."""
        shares: dict[Generation, int | None] = {
            each: None for each in seated if each.lease and not each.is_reading
        }
        limits, readers = self._target.limits, list[Generation]()
        room = limits.chunk or limits.context
        if shares and not limits.widths:
            room = min(room, _SHARED_CHUNK)
        for generation in seated:
            if generation in shares or room <= 0 or self._should_wait(generation, readers):
                continue
            if not (lease := generation.lease):
                lease = self._prefixes.acquire(
                    generation.inputs, generation.task.scope, generation.fresh
                )
                lease.evict = partial(self._unseat, generation)
                generation.seat(lease)
            shares[generation] = room
            room -= len(generation.inputs) - lease.cached
            readers.append(generation)
        self._prefixes.make_room()
        return shares

    def _should_wait(self, generation: Generation, readers: list[Generation]) -> bool:
        if generation.lease or not (readers and self._target.limits.forks):
            return False
        tokens, scope = generation.inputs, generation.task.scope
        enough = self._prefixes.reusable(tokens, scope) + _WORTH_WAITING
        return any(each.lease and each.lease.shares(tokens, scope) > enough for each in readers)

    def _draft(self, requests: dict[Generation, DraftRequest]) -> dict[Generation, Draft]:
        if not (self._drafter and requests):
            return {}
        return dict(zip(requests, self._drafter.propose([*requests.values()]), strict=True))

    def _verify(self, generation: Generation) -> list[int]:
        start = len(generation.tokens)
        try:
            generation.verify()
        except Exception as error:  # its own callbacks must not harm its neighbours
            generation.error = error
            generation.finish("error")
        if generation.lease and generation.branch_places:
            self._prefixes.keep_path(generation.lease, generation.branch_places)
        if generation.finish_reason:
            self.cancel(generation)
        return generation.tokens[start:]

    def _unseat(self, generation: Generation) -> None:
        if lease := generation.lease:
            generation.unseat()
            if self._drafter:
                self._drafter.release(generation)
            self._prefixes.give_back(lease)


def check_task(task: Task, limits: Limits) -> None:
    check_prompt(task.prompt, limits)
    if task.max_new_tokens < 1:
        raise UsageError(f"max_new_tokens is {task.max_new_tokens}. It must be at least 1.")
    if limits.writes != "tokens" and not task.begin:
        raise UsageError(f"This model writes {limits.writes} of tokens. Use a Session to run it.")


def check_prompt(prompt: Sequence[int], limits: Limits) -> None:
    if not (length := len(prompt)):
        raise UsageError("The prompt is empty. Give at least one token.")
    if length >= limits.context:
        option = "max_context" if limits.widths else "cache_size" if limits.cache_tokens else None
        raise ContextError(
            f"The prompt has {length} tokens, and the context of {limits.context} "
            f"must also hold the answer. Shorten the prompt to at most {limits.context - 1}"
            + (f", or raise {option}." if option else "."),
            "prompt",
            (length, limits.context - 1),
        )
    check_ids(prompt, limits)


def check_ids(tokens: Sequence[int], limits: Limits) -> None:
    for token in min(tokens), max(tokens):
        if not 0 <= token < limits.vocabulary:
            raise UsageError(
                f"Token id {token} is outside the model's vocabulary of {limits.vocabulary}. "
                "Use the model's own tokenizer."
            )
