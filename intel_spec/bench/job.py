"""One call of `intel-spec bench`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from intel_spec.bench import habana
from intel_spec.bench.limits import Standing, measure_standing
from intel_spec.bench.oracle import oracle_run
from intel_spec.bench.prompts import Prompt, encode_entries, warm_up_prompt
from intel_spec.bench.runs import DEFAULT, PLAIN, Run, Runs, decode, interleave, lookahead_modes
from intel_spec.bench.summary import Summary, summarize_runs
from intel_spec.bench.tune import pick_winner, time_candidates
from intel_spec.engines.tuning import Tuning
from intel_spec.hardware.cpu import cpu_name
from intel_spec.hardware.profiles import OPENVINO
from intel_spec.models.sources import find_source
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.progress import say
from intel_spec.routing.choice import route_here
from intel_spec.runtime.session import Session
from intel_spec.text.loading import load_tokenizer
from intel_spec.text.prompts.dataset import Entry


@dataclass(frozen=True)
class BenchJob:
    """One run of `intel-spec bench`: its prompts, and how it loads the models."""

    load: Callable[..., Session]  # takes changes to the user's own options
    entries: list[Entry]
    max_new_tokens: int
    temperature: float
    trust_remote_code: bool

    @property
    def sampling(self) -> dict[str, Any]:
        if not self.temperature:
            return {"do_sample": False}
        return {"do_sample": True, "temperature": self.temperature, "seed": 0}

    def compare(
        self, lengths: Sequence[int] | None, baselines: Runs
    ) -> tuple[dict[str, str], Summary, Standing | None]:
        """What it ran on, the figures of answers, and those of single passes."""
        session = self.load()
        session.warm_up()
        pair = session.models.pair()
        prompts, warm_up = self._prompts(pair.target.folder, pair.limits.context)
        modes = lookahead_modes(session, lengths, self.sampling)
        runs = baselines | interleave(modes, prompts, self.max_new_tokens, warm_up)
        rule = session.requests.build(warm_up, self.sampling).sampling.rule()
        # It replays the target's tokens through a whole model.
        is_unlike = pair.draft and (pair.draft.folder.is_translated or pair.draft.head)
        if pair.limits.writes == "tokens" and not is_unlike:
            runs["oracle"] = [
                oracle_run(pair, rule, prompt.tokens, plain)
                for prompt, plain in zip(prompts, runs[PLAIN], strict=True)
            ]
        machine = {"cpu": cpu_name(), "engine": str(session.engine)}
        text = [*prompts[0].tokens, *runs[PLAIN][0].tokens]
        standing = measure_standing(pair, text) if pair.limits.writes == "tokens" else None
        return machine, summarize_runs(prompts, runs, PLAIN), standing

    def time_habana(self, name: str, device: str) -> list[Run]:
        """Nothing, unless the model will run on a Gaudi. Call it before the card is taken."""
        source = find_source(name, self.trust_remote_code)
        if source.folder.is_ir or route_here(source.folder, device=device).device.kind != "hpu":
            return []
        say(f"Timing {habana.NAME} ...")
        source.download_weights()
        prompts, _ = self._prompts(source.folder, source.folder.context)
        return habana.time_baseline(source.folder, prompts, self.max_new_tokens, self.sampling)

    def tune(self) -> tuple[dict[Tuning, float], Tuning, Path]:
        """Each candidate's speed, the winner, and where that is kept."""
        folders = []

        def answer(tuning: Tuning) -> list[Run]:
            session = self.load(device="cpu", backend=OPENVINO, **asdict(tuning))
            target = session.models.pair().target
            folders.append(target.folder)
            prompts, warm_up = self._prompts(target.folder, target.runner.limits.context)
            modes = {DEFAULT: functools.partial(decode, session, **self.sampling)}
            return interleave(modes, prompts, self.max_new_tokens, warm_up)[DEFAULT]

        speeds = time_candidates(answer)
        winner = pick_winner(speeds)
        return speeds, winner, winner.save(folders[0])

    def _prompts(self, folder: ModelFolder, context: int) -> tuple[list[Prompt], list[int]]:
        tokenizer = load_tokenizer(folder.path, self.trust_remote_code)
        return encode_entries(self.entries, tokenizer, context), warm_up_prompt(tokenizer, context)
