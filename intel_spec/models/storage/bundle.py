"""The on-disk format, which docs/bundles.md describes."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from intel_spec.errors import GET_AGAIN, ModelError
from intel_spec.models.storage.counts import check_counts
from intel_spec.models.storage.positions import UNLIMITED_CONTEXT, context_of, short_context_of
from intel_spec.options import check_depth

FORMAT_VERSION = 4
MANIFEST = "intel_spec.json"
DRAFT_FOLDER = "draft"
TRAINED_FOLDER = "trained"  # holds the float checkpoint of each draft that was trained
GRAPH = "openvino_model.xml"
WEIGHTS = "openvino_model.bin"
# optimum-intel splits a model that sees into its language model, its embeddings and these others.
LANGUAGE_GRAPH = "openvino_language_model.xml"
EMBEDDING_GRAPHS = {
    "model.embed_tokens": "openvino_text_embeddings_model.xml",
    "model.embed_tokens_per_layer": "openvino_text_embeddings_per_layer_model.xml",
}
VISION_GRAPHS = tuple(
    f"openvino_vision_embeddings{part}_model.xml" for part in ("", "_pos", "_merger")
)
MTP_GRAPH = "openvino_mtp_model.xml"  # a built-in drafting head, as optimum-intel writes it
ENCODER_GRAPH, DECODER_GRAPH = "openvino_encoder_model.xml", "openvino_decoder_model.xml"
ALL_GRAPHS = (
    *(GRAPH, ENCODER_GRAPH, DECODER_GRAPH, LANGUAGE_GRAPH, MTP_GRAPH),
    *(*EMBEDDING_GRAPHS.values(), *VISION_GRAPHS),
)
# The model types that can run, and optimum's task for each.
ENCODER_DECODERS = {"whisper": "automatic-speech-recognition", "t5": "text2text-generation"}
# The model types that see, and whether each cuts an image into tiles.
SEEING = {"idefics3": True, "smolvlm": True, "qwen3_5": False, "qwen3_5_moe": False}
HEAD_WEIGHTS = "model.safetensors"  # of a drafting head for the torch backend
OUTPUT_IDS = "head_ids.json"
GGUF_POINTER = "intel_spec_gguf.json"  # in the folder that stands for a GGUF file
TEMPLATES_FOLDER = "additional_chat_templates"

Json = dict[str, Any]

# A name in a manifest may not lead out of its folder, since the next export removes that file.
_FILE_NAME = re.compile(rf"({TEMPLATES_FOLDER}/)?(?!\.\.?$|\w:)[^/\\\0]{{1,255}}")


@dataclass(frozen=True)
class ModelFolder:
    """One model, laid out as transformers or optimum-intel saves it."""

    path: Path
    record: Json = field(default_factory=dict, compare=False)  # its entry in a manifest

    @property
    def graph(self) -> Path:
        """The decoder's."""
        if self.is_split:
            return self.path / LANGUAGE_GRAPH
        return self.path / (DECODER_GRAPH if self.is_encoder_decoder else GRAPH)

    @property
    def is_split(self) -> bool:
        return (self.path / LANGUAGE_GRAPH).exists() and not (self.path / GRAPH).exists()

    @property
    def embedding_graphs(self) -> dict[str, Path]:
        """Gives the graphs of a split model's embeddings, by module. The first is always due."""
        files = [(module, self.path / name) for module, name in EMBEDDING_GRAPHS.items()]
        return dict(files[: self.is_split + (self.is_split and files[1][1].exists())])

    @property
    def graphs(self) -> list[Path]:
        """Lists those that any answer needs."""
        encoder = [self.path / ENCODER_GRAPH] if self.is_encoder_decoder else []
        return [self.graph, *encoder, *self.embedding_graphs.values()]

    @property
    def sees(self) -> bool:
        """Whether it has a vision encoder of a kind that we can run."""
        has_encoder = bool(self.projector) or (self.path / VISION_GRAPHS[0]).is_file()
        return self.model_type in SEEING and (
            has_encoder or (self.is_prequantized and not self.is_exported)
        )

    @property
    def projector(self) -> Path | None:
        """The mmproj file that holds a GGUF file's vision encoder."""
        return Path(name) if (name := self._gguf.get("projector")) else None

    @property
    def blindness(self) -> str | None:
        """Says why a GGUF file has no projector."""
        return self._gguf.get("blindness")

    @property
    def is_encoder_decoder(self) -> bool:
        has_config = (self.path / "config.json").exists()
        return has_config and bool(self.config.get("is_encoder_decoder"))

    @property
    def is_translated(self) -> bool:
        """Of a draft: whether it has another tokenizer than its target."""
        return bool(self.record.get("translated"))

    def as_draft(self, translated: bool) -> "ModelFolder":
        record = {name: value for name, value in self.record.items() if name != "translated"}
        return replace(self, record=record | ({"translated": True} if translated else {}))

    @property
    def is_exported(self) -> bool:
        return "files" in self.record or any(
            (self.path / name).exists()
            for name in (GRAPH, WEIGHTS, DECODER_GRAPH, LANGUAGE_GRAPH, MANIFEST)
        )

    @property
    def has_safetensors(self) -> bool:
        """As a bundle for the torch backend does, in place of an IR."""
        return any(name.endswith(".safetensors") for name in self.record.get("files", ()))

    @property
    def is_ir(self) -> bool:
        return self.is_exported and not self.has_safetensors

    @property
    def gguf_files(self) -> list[Path]:
        """Lists the parts of the GGUF file for which this folder stands, if it does."""
        return list(map(Path, self._gguf.get("files", ())))

    @property
    def gguf_bytes(self) -> int:
        return int(self._gguf.get("bytes", 0))

    @property
    def is_quantized_gguf(self) -> bool:
        return bool(self._gguf) and not self._gguf["has_floats"]

    @property
    def _gguf(self) -> Json:
        return read_json(file) if (file := self.path / GGUF_POINTER).exists() else {}

    @property
    def weight_files(self) -> list[Path]:
        """Lists those of a GGUF file, of a checkpoint, or of an IR's decoder."""
        shards = [] if self.is_exported else sorted(self.path.glob("*.safetensors"))
        return self.gguf_files or shards or [self.graph.with_suffix(".bin")]

    @property
    def is_prequantized(self) -> bool:
        return bool(self.config.get("quantization_config"))

    @functools.cached_property
    def config(self) -> Json:
        check_counts(config := read_json(file := self.path / "config.json"), file)
        return config

    @property
    def text_config(self) -> Json:
        """The language model's config, which a multimodal model nests in its own."""
        nested = self.config.get("text_config")
        return self.config | nested if isinstance(nested, dict) else self.config

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", "unknown"))

    @property
    def generation_config(self) -> Json:
        if (file := self.path / "generation_config.json").exists():
            return read_json(file)
        names = "bos_token_id", "eos_token_id", "pad_token_id"
        return {name: self.config.get(name, self.text_config.get(name)) for name in names}

    @property
    def eos_token_ids(self) -> list[int]:
        value = self.generation_config.get("eos_token_id")
        return [] if value is None else value if isinstance(value, list) else [value]

    def read_output_ids(self) -> list[int] | None:
        """The tokens, in ascending order, to which the model's head is cut when it drafts."""
        if not (file := self.path / OUTPUT_IDS).exists():
            return None
        ids = read_json(file).get("token_ids")
        if not isinstance(ids, list) or not ids or any(type(n) is not int or n < 0 for n in ids):
            raise ModelError(f"{file} does not hold a list of token ids. {GET_AGAIN}")
        if max(ids) >= (rows := self.text_config.get("vocab_size") or max(ids) + 1):
            raise ModelError(
                f"{file} names the token {max(ids)}, and the model has only {rows}. {GET_AGAIN}"
            )
        return sorted(set(ids))

    def write_output_ids(self, ids: list[int]) -> None:
        (self.path / OUTPUT_IDS).write_text(json.dumps({"token_ids": ids}), encoding="utf-8")

    @property
    def context(self) -> int:
        """The longest text that the model takes."""
        if self.is_encoder_decoder:  # T5's positions are relative
            return int(self.text_config.get("max_target_positions", UNLIMITED_CONTEXT))
        return context_of(self.text_config)

    @property
    def short_context(self) -> int | None:
        """Past this length, LongRoPE takes other factors. A runner that cannot ends there."""
        return short_context_of(self.text_config)

    @property
    def score_cap(self) -> float:
        """The soft limit of the attention scores, or 0. Of Gemma's, only the second has one."""
        cap = self.config.get("attn_logit_softcapping", 50) if self.model_type == "gemma2" else 0
        return float(cap or 0)

    def static_context(self, asked: int | None, default: int | None) -> int:
        """The capacity to compile for."""
        planned = self.record.get("shapes", {}).get("max_context")
        most = self.short_context or self.context
        return min(most, asked or planned or default or most)


@dataclass(frozen=True)
class Bundle:
    """A target, and perhaps a draft. A plain optimum-intel export is one with no manifest."""

    target: ModelFolder
    draft: ModelFolder | None
    manifest: Json


def describe_bundle(path: Path) -> Bundle:
    """Needs no weights, and checks none."""
    manifest = _read_manifest(path / MANIFEST) if (path / MANIFEST).exists() else {}
    draft = ModelFolder(path / DRAFT_FOLDER, manifest.get("draft") or {})
    has_draft = draft.record if manifest else draft.is_exported
    return Bundle(
        ModelFolder(path, manifest.get("target", {})), draft if has_draft else None, manifest
    )


def open_bundle(path: Path) -> Bundle:
    """Checks that every model is there and whole. Never writes."""
    bundle = describe_bundle(path)
    for folder in filter(None, (bundle.target, bundle.draft)):
        _check_files(folder)
    return bundle


def write_manifest(path: Path, entries: Json) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **entries}, indent=2, ensure_ascii=False)
    (path / MANIFEST).write_text(text + "\n", encoding="utf-8")


def file_sizes(folder: Path) -> dict[str, int]:
    """The files that loading checks. Not configs or tokenizers, which people edit."""
    graphs = [folder / name for name in ALL_GRAPHS]
    files = [*_with_weights(graphs), folder / OUTPUT_IDS, *folder.glob("*.safetensors")]
    return {file.name: file.stat().st_size for file in files if file.exists()}


def read_json(path: Path) -> Json:
    try:
        check_depth(value := json.loads(path.read_bytes()), "it")
    except FileNotFoundError:
        raise ModelError(f"{path} is missing. {GET_AGAIN}") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({error}). Correct it, or get the model again."
        ) from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object. {GET_AGAIN}")
    return value


def _read_manifest(path: Path) -> Json:
    manifest = read_json(path)
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise ModelError(f"{path} has no valid format_version. {GET_AGAIN}")
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {version}, and this intel-spec reads up to "
            f"{FORMAT_VERSION}. Upgrade intel-spec."
        )
    for role in ["target", "draft"] if manifest.get("draft") is not None else ["target"]:
        record = manifest.get(role)
        if not isinstance(record, dict) or not isinstance(record.get("files"), dict):
            raise ModelError(f"{path} does not describe its {role}. {GET_AGAIN}")
        _check_entries(path, record, _RECORD_ENTRIES, f"{role}.")
        is_for_torch = "device" in record and ModelFolder(path, record).has_safetensors
        if is_for_torch and not (record.get("quantization") or {}).get("weight_format"):
            raise ModelError(f"{path} has no valid {role}.quantization. {GET_AGAIN}")
    _check_entries(path, manifest, _MANIFEST_ENTRIES, "")
    return manifest


def _of_type(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def _by_file_name(kind: type) -> Callable[[Any], bool]:
    return lambda value: (
        isinstance(value, dict)
        and all(_FILE_NAME.fullmatch(name) and type(each) is kind for name, each in value.items())
    )


def _is_limit(value: Any) -> bool:
    return value is None or (type(value) is int and value > 0)


# Each entry may be absent. A dict of checks stands for an object with those entries.
_MANIFEST_ENTRIES: Json = {
    "libraries": _of_type(dict),
    "report": {"warnings": lambda value: type(value) is list and all(map(_of_type(str), value))},
}
_RECORD_ENTRIES: Json = {
    "files": _by_file_name(int),
    "checksums": _by_file_name(str),
    "source": _of_type(str),
    "revision": _of_type(str, type(None)),
    "key": _of_type(str),
    "quantization": lambda value: (
        value is None
        or (type(value) is dict and isinstance(value.get("weight_format"), str | None))
    ),
    "device": _of_type(str),
    "shapes": {"max_context": _is_limit, "max_batch": _is_limit},
    "translated": _of_type(bool),
    "dropped_layers": _of_type(list),
    "healing": _of_type(dict),
    "head": _of_type(str),
}


def _check_entries(path: Path, entries: Json, checks: Json, prefix: str) -> None:
    for name in filter(entries.__contains__, checks):
        value, check = entries[name], checks[name]
        if not (isinstance(value, dict) if isinstance(check, dict) else check(value)):
            raise ModelError(f"{path} has no valid {prefix}{name}. {GET_AGAIN}")
        if isinstance(check, dict):
            _check_entries(path, value, check, f"{prefix}{name}.")


def _with_weights(graphs: list[Path]) -> list[Path]:
    return [file for graph in graphs for file in (graph, graph.with_suffix(".bin"))]


def _check_files(folder: ModelFolder) -> None:
    sizes = folder.record.get("files") or {file.name: None for file in _with_weights(folder.graphs)}
    for name, size in sizes.items():
        file = folder.path / name
        if not file.is_file():
            raise ModelError(f"{file} is missing. {GET_AGAIN}")
        # Git may change a text file's line endings, and a damaged one fails to parse anyway.
        if (
            size is not None
            and file.suffix not in (".xml", ".json")
            and file.stat().st_size != size
        ):
            raise ModelError(
                f"{file} is damaged: it has {file.stat().st_size} bytes, not {size}. " + GET_AGAIN
            )
