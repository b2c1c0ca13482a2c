"""The size of a model that has no description, as transformers builds it."""

import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers import __version__ as transformers_version

from intel_spec.engines.torch.checkpoints import auto_class, cached_values_per_token
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.export.conversion.facts import CACHE_BYTES, Facts
from intel_spec.models.sources import Source


def traced_facts(source: Source) -> Facts:
    check_known(source)
    try:
        config = AutoConfig.from_pretrained(source.folder.path, trust_remote_code=source.trusted)
        with torch.device("meta"):
            model = auto_class(source.folder).from_config(config, trust_remote_code=source.trusted)
    except Exception as error:  # a config's own validation raises anything
        raise ModelError(
            f"{source.name} is not a causal language model that transformers can build "
            f"({summarize(error)}). Name a text-generation model."
        ) from error
    config = config if source.folder.is_encoder_decoder else config.get_text_config()
    embeddings = model.get_input_embeddings().weight
    edges = {embeddings, model.get_output_embeddings().weight}
    other = sum(weight.numel() for weight in edges)
    return Facts(
        layers=config.num_hidden_layers,
        vocabulary=len(embeddings),
        cache_bytes_per_token=cached_values_per_token(config) * CACHE_BYTES,
        stored_bytes=model.num_parameters() * embeddings.element_size(),
        layer_weights=model.num_parameters() - other,
        other_weights=other,
        head_weights=embeddings.numel(),
    )


def check_known(source: Source) -> None:
    config = source.folder.config
    if source.folder.model_type in CONFIG_MAPPING:
        return
    if "auto_map" not in config:
        raise ModelError(
            f"transformers {transformers_version} does not know the architecture "
            f"{source.folder.model_type!r} of {source.name}, which was saved by version "
            f"{config.get('transformers_version', 'unknown')}. Use a ready OpenVINO export of it."
        )
    if not source.trusted:
        raise UsageError(
            f"{source.name} needs to run its own code. Read it, then add --trust-remote-code."
        )
