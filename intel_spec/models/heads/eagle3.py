"""EAGLE-3, which reads an early, a middle and a late layer. Its formats number those apart."""

from dataclasses import replace

from intel_spec.models.families.config import Config
from intel_spec.models.heads.common import describe_layers, make_head, nested, norm_like, read_taps
from intel_spec.models.heads.description import Digest, DraftHead, Joint
from intel_spec.models.layers.description import Description, Tap
from intel_spec.models.layers.weights import Linear
from intel_spec.models.storage.bundle import Json

TAPS = "eagle_aux_hidden_state_layer_ids"
_OPTIONS = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"
# The trainers copy these from the target's config, and their layers read none of them.
_INERT = "draft_vocab_size", "target_(hidden_size|model_type)", "layer_types", "sliding_window"


def usual_taps(target: Description) -> list[int]:
    """Gives the layers whose outputs it reads unless its config says otherwise."""
    depth = target.depth
    return [1, depth // 2 - 1, depth - 4]


def speculators(config: Config, target: Description) -> DraftHead:
    """This format numbers the layers' inputs."""
    taps = read_taps(config, TAPS, target, 1, usual_taps(target))
    head = _eagle3(config, _windowed_layers(config, nested(config), target), target, taps)
    return replace(head, copies_embeddings=config.get("embed_requires_grad") is False)


def _windowed_layers(config: Config, entries: Json, target: Description) -> Description:
    """The library gives a window to the layers that its list names, whatever their type."""
    own = Config(entries, "transformer_layer_config")
    own.ignore("use_sliding_window")
    size, listed = int(own.optional("sliding_window")), own.get("layer_types")
    model = describe_layers(config, own.unread(), target)
    kinds = own.each("layer_types", ["full_attention"] * len(model.blocks)) if listed else ()
    if any(
        each != "full_attention" and not (each == "sliding_attention" and size) for each in kinds
    ):
        raise own.unknown("layer_types")
    windows = {n: size for n, each in enumerate(kinds) if each == "sliding_attention"}
    blocks = (
        replace(model.blocks[n], mixer=replace(mixer, window=windows.get(n, 0)))
        for n, mixer in model.attentions.items()
    )
    return replace(model, blocks=tuple(blocks))


def original(config: Config, target: Description) -> DraftHead:
    """EAGLE's own format, and SpecForge's, which numbers outputs. Their layers are Llama's."""
    has_own = config.get("eagle_config")
    own = Config(nested(config, "eagle_config") if has_own else {}, "eagle_config")
    own.only("use_aux_hidden_state", True)
    taps = read_taps(own, TAPS, target, 0, usual_taps(target))
    own.check_all_is_read()
    config.only("use_sliding_window", False)
    config.ignore("|".join([*_OPTIONS, *_INERT]))
    layers = config.unread() | {"model_type": "llama"}
    return _eagle3(config, describe_layers(config, layers, target), target, taps)


def _eagle3(
    config: Config, model: Description, target: Description, taps: tuple[Tap, ...]
) -> DraftHead:
    keeps_normed, norms_all, norms_each, feeds_normed = (bool(config.get(n)) for n in _OPTIONS)
    if norms_all and norms_each:
        raise config.unknown("fc_norm")
    first, mixer, tapped = model.blocks[0], model.attentions[0], len(taps) * model.width
    query, key, value = (
        replace(each, inputs=2 * model.width) for each in (mixer.query, mixer.key, mixer.value)
    )
    norms = [norm_like(model, "input_norm", tapped)] if norms_all else []
    if norms_each:
        norms = [norm_like(model, f"fc_norm.{n}") for n in range(len(taps))]
    wide = replace(first, mixer=replace(mixer, query=query, key=key, value=value))
    return make_head(
        model,
        target,
        kind="EAGLE-3",
        manner="chain",
        taps=taps,
        blocks=(wide, *model.blocks[1:]),
        digest=Digest(Linear("model.fc", tapped, model.width), tuple(norms)),
        joint=Joint(
            first.before_mixer, norm_like(model, "layers.0.hidden_norm"), None, keeps_normed
        ),
        feeds_normed=feeds_normed,
    )
