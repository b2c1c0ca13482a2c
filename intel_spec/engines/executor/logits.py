"""The executor's logits, which its kernels rank."""

from dataclasses import dataclass, field

from intel_spec.decoding.runner import HostLogits, Ranking
from intel_spec.kernels.executor import Program

_RANKED = 4  # at least, since a guess and its rivals ask one after the other


@dataclass(frozen=True)
class ExecutorLogits(HostLogits):
    """Rows of logits that the kernels rank."""

    program: Program
    _rankings: dict[int, Ranking] = field(default_factory=dict, init=False)

    def best(self, row: int) -> int:
        return self._rankings[row][0][0] if row in self._rankings else super().best(row)

    def top(self, row: int, count: int) -> Ranking:
        if len(self._rankings.get(row, ())) < count:
            self._rankings[row] = self.program.rank(self.values[row], max(count, _RANKED))
        return self._rankings[row][:count]
