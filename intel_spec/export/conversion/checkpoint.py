"""Checks the tensors of a checkpoint, and saves one."""

import copy
import gc
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from intel_spec.errors import ModelError, summarize
from intel_spec.export.conversion.text_files import copy_text_files
from intel_spec.models.contents import GENERATION_CONFIG
from intel_spec.models.readers.safetensors import TensorError
from intel_spec.models.sources import Source
from intel_spec.training.inference import load_checkpoint

_checked: set[str] = set()  # the fingerprints of checkpoints that were found whole


def check_tensors(source: Source) -> None:
    """optimum-intel would convert a checkpoint that lacks a tensor, with a random one instead."""
    source.download_weights()
    if source.fingerprint() in _checked:
        return
    try:
        load_checkpoint(source)
    except TensorError:
        raise
    except ModelError as error:
        # optimum-intel has its own ways to load these, and says so if it cannot.
        if not (source.folder.is_prequantized or source.trusted):
            raise ModelError(
                f"intel-spec cannot convert {source.name}: {summarize(error.__cause__ or error)}. "
                "Check that the checkpoint is whole."
            ) from error
    _checked.add(source.fingerprint())
    gc.collect()


def save_model(model: Any, folder: Path) -> None:
    """Leaves the model as it is, and keeps a generation config that transformers would refuse."""
    double = copy.copy(model)
    double.config, double.generation_config = copy.deepcopy(model.config), GenerationConfig()
    double.save_pretrained(folder)
    if model.generation_config:
        copy.deepcopy(model.generation_config).to_json_file(folder / GENERATION_CONFIG)


def save_checkpoint(model: PreTrainedModel, source: Source, folder: Path) -> None:
    """With the source's tokenizer and generation config, and its code if that is trusted."""
    save_model(model, folder)
    copy_text_files(source, folder)
