"""From the options of sampling to the rule that picks each token."""

import secrets
from dataclasses import fields

from intel_spec.decoding.sampling import Filters, Noise
from intel_spec.decoding.verification import Greedy, Rejection, Rule, SharedNoise
from intel_spec.runtime.request.options import SamplingOptions

FILTERS = tuple(each.name for each in fields(Filters))


class Sampling(SamplingOptions):
    """A request's way to pick tokens."""

    def rule(self, sample: int = 0, is_filtered: bool = False) -> Rule:
        """Each `sample` of one seed has its own noise. Scores may come filtered already."""
        if not (self.do_sample and self.temperature):
            return Greedy()
        filters = Filters(*(getattr(self, name) for name in FILTERS))
        noise = Noise(secrets.randbits(62) if self.seed is None else self.seed).at(sample)
        kind = Rejection if self.verification == "rejection" else SharedNoise
        return kind(filters, noise, is_filtered)
