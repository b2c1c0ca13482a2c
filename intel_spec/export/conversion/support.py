"""Refuses a checkpoint that optimum-intel would not convert, from its config alone."""

import transformers
from transformers.quantizers import AutoHfQuantizer

from intel_spec.engines.torch.checkpoints import quantized_reason
from intel_spec.errors import ModelError
from intel_spec.export.conversion.text_files import export_task
from intel_spec.export.conversion.traced_facts import check_known
from intel_spec.models.sources import Source

_UNPACKED_BY_OPTIMUM = ("mxfp4", "bitnet")


def check_convertible(source: Source) -> None:
    import optimum.exporters.openvino.model_configs  # noqa: F401 - it registers the architectures
    from optimum.exporters.tasks import TasksManager
    from optimum.intel.utils.import_utils import is_transformers_version

    check_known(source)
    model_type = source.folder.model_type
    try:
        exporter = TasksManager.get_supported_tasks_for_model_type(
            model_type, exporter="openvino", library_name="transformers"
        )[export_task(source)].func
    except KeyError:
        if "text_config" in source.folder.config:
            raise ModelError(
                f"{source.name} is a multimodal {model_type} model, with its language model nested "
                "in text_config, and optimum-intel cannot export that part alone. "
                "Name a text-only checkpoint."
            ) from None
        raise ModelError(
            f"optimum-intel cannot export {model_type} models such as {source.name} for text "
            "generation. Use a model that it supports, such as Llama, Qwen or Mistral."
        ) from None
    for bound, beyond, side in ("MIN", "<", "later"), ("MAX", ">", "earlier"):
        version = getattr(exporter, f"{bound}_TRANSFORMERS_VERSION", None)
        if version and is_transformers_version(beyond, str(version)):
            version = str(version).replace("99", "*")
            raise ModelError(
                f"optimum-intel exports {model_type} models only with transformers {version} or "
                f"{side}, and {transformers.__version__} is installed. "
                f"Run `pip install 'transformers=={version}'`, or use a ready IR."
            )
    if source.folder.is_prequantized:
        _check_unpackable(source)


def _check_unpackable(source: Source) -> None:
    config = source.folder.config["quantization_config"]
    try:
        if config.get("quant_method") not in _UNPACKED_BY_OPTIMUM:
            AutoHfQuantizer.from_config(dict(config)).validate_environment(device_map=None)
    except Exception as error:  # each quantizer fails in its own way
        raise ModelError(quantized_reason(source.folder, source.name, error)) from error
