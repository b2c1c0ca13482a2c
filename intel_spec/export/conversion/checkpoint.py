"""Checks the tensors of a checkpoint, and saves one."""

import copy
import gc
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from intel_spec.errors import ModelError, summarize
from intel_spec.export.base.pickles import as_tensors
from intel_spec.export.base.soundness import check_stored, check_weights
from intel_spec.export.conversion.text_files import copy_text_files
from intel_spec.models.readers.safetensors import TensorError
from intel_spec.models.sources import Source
from intel_spec.models.storage.contents import GENERATION_CONFIG
from intel_spec.training.inference import load_checkpoint


def check_tensors(source: Source) -> None:
    """optimum-intel would convert a checkpoint that lacks a tensor, with a random one instead."""
    source.download_weights()
    model = None
    try:
        model = load_checkpoint(source)
    except TensorError:
        raise
    except ModelError as error:
        # optimum-intel has its own ways to load these, and says so if it cannot.
        if not (source.folder.is_prequantized or source.trusted):
            raise ModelError(
                f"intel-spec cannot convert {source.name}: {summarize(error.__cause__ or error)}. "
                "Check that the checkpoint is whole."
            ) from error
    if model is None or source.folder.is_prequantized:
        check_stored(source.folder, source.name)
    else:
        check_weights(source.name, as_tensors(dict(model.named_parameters())))
    del model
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
