"""The options that say how the next token is picked from its scores."""

import secrets
from dataclasses import dataclass, fields

from intel_spec.decoding.sampling import Filters, Noise
from intel_spec.decoding.verification import Greedy, Rejection, Rule, SharedNoise
from intel_spec.options import COUNT, FRACTION, one_of, real, whole
from intel_spec.runtime.request.options import SWITCH, Group, option

FILTERS = tuple(each.name for each in fields(Filters))


@dataclass(frozen=True)
class Sampling(Group):
    do_sample: bool = option(False, SWITCH)
    temperature: float = option(1.0, real("a number, 0 or more", lambda value: value >= 0))
    top_k: int = option(50, COUNT)
    top_p: float = option(1.0, FRACTION)
    min_p: float | None = option(None, FRACTION)
    top_h: float | None = option(None, FRACTION)
    typical_p: float = option(1.0, FRACTION)
    epsilon_cutoff: float = option(0.0, FRACTION)
    eta_cutoff: float = option(0.0, FRACTION)
    seed: int | None = option(None, whole("a whole number"))
    verification: str = option("shared_noise", one_of("shared_noise", "rejection"))

    def rule(self, sample: int = 0, is_filtered: bool = False) -> Rule:
        """Each `sample` of one seed has its own noise. Scores may come filtered already."""
        if not (self.do_sample and self.temperature):
            return Greedy()
        filters = Filters(*(getattr(self, name) for name in FILTERS))
        noise = Noise(secrets.randbits(62) if self.seed is None else self.seed).at(sample)
        kind = Rejection if self.verification == "rejection" else SharedNoise
        return kind(filters, noise, is_filtered)
