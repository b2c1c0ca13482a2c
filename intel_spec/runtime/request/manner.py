"""From a request to the kind of generation that its model needs."""

from dataclasses import replace
from functools import partial

from intel_spec.decoding.diffusion.denoising import Denoising
from intel_spec.decoding.diffusion.exact import BlockGeneration
from intel_spec.decoding.diffusion.temporal import TemporalGeneration
from intel_spec.decoding.generation import Task
from intel_spec.decoding.lookahead import Constant
from intel_spec.decoding.pairs import PairGeneration
from intel_spec.decoding.scopes import Scope
from intel_spec.engines.loaded import PairingRunner
from intel_spec.errors import UsageError
from intel_spec.models.layers.description import Diffusion, Writes
from intel_spec.options import Keywords
from intel_spec.routing.info import EXECUTOR_FORMS
from intel_spec.runtime.opening.pair import Pair
from intel_spec.runtime.request.options import MannerOptions
from intel_spec.runtime.request.speculation import FIXED_LOOKAHEAD

_OWN: dict[Writes, tuple[str, ...]] = {
    "blocks": ("denoising_steps", "remasking_strategy", "confidence_threshold", "eb_threshold"),
    "pairs": ("pipo_conf_threshold",),
}
_OF_TOKENS = (
    *("verification", "prediction", "prompt_lookup_num_tokens", "draft_tree"),
    "assistant_early_exit",
)
_THRESHOLDS = {"confidence_threshold": "low_confidence_dynamic", "eb_threshold": "entropy_bounded"}


class Manner(MannerOptions):
    """A request's way to decode, if its model writes more than one token at a time."""

    def adapt(self, task: Task, pair: Pair) -> Task:
        target = pair.target
        if (description := target.info.description) and description.diffusion:
            return self._in_blocks(task, description.diffusion, target.engine.is_lossy)
        if isinstance(target.runner, PairingRunner):
            begin = partial(PairGeneration, target.runner.writer, self.pipo_conf_threshold)
            return replace(task, begin=begin)
        return task

    def check(self, pair: Pair, given: Keywords) -> None:
        """Refuses what the caller has asked for, and this model has no use for."""
        info, writes = pair.target.info, pair.limits.writes
        for other, names in _OWN.items():
            if other != writes and (named := [name for name in names if name in given]):
                raise UsageError(f"{named[0]} is for a {EXECUTOR_FORMS[other]}. Drop it.")
        idle = _OF_TOKENS + (FIXED_LOOKAHEAD if pair.target.engine.is_lossy else ())
        if writes != "tokens" and (named := [name for name in idle if given.get(name)]):
            raise UsageError(f"{named[0]} does not apply to this {info.form}. Drop it.")
        if info.description and info.description.diffusion:
            self._check_denoising(info.description.diffusion, given)

    def _check_denoising(self, diffusion: Diffusion, given: Keywords) -> None:
        if (self.denoising_steps or 1) > diffusion.block:
            raise UsageError(
                f"denoising_steps is {self.denoising_steps}, and a block has only "
                f"{diffusion.block} masks to reveal. Lower it."
            )
        if "denoising_steps" in given and self.remasking_strategy == "entropy_bounded":
            raise UsageError(
                "entropy_bounded takes as many steps as it needs. Drop denoising_steps."
            )
        for name, strategy in _THRESHOLDS.items():
            if name in given and self.remasking_strategy != strategy:
                raise UsageError(f"{name} needs the remasking_strategy {strategy}. Drop one.")

    def _in_blocks(self, task: Task, diffusion: Diffusion, is_lossy: bool) -> Task:
        denoising = Denoising(
            diffusion.block,
            diffusion.mask,
            self.denoising_steps or diffusion.block,
            self.remasking_strategy,
            self.confidence_threshold,
            self.eb_threshold,
        )
        if not (is_lossy and task.lookahead):
            return replace(task, begin=partial(BlockGeneration, denoising))
        return replace(
            task,
            begin=partial(TemporalGeneration, denoising),
            rule=task.rule.by_rejection(),
            lookahead=Constant(diffusion.block),
            scope=Scope(),
        )
