"""Carries a checkpoint's tokenizer, chat template and generation config over, byte for byte.

transformers would write them anew as it understood them, which is not always what they say.
"""

from pathlib import Path
from typing import Any

from intel_spec.environment import is_installed
from intel_spec.errors import summarize
from intel_spec.models.sources import Source
from intel_spec.models.storage.bundle import ENCODER_DECODERS, read_json
from intel_spec.models.storage.contents import (
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    copy_files,
    names_in,
)
from intel_spec.progress import say
from intel_spec.text.loading import has_tokenizer, reading_tokenizer


def export_task(source: Source) -> str:
    return f"{ENCODER_DECODERS.get(source.folder.model_type, 'text-generation')}-with-past"


def check_settings(source: Source) -> None:
    """People edit these by hand, and a fault in a copy would name a file that is not theirs."""
    path = source.folder.path
    for name in sorted(names_in(path, (GENERATION_CONFIG, "tokenizer_config.json"))):
        read_json(path / name)


def copy_tokenizer(source: Source, folder: Path) -> None:
    """Replaces whatever a library saved there. The model's own code goes along if it is trusted."""
    path = source.folder.path
    for name in names_in(folder, TOKENIZER_FILES):
        (folder / name).unlink()
    code = ["*.py"] if source.trusted else []
    copy_files(names_in(path, (*TOKENIZER_FILES, "*.model", "*.tiktoken", *code)), path, folder)
    if has_tokenizer(path) and not (path / "tokenizer.json").exists():
        # With it, loading the bundle needs neither SentencePiece nor a conversion.
        tokenizer = _load(source, path)
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            backend.save(str(folder / "tokenizer.json"))
        own_names = set(tokenizer.vocab_files_names.values())
        copy_files(names_in(path, own_names), path, folder)


def copy_text_files(source: Source, folder: Path) -> None:
    copy_tokenizer(source, folder)
    path = source.folder.path
    copy_files(names_in(path, (GENERATION_CONFIG, *PROCESSOR_FILES)), path, folder)


def convert_tokenizer(source: Source, folder: Path) -> None:
    """Writes the folder's tokenizer as the graphs that OpenVINO GenAI runs."""
    if not has_tokenizer(folder):
        return
    if not is_installed("openvino_tokenizers"):  # whose releases trail OpenVINO's
        say("  OpenVINO GenAI will lack this model's tokenizer, which takes openvino-tokenizers.")
        return
    import openvino as ov
    from openvino_tokenizers import convert_tokenizer as convert

    tokenizer = _load(source, folder)
    if not source.folder.is_encoder_decoder:
        tokenizer.padding_side = tokenizer.truncation_side = "left"
    try:
        graphs = convert(tokenizer, with_detokenizer=True)
    except Exception as error:  # it raises anything for a tokenizer that it does not know
        say(f"  OpenVINO GenAI will lack this model's tokenizer ({summarize(error)}).")
        return
    for name, graph in zip(("tokenizer", "detokenizer"), graphs, strict=True):
        ov.save_model(graph, folder / f"openvino_{name}.xml")


def _load(source: Source, folder: Path) -> Any:
    from intel_spec.text.pretrained import load_pretrained

    with reading_tokenizer(folder):
        return load_pretrained(folder, source.trusted, source.folder.model_type == "whisper")
