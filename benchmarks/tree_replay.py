"""Trees against chains on another machine's cost curve, replayed with the real draft."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import add_prompt_arguments, read_prompts

from intel_spec import Session
from intel_spec.backends.loaded import LoadedModel
from intel_spec.backends.placement import Placement
from intel_spec.bench.runs import decode
from intel_spec.decoding.drafter import DraftRequest
from intel_spec.decoding.policy.cost_aware import CostAware, Experience
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.policy.tree import Branching
from intel_spec.decoding.runner import Feed
from intel_spec.decoding.verification import ROOT, Greedy, parent_of
from intel_spec.drafting.combined import CombinedDrafter
from intel_spec.drafting.model import ModelGuesser
from intel_spec.models.bundle import open_bundle

Answer = tuple[list[int], list[int]]


class Metered:
    """A runner whose passes are paid for by a curve."""

    def __init__(self, runner: Any, cost: CostCurve) -> None:
        self.limits, self.seconds = runner.limits, 0.0
        self._runner, self._cost = runner, cost

    def forward(self, feeds: Sequence[Feed]) -> Any:
        self.seconds += self._cost(sum(len(feed.tokens) for feed in feeds))
        return self._runner.forward(feeds)


def replay(
    draft: LoadedModel, answers: list[Answer], policy: type[CostAware], costs: Experience
) -> str:
    runner: Any = Metered(draft.runner, costs.draft)
    drafter = CombinedDrafter(ModelGuesser(runner, draft.column_ids, draft.prefixes))
    passes, seconds = len(answers), 0.0
    for number, (prompt, answer) in enumerate(answers):
        text, done, lookahead = prompt + answer, len(prompt) + 1, policy(costs)
        while done < len(text):
            request = DraftRequest(number, text[:done], len(text) - done - 1, Greedy(), lookahead)
            [guesses], node = drafter.propose([request]), ROOT
            for index, guess in enumerate(guesses):
                if parent_of(guesses, index) == node and guess.token == text[done]:
                    node, done = index, done + 1
            lookahead.observe(guesses, node + 1)
            passes, seconds, done = passes + 1, seconds + costs.check(len(guesses) + 1), done + 1
        drafter.release(number)
    tokens = sum(len(answer) for _, answer in answers)
    rate = (tokens - len(answers)) / (seconds + runner.seconds)
    return f"{tokens / passes:.2f} tokens a pass, {rate:.1f} tokens/s by the curves"


def curve(text: str) -> CostCurve:
    return CostCurve({int(tokens): ms / 1000 for tokens, ms in json.loads(text).items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--check", type=curve, required=True, help="JSON: milliseconds by tokens")
    parser.add_argument("--step", type=curve, required=True, help="likewise, for the draft")
    parser.add_argument(
        "--answers", type=Path, default=Path("answers.json"), help="made if missing"
    )
    add_prompt_arguments(parser)
    arguments = parser.parse_args()
    if not arguments.answers.exists():
        session = Session(arguments.bundle)
        prompts, _ = read_prompts(arguments.bundle, arguments.prompts, arguments.per_kind)
        runs = [
            (p.tokens, decode(session, p.tokens, arguments.max_new_tokens).tokens) for p in prompts
        ]
        arguments.answers.write_text(json.dumps(runs))
    answers = json.loads(arguments.answers.read_text())
    draft = LoadedModel.load(open_bundle(arguments.bundle).draft, Placement(drafts=True))
    for name, policy in ("Chains", CostAware), ("Trees", Branching):
        print(
            f"{name}: {replay(draft, answers, policy, Experience(arguments.check, arguments.step))}"
        )


if __name__ == "__main__":
    main()
