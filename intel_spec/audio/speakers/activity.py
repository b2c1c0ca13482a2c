"""Finds the stretches in which anyone speaks, with Silero's detector on OpenVINO."""

import importlib.util
from pathlib import Path

import numpy as np
import openvino as ov
from numpy.lib.stride_tricks import sliding_window_view

from intel_spec.audio.recording import Recording
from intel_spec.errors import ModelError

_FRAME, _CONTEXT, _STATE = 512, 64, (1, 1, 128)  # as the model takes them
_BLOCK_FRAMES = 512
_SHORTEST_PAUSE, _SHORTEST_SPEECH = 6, 6  # frames, of 32 ms
EXACT = {"INFERENCE_PRECISION_HINT": "f32"}


def packaged_file(package: str, name: str) -> Path:
    """Neither package is imported: one would take torch's threads away, and one needs much else."""
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin and (file := Path(spec.origin).parent / name).is_file()):
        raise ModelError(
            f"This release of {package} lacks {name}. Install intel-spec's diarize extra."
        )
    return file


class VoiceActivity:
    """This is Silero's detector of speech, compiled for the CPU."""

    def __init__(self) -> None:
        file = packaged_file("silero_vad", "data/silero_vad_16k_sequence.onnx")
        self._model = ov.Core().compile_model(file, "CPU", EXACT)

    def ranges(self, recording: Recording) -> list[tuple[int, int]]:
        """Gives the first and the last sample of each."""
        states, chances = [np.zeros(_STATE, np.float32)] * 2, []
        size = _BLOCK_FRAMES * _FRAME
        for at in range(0, len(recording), size):
            samples = recording[max(0, at - _CONTEXT) : at + size]
            samples = np.pad(samples, (0 if at else _CONTEXT, _FRAME - 1))
            frames = sliding_window_view(samples, _CONTEXT + _FRAME)[::_FRAME].copy()
            found = self._model({"input": frames, "h": states[0], "c": states[1]})
            states = [found["hn"], found["cn"]]
            chances.append(found["speech_probs"].ravel())
        spoken = np.flatnonzero(np.concatenate(chances) > 0.5)
        runs = np.split(spoken, np.flatnonzero(np.diff(spoken) > _SHORTEST_PAUSE) + 1)
        return [
            (int(run[0]) * _FRAME, min(int(run[-1] + 1) * _FRAME, len(recording)))
            for run in runs
            if len(run) >= _SHORTEST_SPEECH
        ]
