"""Times several ways of decoding side by side."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from intel_spec.bench.prompts import Prompt
from intel_spec.decoding.stats import Stats
from intel_spec.errors import UsageError
from intel_spec.runtime.session import Session

PLAIN, DEFAULT = "plain", "cost-aware"
_LENGTHS = (3, 5)
WARM_UP_TOKENS = 24


@dataclass(frozen=True)
class Run:
    """One timed answer."""

    tokens: list[int]  # the new ones
    stats: Stats

    @classmethod
    def timed(cls, tokens: list[int], first: float, rest: float, at_first: int = 1) -> "Run":
        """Another engine's, seen from outside. `at_first` tokens came after `first` seconds."""
        counts = {"new_tokens": len(tokens), "decoded_tokens": len(tokens) - at_first}
        return cls(tokens, Stats(**counts, first_token_seconds=first, decode_seconds=rest))


Decode = Callable[[list[int], int], Run]  # from a prompt and a limit of new tokens
Runs = dict[str, list[Run]]  # by mode, one for each prompt


def decode(session: Session, prompt: list[int], max_new_tokens: int, **keywords: Any) -> Run:
    """Unless `use_cache` says otherwise, every run reads its whole prompt."""
    keywords = {"use_cache": False, "max_new_tokens": max_new_tokens} | keywords
    answer = session.generate(prompt, **keywords)
    return Run(answer.token_ids, answer.stats)


def lookahead_modes(
    session: Session, given: Sequence[int] | None, sampling: Mapping[str, Any]
) -> dict[str, Decode]:
    lengths = given or _LENGTHS
    modes: dict[str, dict[str, Any]] = {PLAIN: {"speculate": False}}
    if session.draft_engine and not session.models.options.lossy_simsd:
        modes |= {f"constant {length}": {"num_assistant_tokens": length} for length in lengths}
        modes["heuristic"] = {"num_assistant_tokens_schedule": "heuristic"}
        modes["threshold 0.4"] = {"assistant_confidence_threshold": 0.4}
    elif session.models.pair().limits.writes == "tokens":
        modes |= {f"lookup {length}": {"prompt_lookup_num_tokens": length} for length in lengths}
    elif given:
        raise UsageError("This model has no lookahead for --lengths to fix. Drop it.")
    modes[DEFAULT] = {}
    return {
        name: functools.partial(decode, session, **sampling, **keywords)
        for name, keywords in modes.items()
    }


def interleave(
    modes: Mapping[str, Decode], prompts: Sequence[Prompt], max_new_tokens: int, warm_up: list[int]
) -> Runs:
    """Modes take turns on each prompt, and take turns going first, so noise falls on all alike."""
    names = list(modes)
    runs: Runs = {name: [] for name in names}
    with tqdm(total=len(names) * (len(prompts) + 1), unit="run", leave=False) as progress:
        for name in names:
            modes[name](warm_up, WARM_UP_TOKENS)
            progress.update()
        for number, prompt in enumerate(prompts):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                runs[name].append(modes[name](prompt.tokens, max_new_tokens))
                progress.update()
    return runs
