"""Quantized weights on Gaudi, through Intel's Neural Compressor."""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from intel_spec.environment import compiled_cache
from intel_spec.errors import ModelError, UsageError, summarize
from intel_spec.models.storage.bundle import Json, ModelFolder
from intel_spec.models.storage.room import existing_or_writable
from intel_spec.models.storage.writing import writing

_AWQ_PARTS = "qweight", "qzeros", "scales"
# Each token gets its own scale as it comes. So nothing needs calibrating, and a guess in the same
# pass cannot change the rounding of the tokens before it.
_FP8 = {
    "mode": "QUANTIZE",
    "dynamic_quantization": "True",
    "scale_method": "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw",
    "scale_format": "CONST",
    "allowlist": {"types": ["Linear"], "names": []},
    "blocklist": {"types": [], "names": ["lm_head"]},
}


def has_compressor() -> bool:
    return importlib.util.find_spec("neural_compressor") is not None


def objection_to(folder: ModelFolder) -> str | None:
    """Says why Neural Compressor would refuse or misread a quantized checkpoint, if it would."""
    config = _quantization(folder)
    method, packing = config.get("quant_method", "gptq"), config.get("checkpoint_format", "gptq")
    if method == "awq":
        packing = str(config.get("version", "gemm")).lower()
    elif method != "gptq":
        return f"it is quantized by {method}"
    if config.get("rotation"):
        return "its quantization_config has a rotation"
    if packing not in ("gptq", "gemm"):
        return f"it is packed as {packing}"
    return None if config.get("bits", 4) == 4 else f"it has {config['bits']} bits"


def check_readable(folder: ModelFolder, name: str) -> None:
    if reason := objection_to(folder):
        raise UsageError(
            f"{name} cannot run on Gaudi, since {reason}. Name a 4-bit checkpoint of GPTQ, "
            "AWQ or Neural Compressor, or the original one."
        )


def read_quantized(folder: ModelFolder, device: torch.device, trusted: bool) -> Any:
    """On a CPU the library computes in float32, which serves to try a checkpoint."""
    check_readable(folder, str(folder.path))
    library = _import("quantization", f"The quantized {folder.path}")
    is_reordered = _quantization(folder).get("desc_act") and device.type == "hpu"
    if is_reordered and not _import("utils", "").is_hpex_support_g_idx():
        raise UsageError(
            f"{folder.path} has desc_act, which this Gaudi software would ignore. "
            "Update the software, or name a checkpoint without it."
        )
    # The library saves its own packing beside the weights, so it gets a folder in the cache.
    kept = _cache_entry(folder, device)
    with writing(kept):
        kept.parent.mkdir(parents=True, exist_ok=True)
        work = None if kept.exists() else Path(tempfile.mkdtemp(dir=kept.parent))
    try:
        if work:
            with writing(kept):
                _stage(folder, work)
        model = library.load(
            str(work or kept),
            format="huggingface",
            device=device.type,
            torch_dtype=torch.bfloat16 if device.type == "hpu" else torch.float32,
            trust_remote_code=trusted,
        )
        if not any(name.endswith("qweight") for name in model.state_dict()):
            method = _quantization(folder).get("quant_method", "gptq").upper()
            raise ModelError(
                f"{folder.path} says that it is quantized by {method}, but has no packed weights. "
                "Download it again, or name the original checkpoint."
            )
        if work and not kept.exists():
            work.rename(kept)
    except ModelError:
        raise
    except Exception as error:  # whatever the library, torch or safetensors raises
        raise ModelError(
            f"Neural Compressor cannot load {folder.path}: {summarize(error)}. "
            "Check that the checkpoint is whole."
        ) from error
    finally:
        if work:
            shutil.rmtree(work, ignore_errors=True)
    return model.eval()


def quantize_fp8(model: Any) -> Any:
    """Takes a model on the host, so that the card never holds all of it in bf16."""
    library = _import("quantization", "FP8")
    with tempfile.TemporaryDirectory() as folder:
        config = library.FP8Config(dump_stats_path=str(Path(folder, "statistics")), **_FP8)
        try:
            converted = library.convert(model, config)
            # It passes over what it has no kernel for, and the model would stay bf16 in silence.
            if not any(type(each).__name__ == "PatchedLinear" for each in converted.modules()):
                raise ValueError("it has converted no layer")
            return converted
        except Exception as error:  # the library raises many kinds
            raise ModelError(
                f"Neural Compressor cannot make FP8 of this model: {summarize(error)}. "
                "Use the release that fits your Gaudi software, or bf16."
            ) from error


def _import(name: str, purpose: str) -> Any:
    if not has_compressor():
        raise UsageError(f"{purpose} needs Neural Compressor. Install intel-spec's gaudi extra.")
    return importlib.import_module(f"neural_compressor.torch.{name}")


def _quantization(folder: ModelFolder) -> Json:
    config = folder.config["quantization_config"]
    return config if isinstance(config, dict) else {"quant_method": "an unknown method"}


def _cache_entry(folder: ModelFolder, device: torch.device) -> Path:
    files = [(each, each.stat()) for each in sorted(folder.path.resolve().iterdir())]
    facts = repr([(str(each), stat.st_size, stat.st_mtime_ns) for each, stat in files])
    names = importlib.metadata.packages_distributions().get("neural_compressor", [])
    versions = " ".join(map(importlib.metadata.version, names))
    entries = compiled_cache(f"neural-compressor {device.type}", versions)
    entries = existing_or_writable("packed weights", entries)
    return entries / hashlib.sha256(facts.encode()).hexdigest()[:16]


def _stage(folder: ModelFolder, work: Path) -> None:
    """The library's loader takes every checkpoint for GPTQ's, so AWQ's is repacked for it."""
    config = _quantization(folder)
    for file in filter(Path.is_file, folder.path.resolve().iterdir()):
        if config.get("quant_method") == "awq" and file.suffix == ".safetensors":
            save_file(_repacked(file), work / file.name, {"format": "pt"})
        else:
            (work / file.name).symlink_to(file)


def _repacked(file: Path) -> dict[str, torch.Tensor]:
    repack = _import("algorithms.weight_only.utility", "AWQ").repack_awq_to_optimum_format
    tensors, shards = load_file(file), list(map(load_file, file.parent.glob("*.safetensors")))
    anywhere = {name: each for shard in shards for name, each in shard.items()}
    for module in {name.rpartition(".")[0] for name in tensors if name.endswith(_AWQ_PARTS)}:
        names = [f"{module}.{part}" for part in _AWQ_PARTS]
        weights, zeros, scales = (anywhere[name] for name in names)
        parts = repack(weights, zeros, scales.half(), 4, len(weights) // len(scales))
        tensors |= {
            n: each.contiguous() for n, each in zip(names, parts, strict=True) if n in tensors
        }
    return tensors
