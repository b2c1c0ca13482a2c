"""A bound on every lookahead: what decoding would cost if it knew which guesses will be right."""

from collections.abc import Sequence
from dataclasses import replace

from intel_spec.bench.runs import Run
from intel_spec.decoding.lookahead import MAX_DRAFT
from intel_spec.decoding.policy.costs import CostCurve
from intel_spec.decoding.runner import HostLogits
from intel_spec.decoding.stats import Stats
from intel_spec.decoding.verification import Rule
from intel_spec.drafting.lookup import SuffixIndex
from intel_spec.runtime.opening.pair import Pair
from intel_spec.training.estimate import last_rows


def oracle_run(pair: Pair, rule: Rule, prompt: list[int], plain: Run) -> Run:
    """Its times are those of `plain`, scaled by the cost curves. The draft's prefill is free."""
    text, check, draft = prompt + plain.tokens, pair.experience.check, pair.experience.draft
    start, index = len(prompt) + 1, SuffixIndex()
    by_model = _right_by_model(pair, rule, text, start)
    guess_seconds: list[float | None] = []
    for position in range(start, len(text)):
        hint = index.guess(text[:position], [])
        if hint and hint.token == text[position]:
            guess_seconds.append(0.0)
        else:
            guess_seconds.append(draft(1) if draft and position in by_model else None)
    best = best_schedule(guess_seconds, check)
    scale = plain.stats.decode_seconds / (len(guess_seconds) * check(1) or 1)
    stats = replace(
        plain.stats,
        target_passes=best.target_passes + 1,
        drafted_tokens=best.accepted_tokens,
        accepted_tokens=best.accepted_tokens,
        decode_seconds=scale * best.decode_seconds,
        draft_seconds=scale * best.draft_seconds,
        check_seconds=scale * (best.decode_seconds - best.draft_seconds),
    )
    return Run(plain.tokens, stats)


def best_schedule(guess_seconds: Sequence[float | None], check: CostCurve) -> Stats:
    """The fastest way to decode tokens, given what a right guess of each costs, if there is one."""
    count = len(guess_seconds)
    best = [Stats()] * (count + 1)  # from each token to the end
    for start in reversed(range(count)):
        options, drafting = [], 0.0
        for length in range(min(MAX_DRAFT + 1, count - start)):
            rest = best[start + length + 1]
            options.append(
                Stats(
                    target_passes=rest.target_passes + 1,
                    accepted_tokens=rest.accepted_tokens + length,
                    decode_seconds=rest.decode_seconds + drafting + check(length + 1),
                    draft_seconds=rest.draft_seconds + drafting,
                )
            )
            if (seconds := guess_seconds[start + length]) is None:
                break
            drafting += seconds
        best[start] = min(options, key=lambda option: option.decode_seconds)
    return best[0]


def _right_by_model(pair: Pair, rule: Rule, text: list[int], start: int) -> set[int]:
    """The positions, from `start` on, whose token the draft model guesses."""
    if not pair.draft:
        return set()
    pair.forget_prefixes()
    runner, token_ids = pair.draft.runner, pair.draft.token_ids(pair.target)
    positions = range(start, min(len(text), runner.limits.context + 1))
    if not positions:
        return set()
    logits = last_rows(runner, text[: positions[-1]], len(positions))
    guesses = (
        (position, rule.guess(HostLogits(logits.row(row)[None]), token_ids, position, position))
        for row, position in enumerate(positions)
    )
    return {position for position, guess in guesses if guess and guess.token == text[position]}
