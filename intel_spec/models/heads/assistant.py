"""Gemma 4's assistant, whose layers attend to the keys and values of the target's last ones."""

from dataclasses import replace

from intel_spec.models.families import describe
from intel_spec.models.families.config import Config, UndescribedError
from intel_spec.models.heads.common import borrowed, make_head, nested, require_equal
from intel_spec.models.heads.description import DraftHead, Joint
from intel_spec.models.layers.description import Description, Tap
from intel_spec.models.layers.weights import Linear


def assistant(config: Config, target: Description) -> DraftHead:
    # Its centroids only spare it some rows of its output head, and we score every row.
    config.ignore("use_ordered_embeddings|num_centroids|centroid_.*|tie_word_embeddings")
    own = {"model_type": "gemma4_text", "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    model = describe(nested(config, "text_config") | own)
    require_equal("width", config.size("backbone_hidden_size", 1536), target.width)
    require_equal("vocabulary", model.vocabulary, target.vocabulary)
    # By whether they have a window: the target's last layer that makes keys, and its own first.
    lenders = {bool(m.window): n for n, m in target.attentions.items() if m.source is None}
    firsts: dict[bool, int] = {}
    blocks, taps = [], [Tap(len(target.blocks) - 1, "normed")]
    for number, mixer in model.attentions.items():
        lender = lenders.get(bool(mixer.window), -1)
        theirs = target.attentions.get(lender)
        if not theirs or theirs.head_size != mixer.head_size or mixer.heads % theirs.kv_heads:
            raise UndescribedError(f"the target has no keys that fit its layer {number}")
        if (first := firsts.setdefault(bool(mixer.window), number)) == number:
            taps += Tap(lender, "keys"), Tap(lender, "values")
        key, source = borrowed(theirs.key), None if first == number else first
        mixer = replace(mixer, key=key, value=key, key_norm=None, value_norm=None)
        mixer = replace(mixer, source=source, mask="cache")
        blocks.append(replace(model.blocks[number], mixer=mixer))
    return make_head(
        model,
        target,
        kind="Gemma 4 assistant",
        manner="assistant",
        taps=tuple(taps),
        blocks=tuple(blocks),
        embedding=borrowed(target.embedding),
        embedding_scale=target.embedding_scale,
        output=replace(model.output, tied_to=None),
        logit_cap=0.0,
        joint=Joint(None, None, Linear("model.pre_projection", 2 * target.width, model.width)),
        feedback=Linear("model.post_projection", model.width, target.width),
    )
