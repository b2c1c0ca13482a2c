"""The default policy, on simulated machines. Time here is arithmetic, never a real clock."""

import itertools
import zlib

import numpy as np
import pytest

from intel_spec.decoding.generation import Task
from intel_spec.decoding.lookahead import RECENT_TOKENS, Constant, Situation
from intel_spec.decoding.loop import Loop
from intel_spec.decoding.policy.cost_aware import CostAware, Experience
from intel_spec.decoding.policy.costs import CostCurve, TimedRunner
from intel_spec.decoding.verification import Guess
from intel_spec.drafting.combined import CombinedDrafter
from intel_spec.drafting.lookup import SuffixIndex
from intel_spec.drafting.model import ModelGuesser
from intel_spec.training.depth import fastest_block
from intel_spec.training.estimate import expected_speedup
from intel_spec.training.samples import Guesses, Sample
from support.toy import ToyRunner, run

SIZE = 64


def dice(position, salt):
    return zlib.crc32(f"{salt} {position * 7919}".encode()) / 2**32


def peaked(token, confidence=0.99):
    probs = np.full(SIZE, (1 - confidence) / (SIZE - 1))
    probs[token] = confidence
    return np.log(probs)


def truth(position):
    return int(dice(position, "text") * SIZE)


class Machine:
    """A target with a fixed text, and a draft that is right as often as `skill(position)` says."""

    def __init__(self, skill, step=0.05, slope=0.03, widths=(), stalls=False):
        self.now = 0.0
        self._stalls, self._passes = stalls, itertools.count()

        self.drafted_at = []
        self._guesser = None

        def draft_logits(prefix):
            skipped = (
                [each.first for each in self._guesser._progress.values()] if self._guesser else []
            )
            position = len(prefix) + max(skipped, default=0)
            self.drafted_at.append(position)
            right = dice(position, "draft") < skill(position)
            confidence = 0.3 + 0.65 * dice(position, "mood") ** (0.4 if right else 1.5)
            return peaked((truth(position) + (not right)) % SIZE, confidence)

        self.target = self._runner(lambda prefix: peaked(truth(len(prefix))), 1, slope, widths)
        self.draft = self._runner(draft_logits, step, step * min(slope, 0.1), ())
        self._timed = [
            TimedRunner(
                each,
                CostCurve({n: each.seconds(n) for n in (1, 4, 12)}, each.widths),
                lambda: self.now,
            )
            for each in (self.target, self.draft)
        ]
        self.experience = Experience(*(each.cost for each in self._timed))

    def _runner(self, logits, base, slope, widths):
        runner = ToyRunner(logits, context=9000, vocabulary=SIZE)
        runner.widths, forward = widths, runner.forward
        runner.seconds = lambda n: base + slope * (next((w for w in widths if w >= n), n) - 1)

        def timed_forward(feeds):
            stall = 20 if self._stalls and next(self._passes) % 37 == 5 else 1
            self.now += stall * runner.seconds(sum(len(feed.tokens) for feed in feeds))
            return forward(feeds)

        runner.forward = timed_forward
        return runner

    def speedup(self, tokens=400, policy=None, prompt=8, batch=1):
        requests = [
            Task([0] * prompt, tokens, lookahead=policy or CostAware(self.experience))
            for _ in range(batch)
        ]
        self.target.feeds.clear()
        self.draft.feeds.clear()
        started = self.now
        self._guesser = ModelGuesser(self._timed[1], np.arange(SIZE))
        run(self._timed[0], CombinedDrafter(self._guesser), *requests)
        decoding = self.now - started - self.target.seconds(prompt * batch)
        return (tokens - 1) * self.target.seconds(batch) / decoding


@pytest.mark.parametrize(("step", "slope"), [(0.05, 0.02), (0.15, 0.03), (0.05, 0.3)])
def test_it_beats_the_threshold_and_every_constant_length(step, slope):
    def speedup(policy):
        return Machine(lambda _: 0.72, step, slope).speedup(1200, policy)

    rivals = [Constant(20, 0.4), *(Constant(length) for length in (1, 2, 3, 4, 6, 8))]
    assert speedup(None) > max(map(speedup, rivals))


@pytest.mark.parametrize(
    "machine",
    [
        {"skill": lambda _: 0.0},
        {"skill": lambda _: 0.0, "step": 0.3, "slope": 0.4},
        {"skill": lambda _: 1.0, "step": 1.0},
        {"skill": lambda _: 0.7, "slope": 1.0},
    ],
)
def test_it_is_never_much_slower_than_plain_once_warm(machine):
    machine = Machine(**machine)
    machine.speedup(100)
    assert machine.speedup() >= 0.97


def test_no_short_answer_pays_for_a_costly_probe():
    machine = Machine(lambda _: 0.0, step=0.6, slope=0.1)
    machine.speedup(100)
    policies = (CostAware(machine.experience, looks_up=False) for _ in range(40))
    assert min(machine.speedup(20, policy, prompt=100) for policy in policies) >= 0.97


def test_drafting_stops_resumes_and_stops_with_the_text():
    machine = Machine(lambda position: float(300 <= position < 700), step=0.2, slope=0.1)
    machine.speedup(1100)
    steps = np.histogram(machine.drafted_at, [100, 300, 500, 700, 900, 1100])[0]
    assert steps[2] > 150
    assert max(steps[0], steps[4]) < 25


def test_a_short_answer_does_not_pay_for_the_draft_to_read_a_long_prompt():
    machine = Machine(lambda _: 0.72, step=0.1, slope=0.06)
    machine.speedup(16, prompt=2000)
    assert max(len(feed.tokens) for feed in machine.draft.feeds) <= RECENT_TOKENS
    assert machine.speedup(300, prompt=500) > 1.5
    assert len(machine.draft.feeds[0].tokens) > 500


def test_stalls_do_not_change_how_far_it_drafts():
    def passes(stalls):
        machine = Machine(lambda _: 0.72, stalls=stalls)
        machine.speedup(1000)
        return len(machine.target.feeds)

    assert passes(stalls=True) == pytest.approx(passes(stalls=False), rel=0.05)


def test_under_static_shapes_it_fills_the_step_that_it_has_paid_for():
    machine = Machine(lambda _: 0.75, step=0.01, slope=0.15, widths=(1, 4, 8, 16))
    machine.speedup()
    lengths = [len(feed.tokens) for feed in machine.target.feeds]
    assert sum(length in (1, 4, 8, 16) for length in lengths) > 0.9 * len(lengths)


def test_it_drafts_less_as_the_batch_grows():
    def mean_width(batch):
        machine = Machine(lambda _: 0.72, slope=0.08)
        assert machine.speedup(150, batch=batch) >= 0.97
        return np.mean([len(feed.tokens) for feed in machine.target.feeds[batch:]])

    assert mean_width(16) < 0.7 * mean_width(1)


@pytest.mark.parametrize(("waiting", "drafts"), [(0, True), (15, False)])
def test_the_draft_reads_no_prompt_while_a_batch_that_cannot_pay_for_it_fills(waiting, drafts):
    machine = Machine(lambda _: 0.72, slope=0.15)
    drafter = CombinedDrafter(ModelGuesser(machine.draft, np.arange(SIZE)))
    loop = Loop(machine.target, drafter)
    for arrivals in 1, waiting:
        for _ in range(arrivals):
            loop.add(Task([0] * 64, 48, lookahead=CostAware(machine.experience)))
        loop.step()
    assert bool(machine.draft.feeds) == drafts


@pytest.mark.parametrize(("sixteen_tokens", "drafts"), [(240, False), (190, True)])
def test_a_batch_drafts_only_for_a_gain_that_is_clear_of_timing_noise(sixteen_tokens, drafts):
    check = CostCurve({1: 69, 4: 76, 8: 160, 16: sixteen_tokens})
    experience = Experience(check, CostCurve({1: 5, 48: 45}))
    experience.model_hits.hits, experience.model_hits.tries = 75, 100
    situation = Situation([], 46, None, 41, batch=8)
    assert (CostAware(experience).next_action(situation) == "model") == drafts


def recorded(skill, length=600):
    tokens = np.array([truth(position) for position in range(length + 8)])
    sample = Sample(tokens, tokens[8:, None], np.ones((length, 1), np.float32))
    machine = Machine(lambda _: skill)
    rows = np.exp([machine.draft._logits(tokens[:end]) for end in range(8, length + 8)])
    return [Guesses(sample, rows.argmax(axis=1), rows.max(axis=1))]


def test_the_replay_predicts_the_loop():
    machine = Machine(lambda _: 0.72)
    expected = expected_speedup(recorded(0.72), machine.experience.check, machine.experience.draft)
    assert expected == pytest.approx(machine.speedup(600), rel=0.05)


@pytest.mark.parametrize(("loss_per_layer", "cut"), [(0.1, 0), (0.0, 2)])
def test_the_depth_is_chosen_by_speed_and_none_is_an_answer(loss_per_layer, cut):
    costs = [CostCurve({1: 1, 24: 1.5}), CostCurve({1: 0.2, 24: 0.3})]
    block = fastest_block(
        [[], [3], [3, 4]],
        lambda block: recorded(0.8 - loss_per_layer * len(block)),
        costs,
        0.1,
        False,
    )
    assert len(block) == cut


def test_a_lookup_trusts_longer_and_more_frequent_matches():
    def guess(text):
        found = SuffixIndex().guess(list(text.encode()), [])
        return found and (chr(found.token), found.confidence)

    assert guess("abc") is None
    assert guess("xbcY abcZ xbc")[0] == "Y"
    assert guess("aY bY-1aY2aZ3a")[0] == "Y"
    assert guess("cZ c")[1] < guess("abcZ abc")[1] < guess("abcZ-abcZ+abc")[1]
    assert guess("abcY-abcZ+abc")[1] < guess("abcZ abc")[1]


@pytest.mark.parametrize(("expected", "drafts"), [(5, False), (100, True)])
def test_a_drafts_encoder_runs_only_for_an_answer_that_can_pay(expected, drafts):
    experience = Machine(lambda _: 0.8).experience
    experience.draft.opening = 15
    situation = Situation([], 400, None, 4, is_cold=True, expected=expected)
    assert (CostAware(experience).next_action(situation) == "model") == drafts


@pytest.mark.parametrize(("slope", "checked"), [(0.01, range(8, 16)), (0.5, range(1, 6))])
def test_a_block_is_paid_for_once_and_checked_as_far_as_pays(slope, checked):
    """Its step costs most of a pass, which no guess could repay by itself."""
    check, step = CostCurve({n: 1 + slope * (n - 1) for n in (1, 24)}), CostCurve({1: 0.7})
    assert CostAware(Experience(check, step)).next_action(Situation([], 99, None, 1)) is None
    step.block, experience = 15, Experience(check, step)
    for _ in range(50):
        experience.model_hits.add(True, 1.0)
    policy, draft = CostAware(experience), []
    while len(draft) < 15 and policy.next_action(Situation(draft, 99, None, 1)):
        draft.append(Guess(0, 0.8))
    assert len(policy.finish(draft, 99, lambda _: None)) in checked
    assert policy._draft_seconds == step(1)
