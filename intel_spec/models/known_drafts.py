"""Looks up the published draft of a model, or of a copy of it in another format, by its name."""

import functools
import re
import tomllib
from importlib.resources import files
from typing import Any

from intel_spec.models.ollama import REGISTRY

# Words that say how a copy is stored. Any other word may mean other weights, such as a tuned model.
_FORMATS = (
    r"gguf|awq|gptq|autoround|inc|ov|openvino|quantized|qat|unquantized|imatrix|i1|latest|"
    r"dynamic|block|cw|a?sym|int\d|\dbits?|(?:b|nv|mx)?fp?\d+|w\da\d+(?:-g\d+)?|[it]?q\d(?:_\w+)?"
)
_SUFFIXES = rf"(?:[-_.:](?:{_FORMATS}))*"
_LIBRARY = re.compile(rf"^(?:{re.escape(REGISTRY)}/)?library/")


def known_draft(name: str) -> str | None:
    """Takes a hub id, with any host and tag, or a name from Ollama's library."""
    name = _LIBRARY.sub("", name.lower()).removeprefix("https://").removeprefix("http://")
    repository = name.partition(":")[0].rstrip("/").rpartition("/")[2]
    for pair in known_pairs():
        if "/" in name:
            matches = (re.fullmatch(_copies_of(each), repository) for each in pair["models"])
        else:
            matches = (re.fullmatch(_tags_of(each), name) for each in pair.get("ollama", ()))
        if any(matches):
            return str(pair["draft"])
    return None


@functools.cache
def known_pairs() -> list[dict[str, Any]]:
    text = (files("intel_spec.models") / "known_drafts.toml").read_text("utf-8")
    return list(tomllib.loads(text)["pair"])


def _copies_of(model: str) -> str:
    """Some put the maker before the name, as in Qwen_Qwen3-8B-GGUF and Meta-Llama-3.1-8B."""
    maker, name = map(re.escape, model.lower().split("/"))
    return f"(?:{maker}[_.])?(?:meta-)?{name}{_SUFFIXES}"


def _tags_of(model: str) -> str:
    return f"{re.escape(model)}(?:-instruct)?{_SUFFIXES}"
