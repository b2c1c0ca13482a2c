"""Learns and keeps a model's habits, which are the successors in a text of its own.

An answer that starts with an empty table of successors is half over before that table helps.
Habits hold nobody's words, so every answer may start from them, also a stranger's on a server.
"""

import hashlib
import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from intel_spec.decoding.drafter import Draft, DraftRequest
from intel_spec.decoding.generation import Task
from intel_spec.decoding.lookahead import Constant
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.runner import Logits
from intel_spec.decoding.sampling import Filters, Noise
from intel_spec.decoding.verification import SharedNoise
from intel_spec.drafting.successors import KEPT, Context, Entry, Table
from intel_spec.engines.loaded import LoadedModel
from intel_spec.environment import cache_root
from intel_spec.errors import UsageError
from intel_spec.progress import meter
from intel_spec.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SECONDS = 90
_ANSWER_TOKENS = 384
_MOST_SIGHTINGS = 4  # that a habit counts for, so that a conversation's own successors soon win
_PROMPTS = (
    "Why do leaves change colour in autumn?",
    "Write a Python function that removes duplicates from a list, with a docstring.",
    "A baker sells 12 loaves a day at $3 each, and pays $15 for flour. What is left after a week?",
    "Write a short letter that thanks a teacher.",
    "Translate into English: Der Zug nach Hamburg hatte gestern eine Stunde Verspätung.",
    "Who built the first lighthouse, and when?",
    "Summarize: The council met on Monday and said that the old bridge will close for a year.",
    "Fix the bug in this code:\n\ndef mean(numbers):\n    return sum(numbers) / len(number)",
    "Should I learn the guitar or the piano? Compare them.",
    "Find all x for which 3x + 7 = 22, and check your answer.",
    "Tell a story about a fox that gets lost in a city.",
    "Passage: The river rose in May, and the mill was moved uphill. Question: Why was it moved?",
    "How do I find large files on my computer?",
    "Plan a weekend in the mountains for two people.",
    "What does a database index do, and when does it not help?",
    "Write a JavaScript function that checks whether a string is a palindrome.",
)


class _Listener:
    """This drafter guesses nothing, and adds up what the target expects after each context."""

    def __init__(self) -> None:
        self._sightings = Counter[Context]()
        self._shares: dict[Context, dict[int, float]] = defaultdict(lambda: defaultdict(float))

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        return [[] for _ in requests]

    def learn(self, request: DraftRequest, draft: Draft, logits: Logits) -> None:
        before, last = request.tokens[-2:]
        for context in last, (before, last):
            self._sightings[context] += 1
            for token, probability in logits.top(0, KEPT):
                self._shares[context][token] += probability

    def release(self, sequence: Hashable) -> None:
        """It keeps nothing for one sequence."""

    def table(self) -> Table:
        table = {}
        for context, count in self._sightings.items():
            kept = min(count, _MOST_SIGHTINGS)
            best = Counter(self._shares[context]).most_common(KEPT)
            table[context] = float(kept), {token: share * kept / count for token, share in best}
        return table


def learn_habits(model: LoadedModel, tokenizer: Tokenizer) -> Path:
    """The model answers some prompts side by side. Returns the file that keeps the result."""
    listener, ends = _Listener(), frozenset(model.folder.eos_token_ids)
    loop = Loop(model.runner, listener, model.prefixes)
    for number, text in enumerate(_PROMPTS):
        prompt = tokenizer.encode_turn(text)[1 - model.runner.limits.context :]
        rule = SharedNoise(Filters(temperature=0.8, top_k=40), Noise(number))
        loop.add(Task(prompt, _ANSWER_TOKENS, ends, rule, Constant(0)))
    answers, deadline = list(loop.active), time.monotonic() + SECONDS
    with meter(SECONDS, "s") as advance:
        while loop.active and (started := time.monotonic()) < deadline:
            loop.step()
            advance(time.monotonic() - started)
    loop.close()
    if error := next(filter(None, (each.error for each in answers)), None):
        raise error
    rows = [(context, n, [*shares.items()]) for context, (n, shares) in listener.table().items()]
    try:
        (file := _file_of(model)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(rows), encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename}: {error.strerror}. Point INTEL_SPEC_CACHE elsewhere."
        ) from None
    return file


def read_habits(model: LoadedModel) -> Table:
    """Gives an empty table if none was learned."""
    file, tokens = _file_of(model), range(model.runner.limits.vocabulary)
    table: dict[Context, Entry] = {}
    try:
        for context, sightings, pairs in json.loads(file.read_bytes()):
            shares = {int(token): float(share) for token, share in pairs}
            if not all(t in tokens and 0 <= share <= sightings for t, share in shares.items()):
                raise ValueError
            table[tuple(context) if isinstance(context, list) else context] = abs(sightings), shares
    except OSError:
        return {}
    except (ValueError, TypeError, OverflowError):
        logger.warning("%s is damaged and has no effect. Run `intel-spec warmup` again.", file)
        return {}
    return table


def _file_of(model: LoadedModel) -> Path:
    """Habits of other weights at the same place could only cost guesses."""
    key = json.dumps([str(model.folder.path.resolve()), model.folder.config], sort_keys=True)
    return cache_root() / "habits" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
