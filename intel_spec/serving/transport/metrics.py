"""What /metrics reports, and the line that the log gets for each request."""

import logging
import urllib.parse

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import Scope

from intel_spec.decoding.stats import Stats

request_log = logging.getLogger("intel_spec.requests")

ANSWERS = "intel_spec.answers"  # where a response leaves its own, in the request's scope
FAILURE = "intel_spec.failure"  # and where the error is left that the client was told
_SECONDS = tuple(0.002 * 2**n for n in range(18))
_COUNTS = {
    "prompt_tokens": "Tokens in prompts",
    "cached_tokens": "Prompt tokens that were reused",
    "new_tokens": "Tokens in answers",
    "drafted_tokens": "Guesses that the target checked",
    "accepted_tokens": "Guesses that were right",
    "target_passes": "Passes of the target, for each answer in them",
}


class Metrics:
    """One server's counters, gauges and histograms for Prometheus."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"intel_spec_{name}", text, registry=registry, buckets=buckets)

        self.running = Gauge("intel_spec_running", "Answers in the loop", registry=registry)
        self.waiting = Gauge("intel_spec_waiting", "Answers in the queue", registry=registry)
        self.requests = Counter("intel_spec_requests", "By status", ["status"], registry=registry)
        self.request_seconds = histogram("request_seconds", "From arrival to the last byte")
        self._answers = Counter("intel_spec_answers", "By their end", ["reason"], registry=registry)
        self._counts = {
            name: Counter(f"intel_spec_{name}", text, registry=registry)
            for name, text in _COUNTS.items()
        }
        self._first = histogram("first_token_seconds", "From leaving the queue to the first token")
        self._pace = histogram("token_seconds", "An answer's mean time for each later token")
        tenths = tuple(n / 10 for n in range(1, 11))
        self._acceptance = histogram("acceptance", "An answer's share of right guesses", tenths)

    def add(self, stats: Stats, reason: str) -> None:
        self._answers.labels(reason).inc()
        for name, counter in self._counts.items():
            counter.inc(getattr(stats, name))
        if stats.new_tokens:
            self._first.observe(stats.first_token_seconds)
        if stats.decoded_tokens:
            self._pace.observe(stats.decode_seconds / stats.decoded_tokens)
        if stats.drafted_tokens:
            self._acceptance.observe(stats.acceptance)


def log_request(scope: Scope, status: int, seconds: float) -> None:
    """It holds no text of a message or of an answer."""
    line = f"{scope['method']} {urllib.parse.quote(scope['path'][:80])} {status} {seconds:.2f} s"
    stats = Stats.of_batch([each.stats for each in scope.get(ANSWERS, ())] or [Stats()])
    if stats.prompt_tokens:
        line += (
            f", {stats.prompt_tokens} prompt tokens ({stats.cached_tokens} cached), "
            f"{stats.new_tokens} new, first after {stats.first_token_seconds:.2f} s, "
            f"{stats.tokens_per_second:.1f} tokens/s"
        )
    if failure := scope.get(FAILURE):
        line += f": {str(failure)[:300]!r}"
    request_log.info("%s", line)
