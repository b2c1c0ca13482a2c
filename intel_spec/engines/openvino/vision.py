"""Runs the graphs of a vision encoder."""

from typing import Any

import numpy as np
import openvino as ov

from intel_spec.decoding.runner import Floats
from intel_spec.engines.openvino.config import plugin_config
from intel_spec.engines.openvino.graphs import compile_model, read_graph
from intel_spec.models.families.vision import Vision
from intel_spec.models.storage.bundle import VISION_GRAPHS
from intel_spec.routing.route import Route

_THETA = 10_000.0


class VisionEncoder:
    """A model's vision graphs. Only optimum-intel's take the masks and the patches' numbers."""

    def __init__(self, route: Route, vision: Vision, built: dict[str, ov.Model] | None) -> None:
        """`built` has the graphs of a model whose folder does not, by the names of their files."""
        folder, device, core = route.folder, route.device, ov.Core()
        settings = device.openvino_name, *plugin_config(device, route.options)
        names = VISION_GRAPHS[:1] if vision.is_tiled else VISION_GRAPHS
        graphs = (built[n] if built else read_graph(core, folder.path / n) for n in names)
        self._graphs = [compile_model(core, each, *settings) for each in graphs]
        self._vision = vision

    def encode(self, pixels: Floats) -> Floats:
        """Takes [colour, height, width] of a tile or a whole image, and gives [token, width]."""
        if not self._vision.is_tiled:
            return self._encode_whole(pixels)
        side = self._vision.side
        mask, places = np.ones((1, side, side), bool), np.arange(side**2)[None]
        given = {"patch_attention_mask": mask, "patch_position_ids": places}
        return self._run(0, pixel_values=pixels[None], **given)[0, :]

    def _encode_whole(self, pixels: Floats) -> Floats:
        vision, (colours, frames, size, _) = self._vision, self._vision.patch
        merge, grid = vision.merge, np.array(pixels.shape[1:]) // size
        squares = grid[0] // merge, merge, grid[1] // merge, merge
        places = np.indices(grid).reshape(2, *squares).swapaxes(2, 3).reshape(2, -1)
        patches = pixels.reshape(colours, grid[0], size, grid[1], size)[:, places[0], :, places[1]]
        hidden = self._run(
            0, hidden_states=np.repeat(patches, frames, axis=1).reshape(len(patches), -1)
        )
        pairs = vision.patches.rows // vision.heads // 4  # for each of the two axes
        angles = places.T[:, :, None] * _THETA ** -(np.arange(pairs) / pairs)
        return self._run(
            2,
            hidden_states=hidden + self._blend_places(places, grid),
            rotary_pos_emb=angles.reshape(len(hidden), -1).astype(np.float32),
            attention_mask=np.zeros((1, len(hidden), len(hidden)), np.float32),
        )

    def _blend_places(self, places: Any, grid: Any) -> Floats:
        """Stretches the learned grid over the image's, between each patch's four nearest places."""
        side = self._vision.side
        exact = places * (side - 1) / np.maximum(grid - 1, 1)[:, None]
        low = exact.astype(np.int64)
        corners = np.stack([low, np.minimum(low + 1, side - 1)])  # [end, axis, patch]
        shares = np.stack([1 - (exact - low), exact - low])
        found = self._run(
            1, input=(corners[:, None, 0] * side + corners[None, :, 1]).reshape(4, -1)
        )
        weights = (shares[:, None, 0] * shares[None, :, 1]).reshape(4, -1, 1).astype(np.float32)
        return np.asarray((found * weights).sum(axis=0))

    def _run(self, graph: int, **inputs: Any) -> Floats:
        compiled = self._graphs[graph]
        own = {
            port: inputs[name]
            for port in compiled.inputs
            for name in port.get_names() & inputs.keys()
        }
        return np.asarray(
            compiled.create_infer_request().infer(own, share_inputs=True)[0], np.float32
        )
