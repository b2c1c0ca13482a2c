"""Puts the embeddings of a chat's images where its template has left placeholders."""

import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from intel_spec.decoding.embedded import Embedded
from intel_spec.decoding.loop import check_prompt
from intel_spec.decoding.runner import Floats
from intel_spec.decoding.scopes import Scope, is_kept, salt_of
from intel_spec.engines.openvino.vision import VisionEncoder
from intel_spec.errors import UsageError
from intel_spec.images.cutting import Cut, cut_into_tiles, pixels_of, scale_whole
from intel_spec.images.files import data_of, read_image
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.families.vision import describe_vision
from intel_spec.models.readers.safetensors import choose_encoder, read_checkpoint
from intel_spec.models.readers.tensors import Tensor
from intel_spec.models.storage.bundle import Json, read_json
from intel_spec.runtime.opening.converting import build_encoder
from intel_spec.runtime.opening.models import Models
from intel_spec.text.template import Message

MAX_IMAGES = 16
_KEPT_BYTES = 256 << 20  # of embeddings, since each turn of a chat brings its images again
_FRAME, _OVERVIEW = "<fake_token_around_image>", "<global-img>"


class Images:
    """A model's vision encoder, with what it takes to put images into a prompt."""

    def __init__(self, models: Models) -> None:
        self._models, folder = models, models.folder
        if why := models.source.folder.blindness:
            raise UsageError(
                f"{_cannot_see(models)}, since {why}. "
                "Send text alone, or use a model that has its own mmproj file in its folder."
            )
        try:
            self._vision = describe_vision(folder.config)
        except UndescribedError as reason:
            raise UsageError(f"{_cannot_see(models)}, since {reason}. Send text alone.") from None
        if not folder.sees or (models.route.info.scheme and not self._weights):
            raise UsageError(
                f"{_cannot_see(models)}, since it lacks its encoder. Name its whole checkpoint."
            )
        self._placeholder: int = folder.config.get("image_token_id", -1)
        self._settings = _read_settings(models)
        self._kept: OrderedDict[tuple[bytes, str | None], Floats] = OrderedDict()
        self._lock = threading.Lock()

    def insert(self, tokens: list[int], parts: Sequence[Message], scope: Scope | None) -> list[int]:
        """`parts` are the messages' images. All is checked before any of them is encoded."""
        limits = self._models.pair().limits
        if not limits.embeds:
            raise UsageError(f"{_cannot_see(self._models)} on this device. Choose a CPU or a GPU.")
        if len(parts) > MAX_IMAGES:
            raise UsageError(
                f"A chat may hold {MAX_IMAGES} images, and this has {len(parts)}. Drop some."
            )
        if (found := tokens.count(self._placeholder)) != len(parts):
            raise UsageError(
                f"The chat template makes room for {found} of the {len(parts)} images. "
                "Put each in a user's message."
            )
        cuts = [self._cut(_source_of(part)) for part in parts]
        spelled, result = map(self._spell, cuts), []
        for token in tokens:
            result += next(spelled) if token == self._placeholder else [token]
        check_prompt(result, limits)
        pieces = (each for cut in cuts for each in self._embed(cut, scope))
        return [next(pieces) if token == self._placeholder else token for token in result]

    def _cut(self, source: Any) -> Cut:
        vision, image = self._vision, read_image(source)
        if vision.is_tiled:
            return cut_into_tiles(image, self._settings, vision.side * vision.patch[-1])
        return scale_whole(image, self._settings, vision.merge * vision.patch[-1])

    def _spell(self, cut: Cut) -> list[int]:
        """Gives an image's tokens, with a placeholder for each embedding."""
        if not self._vision.is_tiled:
            return [self._placeholder] * (cut.rows * cut.columns)
        tokenizer = self._models.tokenizer
        tile = tokenizer.name_of(self._placeholder) * (self._vision.side // self._vision.merge) ** 2
        rows = [
            "".join(
                f"{_FRAME}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(cut.columns)
            )
            for row in range(cut.rows)
        ]
        overview = _FRAME + _OVERVIEW + tile + _FRAME
        lines = [*rows, "", overview] if rows else [overview]
        return tokenizer.encode("\n".join(lines), starts_text=False)

    def _embed(self, cut: Cut, scope: Scope | None) -> list[Embedded]:
        """A whole image's tokens lie on a grid, which takes the positions of its longer side."""
        tokens = []
        for piece in cut.pieces:
            digest = hashlib.sha256(repr(piece.size).encode() + piece.tobytes()).digest()
            rows = self._encode(digest, pixels_of(piece, self._settings), scope)
            for n, row in enumerate(rows):
                place, is_last = (0, *divmod(n, cut.columns or 1)), n == len(rows) - 1
                on_grid = (
                    () if self._vision.is_tiled else (place, is_last * max(cut.rows, cut.columns))
                )
                tokens.append(Embedded(self._placeholder, row, (digest, n), *on_grid))
        return tokens

    def _encode(self, digest: bytes, pixels: Floats, scope: Scope | None) -> Floats:
        name = digest, salt_of(scope)
        with self._lock:
            if not is_kept(scope):
                return self._encoder.encode(pixels)
            if name not in self._kept:
                self._kept[name] = self._encoder.encode(pixels)
            self._kept.move_to_end(name)
            rows = self._kept[name]
            while sum(each.nbytes for each in self._kept.values()) > _KEPT_BYTES:
                self._kept.popitem(last=False)
            return rows

    @functools.cached_property
    def _encoder(self) -> VisionEncoder:
        graphs = build_encoder(self._vision, self._weights) if self._weights else None
        return VisionEncoder(self._models.route, self._vision, graphs)

    @functools.cached_property
    def _weights(self) -> dict[str, Tensor] | None:
        """Those that no export holds, which must outlive the graphs that are built over them."""
        if self._models.route.info.scheme:
            held = read_checkpoint(self._models.folder.path, name := self._models.source.name)
            return choose_encoder(held, name, self._vision)
        if not (file := self._models.folder.projector):
            return None
        from intel_spec.models.gguf.projector import read_encoder

        return read_encoder(file, self._vision)


def _source_of(part: Message) -> Any:
    """Only a part in the form of transformers may name a file, and a server takes none such."""
    if part["type"] == "image":
        source = next((part[name] for name in ("image", "path", "url") if name in part), None)
        return data_of(source) if isinstance(source, str) and source.startswith("data:") else source
    given = part.get("image_url")
    return data_of(given.get("url") if isinstance(given, dict) else given)


def _read_settings(models: Models) -> Json:
    """transformers 5 moves them into processor_config.json."""
    path = models.folder.path
    nested = (
        read_json(file).get("image_processor")
        if (file := path / "processor_config.json").is_file()
        else None
    )
    return nested if isinstance(nested, dict) else read_json(path / "preprocessor_config.json")


def _cannot_see(models: Models) -> str:
    return f"{models.source.name} cannot see images"
