"""Brings a GGUF model from the hub: its header first, then its parts and its projector."""

import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from intel_spec.errors import ModelError
from intel_spec.models import tags
from intel_spec.models.download import Listing, RangeError
from intel_spec.models.gguf.folder import folder_for, preview_files, takes_projector
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.models.storage.room import passing_folder

if TYPE_CHECKING:
    from intel_spec.models.sources import Needs

logger = logging.getLogger(__name__)


def open_on_hub(listing: Listing, model: str, needs: "Needs") -> ModelFolder:
    """A folder that is made of the header alone describes the model, and cannot be loaded."""
    files, root = listing.find(["*.gguf"]), listing.folder / listing.hub.subfolder
    parts = tags.all_parts(files, model)
    if listing.lacks(parts) and not listing.is_offline:
        if needs == "header":
            return ModelFolder(passing_folder(_preview(listing, parts)))
        with contextlib.suppress(RangeError):  # what cannot run is refused before its download
            _preview(listing, parts)
    listing.fetch(parts, has_weights=True)
    if not (projector := tags.choose_projector(files, model)):
        return folder_for(root / model)
    if listing.lacks([projector]):
        folder = folder_for(root / model)
        if needs != "images" or not takes_projector(folder):
            return folder
        try:
            listing.fetch([projector], has_weights=True)
        except ModelError as error:
            logger.warning("%s It runs without images.", error)
            return folder
    return folder_for(root / model, root / projector)


def _preview(listing: Listing, parts: list[str]) -> dict[str, str]:
    from intel_spec.models.gguf.remote import read_remote

    names = {Path(listing.name, each): each for each in parts}  # as errors call them
    sizes = {file: listing.size_of(name) for file, name in names.items()}
    metadata, tensors = read_remote(sizes, lambda file, *ends: listing.read(names[file], *ends))
    return preview_files(sizes, metadata, tensors)
