"""Reads a model where it lies in Ollama's store, with the settings that its Modelfile gave it."""

import contextlib
import json
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from intel_spec.errors import ModelError, summarize
from intel_spec.models.storage.bundle import Json, ModelFolder, read_json
from intel_spec.options import as_list

REGISTRY = "registry.ollama.ai"
HUB_HOSTS = "hf.co", "huggingface.co"
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of its installer for Linux
_PART = r"\w[\w.-]*"
_NAME = re.compile(
    rf"(?:(?:(?:https?://)?({_PART}(?::\d+)?)/)?({_PART})/)?({_PART})(?::({_PART}))?", re.ASCII
)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_FILTERS = "temperature", "top_k", "top_p", "min_p", "typical_p"
# Its parameters, by their names in a generation config.
_PARAMETERS = {name: name for name in (*_FILTERS, "seed")} | {
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
    "stop": "stop_strings",
}
_UNSET_IF_NEGATIVE = "seed", "num_predict"
_PULL_AGAIN = "Pull or create it again with Ollama."

Layers = dict[str, list[Path]]  # the blobs of each kind


@dataclass(frozen=True)
class Settings:
    """These are a Modelfile's defaults, which go over those of the GGUF file."""

    generation: Json
    messages: list[Json]

    def __call__(self, files: dict[str, str]) -> dict[str, str]:
        generation = json.loads(files["generation_config.json"]) | self.generation
        # A control token that ends a turn is no stop string, of which a client would be told.
        added = json.loads(files["tokenizer.json"])["added_tokens"]
        controls = {each["content"]: each["id"] for each in added if each["special"]}
        stops = generation.pop("stop_strings", [])
        ends = [*as_list(generation.get("eos_token_id")), *map(controls.get, stops)]
        generation["eos_token_id"] = [n for n in dict.fromkeys(ends) if n is not None] or None
        if strings := [each for each in stops if each not in controls]:
            generation["stop_strings"] = strings
        tokenizer = json.loads(files["tokenizer_config.json"]) | {"default_messages": self.messages}
        changed = {"generation_config.json": generation, "tokenizer_config.json": tokenizer}
        return files | {name: json.dumps(entries) for name, entries in changed.items()}


def find_manifest(name: str) -> Path | None:
    """As in Ollama, a name's case does not count. A store that is closed to us holds nothing."""
    if not (found := _NAME.fullmatch(name)):
        return None
    host, namespace, model, tag = (each and each.lower() for each in found.groups())
    hosts = HUB_HOSTS if host in HUB_HOSTS else [host or REGISTRY]
    for store in _stores():
        paths = [store / "manifests"]
        for names in hosts, [namespace or "library"], [model], [tag or "latest"]:
            paths = [each for path in paths for each in _inside(path) if each.name.lower() in names]
        if paths:
            return paths[0]
    return None


def full_name(manifest: Path) -> str:
    """This names no model on the hub."""
    return "{}/{}/{}:{}".format(*manifest.parts[-4:])


def absence(name: str) -> str:
    """Says in a sentence what a store has in place of this name, if there is a store."""
    if not (found := _NAME.fullmatch(name)):
        return ""
    for store in _stores():
        try:
            next((store / "manifests").iterdir(), None)
        except PermissionError:
            return f"Ollama's store {store} is closed to you: join its group, ollama."
        except OSError:
            continue
        alike = (f for f in store.glob("manifests/*/*/*/*") if f.parent.name == found[3])
        if names := [re.sub(f"^{REGISTRY}/(library/)?", "", full_name(f)) for f in sorted(alike)]:
            return f"Ollama's store has {', '.join(names)}."
        return f"Ollama's store {store} lacks it too."
    return ""


def open_model(manifest: Path, name: str) -> tuple[ModelFolder, list[str]]:
    """Also lists what the model has in Ollama and will not have here."""
    from intel_spec.models.gguf.folder import folder_for  # --help must not wait for numpy

    try:
        layers = _read_layers(manifest)
        model = _take_weights(layers, name)
        generation, left_out = _take_parameters(layers)
        settings = Settings(generation, _take_messages(layers))
    except ModelError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ModelError(
            f"Cannot read Ollama's {name} through {manifest} ({summarize(error)}). {_PULL_AGAIN}"
        ) from None
    projectors = layers.pop("projector", [])
    folder = folder_for(model, projectors[0] if projectors else None, settings)
    left_out += (f"its further projector {blob.name}" for blob in projectors[1:])
    layers.pop("license", None)
    if layers.pop("template", []) + layers.pop("prompt", []):
        has_own = read_json(folder.path / "tokenizer_config.json").get("chat_template")
        instead = "the GGUF file's own serves" if has_own else "prompts are plain text"
        left_out.append(f"its Go template ({instead})")
    left_out += (f"its draft (name {blob} as the draft)" for blob in layers.pop("draft", []))
    return folder, [*left_out, *(f"its layer {kind}" for kind in layers)]


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(chosen).expanduser()]
    own = Path(os.path.expanduser("~/.ollama/models"))  # noqa: PTH111 - Path's raises with no home
    return [own, _SERVICE_STORE] if sys.platform == "linux" else [own]


def _inside(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(folder.iterdir())
    return []


def _read_layers(manifest: Path) -> Layers:
    layers = defaultdict[str, list[Path]](list)
    for layer in json.loads(manifest.read_bytes())["layers"] or ():
        if not (digest := _DIGEST.fullmatch(layer["digest"])):  # or it could name any file
            raise ValueError("a layer has no valid digest")
        blob = manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
        if (size := blob.stat().st_size) != layer["size"]:
            raise ValueError(f"{blob.name} has {size} bytes, and not {layer['size']}")
        layers[layer["mediaType"].removeprefix(_LAYER)].append(blob)
    return dict(layers)


def _take_weights(layers: Layers, name: str) -> Path:
    if "adapter" in layers:
        raise ModelError(
            f"Ollama's {name} has an adapter, without which it would be another model. "
            "Merge it with llama-export-lora, or export the checkpoint with --adapter."
        )
    if len(models := layers.pop("model", [])) != 1:
        kind = "is in safetensors" if "tensor" in layers else "runs in Ollama's cloud"
        reason = f"has {len(models)} GGUF files" if models else kind
        raise ModelError(f"Ollama's {name} {reason}. Name a model that is one GGUF file.")
    return models[0]


def _take_parameters(layers: Layers) -> tuple[Json, list[str]]:
    """Gives entries for a generation config, and the parameters for which that has no place."""
    given: dict[str, Any] = {}
    for blob in layers.pop("params", []):
        given |= json.loads(blob.read_bytes()) or {}
    given = {k: v for k, v in given.items() if not (k in _UNSET_IF_NEGATIVE and v < 0)}
    stops = given.get("stop", [])
    if not (isinstance(stops, list) and all(isinstance(each, str) for each in stops)):
        raise ValueError("its stop is no list of strings")
    entries = {_PARAMETERS[name]: value for name, value in given.items() if name in _PARAMETERS}
    if given.keys() & _FILTERS:
        entries["do_sample"] = given.get("temperature") != 0
    return entries, [f"{name}={value}" for name, value in given.items() if name not in _PARAMETERS]


def _take_messages(layers: Layers) -> list[Json]:
    texts = (blob.read_bytes().decode("utf-8-sig") for blob in layers.pop("system", []))
    messages = [{"role": "system", "content": text} for text in texts if text]
    for blob in layers.pop("messages", []):
        given = json.loads(blob.read_bytes())
        messages += ({"role": each["role"], "content": each["content"]} for each in given)
    return messages
