"""Drafts as trees (after Graft: prune, then retrieve).

The chain's guesses, their rivals and the hints that follow those compete for places in the pass.
The likeliest go in first, and the tree ends where one more costs more time than it saves.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from intel_spec.decoding.lookahead import MAX_DRAFT, Action, Hints, Situation
from intel_spec.decoding.policy.cost_aware import CostAware, Experience
from intel_spec.decoding.verification import ROOT, Guess, parent_of, path_to

MAX_NODES = MAX_DRAFT + 4
_RIVALS = 3
_DEAREST_GUESS = 0.3  # of a step, for checking the first
_LEAST_CHANCE = 0.02  # below it, timing noise would decide


class Branching(CostAware):
    """This cost-aware lookahead also checks second choices, so its drafts are trees."""

    rivals = _RIVALS

    def __init__(self, experience: Experience, is_tight: bool = False) -> None:
        """If the cache `is_tight`, it has no places for side branches past the context's end."""
        super().__init__(experience)
        self._spare_places = 0 if is_tight else MAX_NODES

    def next_action(self, situation: Situation) -> Action | None:
        """In a full batch no second choice can pay, and finding them would only take time."""
        action = super().next_action(situation)
        if not situation.draft:
            dearness = self._check(1) / self._check(0) - 1
            self.rivals = _RIVALS if dearness < _DEAREST_GUESS else 0
        return action

    def revise(self, guess: Guess, hint: Guess | None) -> Guess:
        """The one that loses stays on as a rival."""
        chosen = super().revise(guess, hint)
        others = [guess, *guess.rivals, *([hint, *hint.rivals] if hint else [])]
        rivals: dict[int, Guess] = {}
        for each in others:
            if each.token != chosen.token:
                known = rivals.get(each.token)
                rivals[each.token] = known.seconded(each) if known else replace(each, rivals=())
        return replace(chosen, rivals=tuple(rivals.values()))

    def finish(self, draft: Sequence[Guess], limit: int, hints: Hints) -> list[Guess]:
        if self._probing:
            return list(draft)
        price = self._price()
        costs = [price * self._check(count) for count in range(MAX_NODES + 1)]
        nodes: list[Guess] = []
        gain, best, size = 0.0, -costs[0], 0
        most = min(MAX_NODES, limit + self._spare_places)
        for node, chance in itertools.islice(self._rank(draft, limit, hints), most):
            # No later node is likelier, so this bounds what any larger tree is worth.
            larger = enumerate(costs[len(nodes) + 1 :], 1)
            if all(gain + more * chance - cost <= best for more, cost in larger):
                break
            nodes.append(node)
            gain += chance
            if gain - costs[len(nodes)] > best:
                best, size = gain - costs[len(nodes)], len(nodes)
        return _depth_first(nodes[:size])

    def observe(self, draft: Sequence[Guess], accepted: int) -> None:
        path = path_to(draft, accepted - 1)
        for node in ROOT, *path:
            children = [n for n in range(len(draft)) if parent_of(draft, n) == node]
            favourite = next((n for n in children if draft[n].share is None), None)
            for child in children:
                if child == favourite:
                    self._learn(draft[child], child in path)
                elif favourite not in path:
                    self._known.chances.learn(draft[child], child in path)
        self._end_round(len(draft), len(path))

    def _rank(
        self, chain: Sequence[Guess], limit: int, hints: Hints
    ) -> Iterator[tuple[Guess, float]]:
        """Nodes, each after its parent, by falling chance of being accepted."""
        frontier: list[tuple[float, int, Guess, list[Guess]]] = []
        order = itertools.count()

        def offer_children(parent: int, path: list[Guess], alive: float) -> None:
            depth = len(path)
            on_chain = all(a.token == b.token for a, b in zip(path, chain, strict=False))
            favourite = chain[depth] if on_chain and depth < len(chain) else hints(path)
            if depth == limit or not favourite:
                return
            options = [(self._known.chances.of(favourite), favourite)]
            doubt = 1 - options[0][0]
            for rival in favourite.rivals:
                share = min(1.0, rival.confidence / max(1 - favourite.confidence, 1e-6))
                rival = replace(rival, share=share)
                options.append((doubt * self._known.chances.of(rival), rival))
            for chance, guess in options:
                if alive * chance >= _LEAST_CHANCE:
                    entry = -alive * chance, next(order), replace(guess, parent=parent), path
                    heapq.heappush(frontier, entry)

        offer_children(ROOT, [], 1.0)
        index = 0
        while frontier:
            negated, _, node, path = heapq.heappop(frontier)
            yield node, -negated
            offer_children(index, [*path, node], -negated)
            index += 1


def _depth_first(nodes: list[Guess]) -> list[Guess]:
    """The likeliest path comes first, where its cache needs no moving."""
    children = defaultdict(list)
    for index, node in enumerate(nodes):
        children[node.parent].append(index)
    ordered: list[Guess] = []

    def visit(old: int, new: int) -> None:
        for child in children[old]:
            ordered.append(replace(nodes[child], parent=new))
            visit(child, len(ordered) - 1)

    visit(ROOT, ROOT)
    return ordered
