"""The keys that the trainers of heads write, each of which is honoured, passed over or refused."""

import pytest

from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.heads import describe_head
from intel_spec.models.layers.description import Tap
from support.heads import CONFIGS
from support.tiny import text_config

LAYER = CONFIGS["dspark"]["transformer_layer_config"]
DFLASH = LAYER | {"dflash_config": {"mask_token_id": 9, "target_layer_ids": [0, 1]}}
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 16, "use_sliding_window": True}


def head_of(config, family="llama"):
    return describe_head(config, describe(text_config(family) | {"model_type": family}))


def with_settings(**settings):
    return DFLASH | {"dflash_config": DFLASH["dflash_config"] | settings}


def test_what_trainers_copy_from_the_target_changes_nothing():
    copied = {"target_model_type": "qwen3", "sliding_window": 512, "use_sliding_window": False}
    assert head_of(CONFIGS["eagle3"] | copied) == head_of(CONFIGS["eagle3"])


def test_a_speculators_eagle_3_gets_the_window_that_its_list_asks_for():
    config = {"speculators_model_type": "eagle3", "eagle_aux_hidden_state_layer_ids": [1, 2]}
    config["vocab_size"] = LAYER["vocab_size"]
    layers = LAYER | SLIDING, LAYER | SLIDING | {"layer_types": None}
    heads = (head_of(config | {"transformer_layer_config": each}) for each in layers)
    assert [each.attentions[0].window for each in heads] == [16, 0]


def test_specforges_dspark_guesses_from_its_anchor_too():
    own = {"projector_type": "dspark", "markov_rank": 32, "confidence_head_alpha": 1.0}
    head = head_of(with_settings(**own, attention_mode="gqa") | {"block_size": 7})
    assert (head.kind, len(head.masks), head.block_guesses) == ("DSpark", 6, 7)
    assert head.follower.confidence.inputs == head.width


def test_dflash_scales_embeddings_as_its_target_unless_it_says_how():
    heads = (
        head_of(each, "gemma3_text") for each in (DFLASH, with_settings(input_embedding_scale=2))
    )
    assert [each.embedding_scale for each in heads] == [128**0.5, 2]


def test_layers_are_numbered_as_the_targets_checkpoint_does():
    assert head_of(with_settings(target_layer_ids=[1, 2]), "nemotron_h").taps == (Tap(0), Tap(1))
    with pytest.raises(UndescribedError, match="layer 0, which is the middle of a block"):
        head_of(DFLASH, "nemotron_h")


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (CONFIGS["eagle3"] | SLIDING, "use_sliding_window"),
        (with_settings(projector_type="domino"), "projector_type"),
        (with_settings(attention_mode="mla"), "attention_mode"),
        (with_settings(projector_type="dspark", markov_head_type="gated"), "markov_head_type"),
        (with_settings(markov_rank=32), "markov_rank"),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_refused_by_name(config, key):
    with pytest.raises(UndescribedError, match=key):
        head_of(config)
