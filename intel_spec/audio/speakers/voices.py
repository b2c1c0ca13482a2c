"""Turns a moment of speech into a point that stands for its voice, with Resemblyzer's encoder."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as opset
import torch
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank

from intel_spec.audio.options import RATE
from intel_spec.audio.recording import Samples
from intel_spec.audio.speakers.activity import EXACT, packaged_file

Voices = NDArray[np.float32]  # [moment, element], each of length 1

MOMENT = 25_600  # samples, as in its training
_WINDOW, _HOP, _BANDS, _LAYERS, _WIDTH = 400, 160, 40, 3, 256
# Its makers raise quiet speech to -30 dB and leave the rest. This level tells people apart best.
_LOUDNESS = 10 ** (-24 / 20)


class VoiceEncoder:
    """This is Resemblyzer's network, built as a graph for the CPU."""

    def __init__(self) -> None:
        file = packaged_file("resemblyzer", "pretrained.pt")
        # torch cannot restrict a pickle this old. It is trusted as its package's code would be.
        weights = torch.load(file, map_location="cpu", weights_only=False)["model_state"]
        graph = _build({name: each.numpy() for name, each in weights.items()})
        self._model = ov.Core().compile_model(graph, "CPU", EXACT)
        bank = mel_filter_bank(_WINDOW // 2 + 1, _BANDS, 0, RATE / 2, RATE, "slaney", "slaney")
        self._bank = torch.tensor(bank, dtype=torch.float32)

    def encode(self, moments: Sequence[Samples]) -> Voices:
        """One that is too short is repeated. Loudness would sway the model, so it is evened out."""
        sounds = torch.tensor(np.stack([np.resize(each, MOMENT) for each in moments]))
        sounds *= _LOUDNESS / sounds.square().mean(1, keepdim=True).sqrt().clamp(min=1e-6)
        window = torch.hann_window(_WINDOW)
        spectra = torch.stft(
            sounds, _WINDOW, _HOP, window=window, pad_mode="constant", return_complex=True
        )
        return unit(self._model((spectra.abs().square().mT @ self._bank).numpy())[0])


def unit(vectors: Voices) -> Voices:
    lengths: Voices = np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9)
    return vectors / lengths


def _build(weights: dict[str, NDArray[np.float32]]) -> ov.Model:
    def gates(name: str) -> NDArray[np.float32]:
        """OpenVINO has the forget gate before the input gate, and torch after it."""
        return np.concatenate([np.split(weights[f"lstm.{name}"], 4)[n] for n in (1, 0, 2, 3)])[None]

    states = mels = opset.parameter([-1, MOMENT // _HOP + 1, _BANDS], ov.Type.f32)
    batch = opset.gather(opset.shape_of(mels), [0], 0)
    blank = opset.broadcast(np.float32(0), opset.concat([batch, np.array([1, _WIDTH])], 0))
    lengths = opset.broadcast(np.int32(MOMENT // _HOP + 1), batch)
    for n in range(_LAYERS):
        matrices = gates(f"weight_ih_l{n}"), gates(f"weight_hh_l{n}")
        biases = gates(f"bias_ih_l{n}") + gates(f"bias_hh_l{n}")
        layer = opset.lstm_sequence(
            states, blank, blank, lengths, *matrices, biases, _WIDTH, "forward"
        )
        states = opset.squeeze(layer.output(0), 1)
    last = opset.matmul(opset.squeeze(layer.output(1), 1), weights["linear.weight"], False, True)
    return ov.Model([opset.relu(opset.add(last, weights["linear.bias"]))], [mels])
