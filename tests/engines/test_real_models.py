"""SmolLM2 from the hub."""

import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM, AutoTokenizer

from intel_spec import Session, SpeculativeModelForCausalLM
from intel_spec.engines.base.conformance import logits_of
from intel_spec.text.pretrained import wrap
from support.checks import (
    NPUW_ON_CPU,
    assert_accepted_and_rejected,
    assert_equal_up_to_a_near_tie,
    idle_runner,
    mean_kl,
    new_ids,
    open_runner,
)
from support.vision import chat_about

pytestmark = pytest.mark.slow

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
load = SpeculativeModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def pair(exported):
    """At INT8 and at an INT4 that the NPU takes too, which disagree often enough."""
    return exported(SMALL, draft_model=SMALL, draft_sym=True)


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    model, folder = AutoModelForCausalLM.from_pretrained(SMALL), tmp_path_factory.mktemp("shallow")
    for layer in model.model.layers[14:18]:
        layer.mlp.down_proj.weight.data.zero_()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["int8", "int4"])
def folders(request, library, pair):
    """A target of that precision, and a draft for it."""
    return (pair, pair / "draft") if request.param == "int8" else (pair / "draft", pair)


@pytest.fixture(scope="module")
def prompt():
    text = "Tell a long story about a lighthouse keeper who repairs clocks."
    return wrap(AutoTokenizer.from_pretrained(SMALL)).encode_turn(text)


@pytest.fixture(scope="module")
def text(pair, prompt):
    return prompt + new_ids(load(pair), prompt, max_new_tokens=100)[0]


def test_64_tokens_at_once_equal_64_steps(folders, text):
    runner = open_runner(folders[0], kernels="native")
    np.testing.assert_array_equal(
        logits_of(runner, text[:64]), logits_of(runner, text[:64], step=1)
    )


def test_native_kernels_follow_stock_kernels(folders, text, request):
    stock, native = (
        logits_of(open_runner(folders[0], kernels=k), text) for k in ("stock", "native")
    )
    assert (
        mean_kl(stock, native)
        < {"int8": 0.001, "int4": 0.01}[request.node.callspec.params["folders"]]
    )


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.7, "seed": 1}])
def test_256_speculative_ids_equal_plain_ids(folders, prompt, options):
    model = load(folders[0], draft_model=folders[1], kernels="native")
    options = options | {"max_new_tokens": 256, "eos_token_id": None}
    fast, stats = new_ids(model, prompt, assistant_confidence_threshold=0.4, **options)
    assert fast == new_ids(model, prompt, speculate=False, **options)[0]
    assert len(fast) == 256
    assert_accepted_and_rejected(stats)


@pytest.mark.parametrize(
    ("target", "draft", "options"),
    [
        ("ir", "ir", {"kernels": "stock"}),
        ("ir", "ir", NPUW_ON_CPU | {"max_context": 128}),
        ("ir", "ir", NPUW_ON_CPU | {"device": "cpu", "draft_device": "npu", "max_context": 128}),
        ("checkpoint", "checkpoint", {"backend": "torch", "max_context": 128}),
        ("checkpoint", "ir", {"backend": "torch", "max_context": 128}),
    ],
    ids=["stock", "npuw", "native+npuw", "torch", "torch+native"],
)
def test_every_engine_gives_its_plain_text(pair, shallow, prompt, target, draft, options):
    draft = pair / "draft" if draft == "ir" else shallow
    model = load(pair if target == "ir" else SMALL, draft_model=draft, **options)
    plain, _ = new_ids(model, prompt, max_new_tokens=24, speculate=False)
    fast, stats = new_ids(model, prompt, max_new_tokens=24, num_assistant_tokens=3)
    assert_equal_up_to_a_near_tie(idle_runner(model), prompt, plain, fast, gap=0.05)
    assert_accepted_and_rejected(stats)


def test_an_fp32_export_from_the_hub_gives_the_tokens_of_transformers(pair, prompt):
    model = load(SMALL, draft_model=pair / "draft", weight_format="fp32")
    reference = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=64)[0, len(prompt) :]
    ids, stats = new_ids(model, prompt, max_new_tokens=64, num_assistant_tokens=3)
    assert ids == expected.tolist()
    assert_accepted_and_rejected(stats)


@pytest.mark.slow
def test_smolvlm_describes_a_picture_as_transformers_does(library, exported):
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (640, 160), "white")
    pen = ImageDraw.Draw(image)
    pen.ellipse((40, 20, 160, 140), "red")
    pen.rectangle((460, 20, 580, 140), "blue")
    chat = chat_about(image, text="Describe this picture.")
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(name)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    expected = model.generate(**inputs, max_new_tokens=40)[0, inputs.input_ids.shape[1] :].tolist()
    exact = Session(exported(name, weight_format="fp32")).generate(chat, max_new_tokens=40)
    assert exact.token_ids == expected

    session = Session(exported(name), draft_model="HuggingFaceTB/SmolLM2-135M-Instruct")
    plain = session.generate(chat, max_new_tokens=60, speculate=False)
    fast = session.generate(chat, max_new_tokens=60, num_assistant_tokens=3)
    assert fast.token_ids == plain.token_ids
    assert 0 < fast.stats.accepted_tokens < fast.stats.drafted_tokens
    assert {"red", "blue"} <= set(re.findall("[a-z]+", plain.text.lower()))
