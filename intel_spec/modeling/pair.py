"""A target and its draft, with what they have learned about their costs."""

from intel_spec.backends.loaded import LoadedModel
from intel_spec.decoding.cost_aware import Experience
from intel_spec.decoding.costs import TimedRunner, probe
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.runner import Counters
from intel_spec.drafting.combined import CombinedDrafter
from intel_spec.drafting.model import ModelGuesser

_PROBE_LENGTHS, _PROBE_REPEATS = (1, 4, 12), 2


class Pair:
    def __init__(self, target: LoadedModel, draft: LoadedModel | None) -> None:
        """Runs a few passes, so that the lookahead is sensible from its first round."""
        self.target, self.draft = target, draft
        self.runners = runners = [target.runner, *([draft.runner] if draft else [])]
        self._checker, *timed = map(
            TimedRunner, runners, probe(runners, _PROBE_LENGTHS, _PROBE_REPEATS)
        )
        self._guesser = ModelGuesser(timed[0], draft.token_ids(target)) if draft else None
        self.experience = Experience(self._checker.cost, timed[0].cost if draft else None)

    def new_loop(self) -> Loop:
        return Loop(self._checker, CombinedDrafter(self._guesser))

    def counters(self) -> Counters:
        both = [runner.counters for runner in self.runners]
        return Counters(
            sum(each.padded_tokens for each in both), sum(each.compilations for each in both)
        )
