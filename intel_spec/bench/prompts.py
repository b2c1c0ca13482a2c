"""The prompts to time."""

from collections import defaultdict
from dataclasses import dataclass

from intel_spec.errors import UsageError
from intel_spec.text.prompts.dataset import Entry, read_entries
from intel_spec.text.tokenizer import Tokenizer

_FUNCTION = """def total(items):
    result = 0
    for item in items:
        if item.count > 0:
            result += item.price * item.count
    return round(result, 2)"""
_BUILT_IN = {
    "chat": "My neighbour wants to start growing vegetables on a shaded balcony. Give her advice.",
    "code": "Write a Python class for a queue of fixed size, with push, pop and peek.",
    "edit": f"Add type hints and a docstring to this function.\n\n{_FUNCTION}",
    "math": "A train covers 84 km in 48 minutes. How long does it need for 210 km? Show the steps.",
}
_WARM_UP = "Describe how a bicycle's gears work."


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, with the category under which it is reported."""

    kind: str
    tokens: list[int]


def choose_entries(dataset: str | None, per_kind: int) -> list[Entry]:
    """The first few of each category."""
    if dataset is None:
        return [Entry((("user", text),), place=kind, kind=kind) for kind, text in _BUILT_IN.items()]
    kinds = defaultdict(list)
    for entry in read_entries(dataset):
        kinds[entry.kind].append(entry)
    if not kinds:
        raise UsageError(f"{dataset} holds no prompt. Add one, or drop --prompts.")
    return [entry for entries in kinds.values() for entry in entries[:per_kind]]


def encode_entries(entries: list[Entry], tokenizer: Tokenizer, context: int) -> list[Prompt]:
    prompts = [Prompt(entry.kind or "other", entry.encode(tokenizer)) for entry in entries]
    for entry, prompt in zip(entries, prompts, strict=True):
        if len(prompt.tokens) + 2 > context:
            raise UsageError(
                f"{entry.place}: its {len(prompt.tokens)} tokens leave no room for an answer in "
                f"the context of {context}. Shorten or remove it."
            )
    return prompts


def warm_up_prompt(tokenizer: Tokenizer, context: int) -> list[int]:
    return tokenizer.encode_turn(_WARM_UP)[-(context // 2) :]
