"""Reads an mmproj file, in which llama.cpp keeps the vision encoder of a model."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from intel_spec.errors import ModelError
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.families.vision import Vision, describe_vision
from intel_spec.models.gguf.file import GgufTensor, read_gguf
from intel_spec.models.gguf.keys import Keys
from intel_spec.models.readers.tensors import FLOAT_KINDS, Floats, Tensor
from intel_spec.models.storage.bundle import Json

# By architecture: the projector's type, and the token that holds an image's place.
_ENCODERS = {
    "llama": ("idefics3", "<image>"),
    **dict.fromkeys(["qwen35", "qwen35moe"], ("qwen3vl_merger", "<|image_pad|>")),
}
_OFF = ("has_audio_encoder", "has_text_encoder", "has_llava_projector", "use_silu")
_QWEN_TOKENS = 8, 4096  # the least and the most for an image in llama.cpp, where a file is silent
# Names that the gguf package's own table does not take as they are.
_ALIASES = {
    r"^model\.visual\.merger\.norm": "v.post_ln",
    r"^model\.visual\.merger\.linear_fc1": "mm.0",
    r"^model\.visual\.merger\.linear_fc2": "mm.2",
    r"^model\.visual": "visual",
}


@dataclass(frozen=True)
class Projector:
    """An mmproj file that fits a model, with the two configs that their checkpoint had."""

    file: Path
    config: Json  # in which the language model's is nested
    preprocessor: Json
    name: object  # of the model from which it was made


def can_see(metadata: Json) -> bool:
    """Whether a projector could give this language model images."""
    _, placeholder = _ENCODERS.get(str(metadata.get("general.architecture")), (None, None))
    tokens = metadata.get("tokenizer.ggml.tokens")
    return isinstance(tokens, list) and placeholder in tokens


def choose_projector(model: Path, metadata: Json, config: Json, files: list[Path]) -> Projector:
    """Takes the file that fits and is named most like the model, or says why there is none."""
    if not can_see(metadata):
        raise UndescribedError("of GGUF files only those of SmolVLM and Qwen3.5 can")
    fitting, reasons = [], []
    for file in files:
        try:
            fitting.append(_read(file, metadata, config))
        except (UndescribedError, ModelError) as reason:
            reasons.append(f"{file.name} does not serve it ({reason})")
    if not fitting:
        raise UndescribedError(" and ".join(reasons[:3]) or "no mmproj file lies beside it")

    def likeness(each: Projector) -> tuple[bool, float]:
        names = difflib.SequenceMatcher(None, each.file.name.lower(), model.name.lower())
        return each.name == metadata.get("general.name"), names.ratio()

    return max(fitting, key=likeness)


def read_encoder(file: Path, vision: Vision) -> dict[str, Tensor]:
    """Gives the tensors by the checkpoint's names. Floats stay in the mapped file."""
    shapes, tensors = vision.shapes(), {}
    for name, held in _find(read_gguf([file])[1], vision).items():
        if len(held) == 1 and (kind := held[0].kind.lower()) in FLOAT_KINDS:
            tensors[name] = Tensor(kind, shapes[name], held[0].data.reshape(-1))
        else:
            frames: list[Floats] = [each.floats() for each in held]
            values = np.stack(frames, axis=2) if len(frames) > 1 else frames[0]
            tensors[name] = Tensor("f32", shapes[name], np.ravel(values).view(np.uint8))
    return tensors


def _read(file: Path, model: Json, text: Json) -> Projector:
    metadata, held = read_gguf([file])
    given, (kind, placeholder) = Keys(metadata, "clip"), _ENCODERS[model["general.architecture"]]
    if given.get("vision.projector_type", given.get("projector_type")) != kind:
        raise given.unknown("projector_type")
    due = {
        "has_vision_encoder": True,
        "use_gelu": True,
        "vision.projection_dim": text["hidden_size"],
    }
    for name, value in due.items():
        if given.get(name) != value:
            raise given.unknown(name)
    config, preprocessor = (_smolvlm if kind == "idefics3" else _qwen)(given, text)
    config["vision_config"] |= {
        "hidden_size": given.size("vision.embedding_length"),
        "intermediate_size": given.size("vision.feed_forward_length"),
        "patch_size": given.size("vision.patch_size"),
    }
    config |= {
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "image_token_id": model["tokenizer.ggml.tokens"].index(placeholder),
    }
    for name in "image_mean", "image_std":
        preprocessor[name] = given.array(f"vision.{name}", [float], least=3)[:3]
    given.check_the_rest(dict.fromkeys(_OFF, (False,)))
    _find(held, describe_vision(config))
    return Projector(file, config, preprocessor, metadata.get("general.name"))


def _smolvlm(given: Keys, text: Json) -> tuple[Json, Json]:
    tile = given.size("vision.image_size")
    vision = {
        "image_size": tile,
        "num_hidden_layers": given.size("vision.block_count", most=1024),
        "num_attention_heads": given.size("vision.attention.head_count"),
        "layer_norm_eps": given.number("vision.attention.layer_norm_epsilon"),
    }
    merge = given.size("vision.projector.scale_factor")
    return (
        {"model_type": "idefics3", "scale_factor": merge, "vision_config": vision},
        {"size": {"longest_edge": given.size("vision.preproc_image_size", 4 * tile)}},
    )


def _qwen(given: Keys, text: Json) -> tuple[Json, Json]:
    given.get("vision.attention.layer_norm_epsilon")  # which is the language model's
    depth, patch = given.size("vision.block_count", most=1024), given.size("vision.patch_size")
    if any(given.each("vision.is_deepstack_layers", [False] * depth)):
        raise given.unknown("vision.is_deepstack_layers")
    merge = given.size("vision.spatial_merge_size", 2)
    vision = {
        "depth": depth,
        "num_heads": given.size("vision.attention.head_count"),
        "num_position_embeddings": (given.size("vision.image_size") // patch) ** 2,
        "spatial_merge_size": merge,
        "out_hidden_size": text["hidden_size"],
    }
    limits = {
        f"{end}_pixels": given.size(f"vision.image_{end}_pixels", n * (merge * patch) ** 2, 2**31)
        for end, n in zip(("min", "max"), _QWEN_TOKENS, strict=True)
    }
    return {"model_type": text["model_type"].removesuffix("_text"), "vision_config": vision}, limits


def _find(held: dict[str, GgufTensor], vision: Vision) -> dict[str, list[GgufTensor]]:
    """Gives what holds each of the encoder's tensors. The patches' is cut into its frames."""
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, len(vision.blocks))
    rest, found = _unswapped(held, vision.patches.rows), {}
    for name, whole in vision.shapes().items():
        alias = name
        for ours, theirs in _ALIASES.items():
            alias = re.sub(ours, theirs, alias)
        names, shape = [table.get_name(alias, (".weight", ".bias")) or alias], whole
        if len(whole) == 5:
            names, shape = [names[0], f"{names[0]}.1"], whole[:2] + whole[3:]
        for each in names:
            if each not in rest:
                raise UndescribedError(f"it lacks the tensor {each}")
            if rest[each].shape != shape:
                raise UndescribedError(f"it has the wrong shape for {each}")
        found[name] = [rest.pop(each) for each in names]
    if rest:
        raise UndescribedError(f"the encoder has no place for its tensor {min(rest)[:100]}")
    return found


def _unswapped(held: dict[str, GgufTensor], width: int) -> dict[str, GgufTensor]:
    """Older converters gave each of a feed-forward's two matrices the other's name."""
    down = held.get("v.blk.0.ffn_down.weight")
    if not down or down.shape[0] == width:
        return dict(held)
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("ffn_up|ffn_down", lambda m: other[m[0]], n): t for n, t in held.items()}
