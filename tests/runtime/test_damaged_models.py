"""Models whose logits are not numbers, and drafts that can guess no more."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from starlette.testclient import TestClient

from intel_spec import IntelSpecError, Session, SpeculativeModelForCausalLM
from intel_spec.serving.app import create_app
from intel_spec.serving.transport.options import ServerOptions
from support.checks import left_padded, new_ids
from support.tiny import VOCABULARY, byte_tokenizer

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT = [40, 50, 60, 70, 80]


def spoil(bundle, folder, part, token=None, has_checksums=False):
    """A copy with a NaN for one scale: of a token's embedding, or else of a layer's weights."""
    shutil.copytree(bundle, folder)
    name = "down_proj" if token is None else "embed_tokens"
    scale = next(
        layer.find("data")
        for layer in ElementTree.parse(folder / part / "openvino_model.xml").iter("layer")
        if name in layer.get("name") and layer.get("name").endswith("/scale")
    )
    with (folder / part / "openvino_model.bin").open("r+b") as weights:
        weights.seek(int(scale.get("offset")) + 2 * (token or 0))
        weights.write(np.float16("nan").tobytes())
    manifest = json.loads((folder / "intel_spec.json").read_text())
    if not has_checksums:
        del manifest["target"]["checksums"]
    (folder / "intel_spec.json").write_text(json.dumps(manifest))
    return folder


def test_weights_that_changed_after_their_export_are_refused_at_load(bundle, tmp_path):
    whole = shutil.copytree(bundle, tmp_path / "whole") / "openvino_model.bin"
    Session(whole.parent)
    bad = spoil(bundle, tmp_path / "bad", ".", has_checksums=True) / whole.name
    shutil.copystat(whole, bad)
    shutil.copy2(bad, whole)
    with pytest.raises(IntelSpecError, match=r"model\.bin is damaged: the checksum"):
        Session(whole.parent)


@pytest.mark.parametrize(
    "options", [{}, {"num_assistant_tokens": 3}, {"do_sample": True, "seed": 1}]
)
def test_a_draft_with_a_nan_is_dropped_with_one_warning(library, bundle, tmp_path, caplog, options):
    model = load(folder := spoil(bundle, tmp_path / "bad", "draft"))
    plain = new_ids(model, PROMPT, max_new_tokens=400, speculate=False, **options)[0]
    assert new_ids(model, PROMPT, max_new_tokens=400, **options)[0] == plain
    new_ids(model, PROMPT, num_assistant_tokens=3)
    assert caplog.text.count(f"The draft {folder / 'draft'} gives logits that are not") == 1


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"repetition_penalty": 2.0}, {"num_beams": 2}]
)
def test_a_target_with_a_nan_is_an_error_that_names_it(bundle, tmp_path, kernels, options):
    model = load(folder := spoil(bundle, tmp_path / "bad", "."), kernels=kernels)
    with pytest.raises(IntelSpecError, match=f"The model {folder} gives logits that are not"):
        new_ids(model, PROMPT, **options)


def test_a_nan_fails_only_the_requests_that_meet_it(library, bundle, model, tmp_path):
    bad = Session(
        folder := spoil(bundle, tmp_path / "bad", ".", VOCABULARY - 1), prefix_cache=False
    )
    with TestClient(create_app(bad, ServerOptions(("tiny",)), {})) as http:
        body = {"temperature": 0, "max_tokens": 4}
        failed = http.post("/v1/completions", json=body | {"prompt": [VOCABULARY - 1] * 200})
        later = http.post("/v1/completions", json=body | {"prompt": PROMPT})
    assert (failed.status_code, str(folder) in failed.json()["error"]["message"]) == (500, True)
    due = byte_tokenizer().decode(new_ids(model, PROMPT, max_new_tokens=4)[0])
    assert later.json()["choices"][0]["text"] == due


def test_the_end_of_the_drafts_context_is_mentioned_once(bundle, checkpoint, exported, caplog):
    model = load(bundle, draft_model=exported(checkpoint(max_position_embeddings=32)))
    for _ in range(2):
        new_ids(model, PROMPT, max_new_tokens=60, num_assistant_tokens=3)
    assert caplog.text.count("stops guessing past its 32 tokens") == 1


@pytest.mark.parametrize("bound", [{"cache_size": 0.0004}, {"max_batch": 1}])
def test_guidance_finds_room_in_a_tight_cache(library, bundle, model, bound):
    batch = left_padded([[n, *range(3, 120)] for n in range(2)]) | {"guidance_scale": 1.5}
    assert load(bundle, **bound).generate(**batch).equal(model.generate(**batch))


def test_an_odd_default_is_left_out_and_the_others_hold(bundle, tmp_path, caplog):
    folder = shutil.copytree(bundle, tmp_path / "model")
    defaults = {"temperature": 0.6, "top_k": -1, "top_p": 7, "max_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    options = {"do_sample": True, "seed": 3}
    due = new_ids(load(bundle), PROMPT, temperature=0.6, top_k=0, max_new_tokens=9, **options)[0]
    assert new_ids(load(folder), PROMPT, **options)[0] == due
    assert "top_p=7" in caplog.text
