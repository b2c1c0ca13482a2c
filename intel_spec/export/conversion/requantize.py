"""Honours `quantization_config` by handing it to optimum-intel, whose argument it is."""

import copy
import gc
import json
import shutil
from pathlib import Path
from typing import Any

from intel_spec.engines.torch.checkpoints import ignoring_generation_config
from intel_spec.errors import UsageError, summarize
from intel_spec.export.base.cache import (
    build_once,
    cache_entry,
    is_whole_bundle,
    library_versions,
    make_key,
)
from intel_spec.export.base.quantization import Quantization, fit_group_size
from intel_spec.export.base.soundness import check_stored
from intel_spec.export.conversion.checkpoint import check_tensors
from intel_spec.export.conversion.convert import convert
from intel_spec.export.conversion.support import check_convertible
from intel_spec.export.conversion.text_files import convert_tokenizer, copy_text_files
from intel_spec.models.pairing import unfit_reason
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import OUTPUT_IDS, ModelFolder, open_bundle, write_manifest
from intel_spec.models.storage.contents import copy_files, describe_files, names_in
from intel_spec.models.storage.room import made_where_possible
from intel_spec.progress import stage


def requantize(source: Source, config: Any) -> ModelFolder:
    """From a checkpoint or a float IR, into the cache."""
    if reason := unfit_reason(source):
        raise UsageError(reason)
    config = _fit(source, config)
    settings = json.loads(json.dumps(config.to_dict(), default=str))
    key = make_key(source.fingerprint(), settings)

    def build(folder: Path) -> None:
        floats = source.folder.path if source.folder.is_exported else folder / "floats"
        if not source.folder.is_exported:
            check_convertible(source)
            check_tensors(source)
            with stage(f"Converting {source.name}"):
                convert(source, floats, "auto")
        source.download_weights()
        if source.folder.is_exported:
            check_stored(source.folder, source.name)
        with stage(f"Quantizing {source.name}"):
            _quantize(source, floats, config, folder)
        if not source.folder.is_exported:
            gc.collect()  # Windows cannot remove a file that is still mapped
            shutil.rmtree(floats)
        copy_text_files(source, folder)
        convert_tokenizer(source, folder)
        copy_files(names_in(source.folder.path, [OUTPUT_IDS]), source.folder.path, folder)
        record = {
            "source": source.name,
            "revision": source.revision,
            "quantization": {"weight_format": settings.get("dtype"), "optimum": settings},
            **describe_files(folder),
        }
        write_manifest(folder, {"target": record, "libraries": library_versions()})

    def export() -> ModelFolder:
        entry = cache_entry("models", source.name, key)
        return open_bundle(build_once(entry, build, is_whole_bundle)).target

    if is_whole_bundle(cache_entry("models", source.name, key)):
        return export()
    return made_where_possible(f"the export of {source.name}", "models", 0, export)


def _fit(source: Source, given: Any) -> Any:
    """A copy, with a group size that divides the model's widths."""
    from optimum.intel.openvino import configuration

    wanted = "Pass one of optimum-intel's, such as OVWeightQuantizationConfig(bits=4)."
    try:
        config = copy.deepcopy(given)
        if isinstance(config, dict):
            config = configuration._quantization_config_from_dict(config)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"quantization_config is not valid ({summarize(error)}). {wanted}"
        ) from None
    if not isinstance(config, configuration.OVQuantizationConfigBase):
        raise UsageError(f"quantization_config is a {type(given).__name__}. {wanted}")
    if getattr(config, "dtype", None) == "int4" and not getattr(
        config, "group_size_fallback", None
    ):
        asked = Quantization("int4", config.group_size)
        config.group_size = fit_group_size(source.name, source.folder.config, asked).group_size
    return config


def _quantize(source: Source, floats: Path, config: Any, folder: Path) -> None:
    from optimum.intel import OVModelForCausalLM

    try:
        OVModelForCausalLM.from_pretrained(
            floats,
            export=False,
            quantization_config=config,
            trust_remote_code=source.trusted,
            compile=False,
            **ignoring_generation_config(floats),
        ).save_pretrained(folder)
    except Exception as error:  # whatever the tracer, NNCF or datasets raises
        raise UsageError(
            f"optimum-intel cannot quantize {source.name}: {summarize(error)}. "
            "Check quantization_config, and start from a checkpoint or a float export."
        ) from error
