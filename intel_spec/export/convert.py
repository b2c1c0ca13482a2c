"""A checkpoint to a float OpenVINO IR, through optimum-intel."""

import gc
from pathlib import Path

from intel_spec.errors import ModelError, summarize


def convert(
    name: str, checkpoint: Path, output: Path, weight_format: str, trust_remote_code: bool
) -> None:
    """For the integer formats, the weights keep the checkpoint's precision."""
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    # With no config at all, optimum-intel compresses large models on its own.
    config = OVConfig(dtype=weight_format if weight_format in ("fp16", "fp32") else "auto")
    try:
        main_export(
            str(checkpoint),
            output,
            task="text-generation-with-past",
            library_name="transformers",
            ov_config=config,
            convert_tokenizer=True,
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:  # whatever torch, safetensors or the tracer raises
        raise ModelError(
            f"optimum-intel cannot convert {name}: {summarize(error)}. "
            "Check that it is a whole checkpoint of a causal model that optimum-intel supports."
        ) from error
    gc.collect()
