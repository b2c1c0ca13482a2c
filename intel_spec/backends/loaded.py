"""An exported model on its device."""

from dataclasses import dataclass

import numpy as np

from intel_spec.backends.dispatch import load_runner
from intel_spec.backends.engine import Engine
from intel_spec.backends.placement import Placement
from intel_spec.bundle import ModelFolder
from intel_spec.decoding.runner import Ids, Runner


@dataclass(frozen=True)
class LoadedModel:
    folder: ModelFolder
    runner: Runner
    engine: Engine
    column_ids: Ids  # the token that each column of its logits stands for

    @classmethod
    def load(cls, folder: ModelFolder, placement: Placement) -> "LoadedModel":
        head_ids = folder.read_head_ids() if placement.drafts else None
        runner, engine = load_runner(folder, placement, head_ids)
        return cls(folder, runner, engine, np.array(head_ids or range(runner.limits.vocabulary)))

    def token_ids(self, target: "LoadedModel") -> Ids:
        """The leading columns, whose tokens the target has too."""
        return self.column_ids[: np.searchsorted(self.column_ids, target.runner.limits.vocabulary)]
