"""Reads the scaling of a GGUF file's rotary positions, from its keys and its tensors."""

from collections.abc import Mapping

from intel_spec.models.families.config import UndescribedError
from intel_spec.models.gguf.file import GgufTensor
from intel_spec.models.gguf.keys import Keys
from intel_spec.models.storage.bundle import Json

DIVISORS = "rope_freqs.weight"  # of the frequencies, which is how Llama 3's scaling is stored
LONGROPE = {f"{each}_factor": f"rope_factors_{each}.weight" for each in ("short", "long")}


def scaling_of(given: Keys, tensors: Mapping[str, GgufTensor], context: int) -> Json | None:
    """As in llama.cpp, a factor that has no type is linear."""
    given.only("rope.scaling.type", "none", "linear", "yarn", "longrope")
    kind = given.get("rope.scaling.type", "linear")
    factors = [given.optional(name) for name in ("rope.scaling.factor", "rope.scale_linear")]
    factor = 1.0 if kind == "none" else next(filter(None, factors), 1.0)
    name = "rope.scaling.original_context_length"
    original = given.size(name, most=2**31) if given.get(name) else context
    given.ignore(r"rope\.scaling\.finetuned")
    if kind == "yarn" and not tensors.keys() & {DIVISORS, *LONGROPE.values()}:
        return _yarn(given) | {"factor": factor, "original_max_position_embeddings": original}
    given.ignore(r"rope\.scaling\.yarn_.*")
    if by_pair := _by_pair(tensors):
        given.only("rope.scaling.type", "none", "linear", "longrope")
        for each in "rope.scaling.factor", "rope.scale_linear":
            given.only(each, 0, 1)
        return by_pair | {
            "rope_type": "longrope",
            "attention_factor": given.number("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    given.only("rope.scaling.type", "none", "linear")
    given.only("rope.scaling.attn_factor", 1)
    return {"rope_type": "linear", "factor": factor} if factor != 1 else None


def _by_pair(tensors: Mapping[str, GgufTensor]) -> Json:
    names = dict.fromkeys(LONGROPE, DIVISORS) if DIVISORS in tensors else LONGROPE
    if not tensors.keys() & names.values():
        return {}
    if missing := set(names.values()) - tensors.keys():
        raise UndescribedError(f"it lacks the tensor {min(missing)}")
    return {entry: tensors[name].floats().reshape(-1).tolist() for entry, name in names.items()}


def _yarn(given: Keys) -> Json:
    """The converter gives one key to a factor of the usual scale and to a scale in its place.

    The usual scale is above 1. Makers state a factor to lower it, and a scale to repeat it.
    """
    given.only("rope.scaling.yarn_ext_factor", 1, -1)
    stated = given.number("rope.scaling.yarn_attn_factor", 1.0)
    scale = stated * given.number("rope.scaling.attn_factor", 1.0)
    entries = {
        n: given.get(f"rope.scaling.yarn_{n}") for n in ("beta_fast", "beta_slow", "truncate")
    }
    if stated > 1:
        entries["attention_factor"] = scale
    elif scale != 1:
        entries["attn_factor"] = scale
    return {"rope_type": "yarn"} | {n: value for n, value in entries.items() if value is not None}
