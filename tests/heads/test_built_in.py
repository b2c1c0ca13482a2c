"""The MTP heads that come inside checkpoints, against transformers' own."""

import pytest
import torch
from transformers import DynamicCache, modeling_layers

from intel_spec import Session, export_bundle
from support.built_in import BUILT_IN, save_with_head
from support.checks import FINE
from support.heads import first_logits, relative_error
from support.tiny import load_model

pytestmark = pytest.mark.usefixtures("library")

PROMPT = list(range(40, 70))


@torch.no_grad()
def logits_by_transformers(folder):
    model, ids, states = load_model(folder), torch.tensor([PROMPT]), []
    has_streams = hasattr(model.model, "hyper_connection_mixer")
    tapped = model.model.layers[-1] if has_streams else model.model.norm
    tapped.register_forward_hook(lambda *call: states.append(call[-1]))
    model(ids, use_cache=False)
    # It finds GLM's head by the number that the layer has in the real model.
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{len(model.model.layers)}\."]
    model.config.num_mtp_layers = 1
    for kinds in "layer_types", "mlp_layer_types":
        if listed := getattr(model.config, kinds, None):
            setattr(model.config, f"mtp_{kinds}", listed[1:2])
    head = modeling_layers.MtpModel.from_pretrained(model)
    positions, cache = torch.arange(len(PROMPT) - 1)[None], DynamicCache(config=head.config)
    return head(ids[:, 1:], states[0][:, :-1], None, positions, cache)[1][0, 0].numpy()


@pytest.mark.parametrize("family", ["qwen3_next", "qwen4_moe_text", "glm4_moe_lite"])
def test_its_first_guess_has_the_logits_of_transformers(tmp_path, family):
    folder = save_with_head(tmp_path, family)
    bundle = export_bundle(tmp_path / "out", model=folder, draft_weight_format="int8", report=False)
    actual = first_logits(Session(bundle, **FINE), PROMPT, 1)[0]
    assert relative_error(actual, logits_by_transformers(folder)) < 0.06


@pytest.mark.parametrize("family", BUILT_IN)
def test_it_drafts_unasked_and_leaves_the_text_as_it_is(tmp_path, family):
    session = Session(save_with_head(tmp_path, family))
    options = {"max_new_tokens": 80, "do_sample": True, "seed": 1, "temperature": 3.0}
    fast = session.generate(PROMPT, num_assistant_tokens=3, **options)
    assert fast.token_ids == session.generate(PROMPT, speculate=False, **options).token_ids
    assert 0 < fast.stats.accepted_tokens < fast.stats.drafted_tokens
