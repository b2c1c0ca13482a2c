"""Turns from a pyannote pipeline that the user has named."""

import importlib
import os

import torch

from intel_spec.audio.options import RATE
from intel_spec.audio.recording import Recording
from intel_spec.audio.speakers.labels import Turn
from intel_spec.errors import ModelError, UsageError, summarize


class PyannoteTurns:
    """This finds speakers' turns with a pipeline of pyannote's."""

    def __init__(self, name: str) -> None:
        # Or it would report each recording's length to its makers.
        os.environ.setdefault("PYANNOTE_METRICS_ENABLED", "false")
        try:
            pipelines = importlib.import_module("pyannote.audio").Pipeline
        except ImportError:
            raise UsageError(
                f"{name} needs pyannote.audio. Install it, or name no pipeline."
            ) from None
        try:
            self._pipeline = pipelines.from_pretrained(name)
            if self._pipeline is None:  # as it is for a gated model
                raise PermissionError("access is denied")
        except Exception as error:  # whatever the hub or the pipeline's own parts raise
            raise ModelError(
                f"pyannote cannot load {name}: {summarize(error)}. Check the name, accept the "
                "model's terms on the hub, and run `hf auth login`."
            ) from error

    def __call__(self, recording: Recording, speakers: int | None) -> list[Turn]:
        """A pipeline takes the whole recording at once."""
        sound = {"waveform": torch.from_numpy(recording[:])[None], "sample_rate": RATE}
        found = self._pipeline(sound, num_speakers=speakers)
        found = getattr(found, "exclusive_speaker_diarization", found)  # from its release 4 on
        return [Turn(at.start, at.end, who) for at, _, who in found.itertracks(yield_label=True)]
