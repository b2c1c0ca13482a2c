"""Trees against chains on any machine's cost curves, with no noise.

The real loop and policies run on the real models' best tokens, which a file keeps for the next
replay. Time passes only by the curves.
"""

import argparse
import itertools
import json
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import add_prompt_arguments, read_prompts

from intel_spec.bench.prompts import Prompt
from intel_spec.decoding.generation import Task
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.policy.cost_aware import CostAware, Experience
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.policy.tree import Branching
from intel_spec.decoding.runner import Feed, Ranking
from intel_spec.drafting.combined import CombinedDrafter
from intel_spec.drafting.model import ModelGuesser
from intel_spec.drafting.slot import DraftSlot
from intel_spec.engines.loaded import LoadedModel
from intel_spec.models.storage.bundle import open_bundle
from intel_spec.routing.choice import route_here

RANKED = 8


class RankedLogits(list[Ranking]):
    def best(self, row: int) -> int:
        return self[row][0][0]

    def confidence(self, row: int) -> float:
        return self[row][0][1]

    def top(self, row: int, count: int) -> Ranking:
        return self[row][:count]


class Recorded:
    """A runner for one sequence at a time, which asks its model only about texts that are new."""

    def __init__(self, model: LoadedModel, rankings: dict[int, Ranking]) -> None:
        self.model, self._rankings = model, rankings
        self.limits = replace(model.runner.limits, forks=False)
        self.passes: list[int] = []  # the tokens of each
        self._slots, self._text = itertools.count(), list[int]()

    def open(self, _: None = None) -> int:
        return next(self._slots)

    def release(self, _: int) -> None:
        pass

    def keep_path(self, _: int, start: int, places: Sequence[int]) -> None:
        self._text[start:] = [self._text[place] for place in places]

    def forward(self, feeds: Sequence[Feed]) -> list[RankedLogits]:
        [feed] = feeds
        self.passes.append(len(feed.tokens))
        self._text[feed.start :] = feed.tokens
        texts = [tuple(self._text[: feed.start])]
        for index, token in enumerate(feed.tokens):
            texts.append((*texts[feed.parents[index] + 1 if feed.parents else index], token))
        keys = [hash(text) for text in texts[len(texts) - feed.num_logits :]]
        if not all(key in self._rankings for key in keys):
            self._rankings |= zip(keys, self._ask_model(feed), strict=True)
        return [RankedLogits(self._rankings[key] for key in keys)]

    def _ask_model(self, feed: Feed) -> list[Ranking]:
        text, runner = self._text[: feed.start + 1], self.model.runner
        slot = DraftSlot(self.model.prefixes, text, None)
        if (reading := slot.feed(0, text, len(text))).start < feed.start:
            runner.forward([reading])
        [logits] = runner.forward([replace(feed, slot=reading.slot)])
        slot.fed()
        slot.release()
        return [logits.top(row, RANKED) for row in range(feed.num_logits)]


def replay(
    target: Any, draft: Any, prompts: list[Prompt], limit: int, policy: type, costs: Experience
) -> tuple[float, float]:
    """Gives the tokens of a pass, and the speed against plain decoding."""
    guesser = ModelGuesser(draft, draft.model.column_ids) if costs.draft else None
    loop, tokens, checks = Loop(target, CombinedDrafter(guesser)), 0, []
    draft.passes.clear()
    for prompt in prompts:
        eos = frozenset(target.model.folder.eos_token_ids)
        generation = loop.add(Task(prompt.tokens, limit, eos, lookahead=policy(costs)))
        while not generation.new_tokens:
            loop.step()
        target.passes.clear()
        while loop.active:
            loop.step()
        tokens, checks = tokens + generation.stats.decoded_tokens, checks + target.passes
    seconds = sum(map(costs.check, checks)) + sum(costs.draft(each) for each in draft.passes)
    return tokens / len(checks), tokens * costs.check(1) / seconds


def curve(text: str) -> CostCurve:
    return CostCurve({int(tokens): ms / 1000 for tokens, ms in json.loads(text).items()})


def load(path: Path, rankings: Sequence[dict[int, Ranking]]) -> list[Recorded]:
    bundle = open_bundle(path)
    models = [
        LoadedModel.load(route_here(folder, device="cpu", drafts=folder is bundle.draft))
        for folder in (bundle.target, bundle.draft)
    ]
    for model in models:
        model.limit_cache(16_000, is_hard=False)
    return list(map(Recorded, models, rankings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--check", type=curve, required=True, help="JSON: milliseconds by tokens")
    parser.add_argument("--step", type=curve, help="likewise, for the draft; without it, none runs")
    parser.add_argument("--record", type=Path, required=True, help="a file for this bundle alone")
    add_prompt_arguments(parser)
    arguments = parser.parse_args()
    file = arguments.record
    rankings = pickle.loads(file.read_bytes()) if file.exists() else ({}, {})
    target, draft = load(arguments.bundle, rankings)
    prompts, _ = read_prompts(arguments.bundle, arguments.prompts, arguments.per_kind)
    for name, policy in ("Chains", CostAware), ("Trees", Branching):
        costs = Experience(arguments.check, arguments.step)
        tokens, speed = replay(target, draft, prompts, arguments.max_new_tokens, policy, costs)
        print(f"{name}: {tokens:.2f} tokens a pass, {speed:.2f}x plain decoding by the curves")
    file.write_bytes(pickle.dumps(rankings))


if __name__ == "__main__":
    main()
