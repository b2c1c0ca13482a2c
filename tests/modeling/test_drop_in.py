"""Scripts that were written for OVModelForCausalLM or AutoModelForCausalLM."""

import copy
import functools
import logging

import pytest
import torch
import transformers

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.engines.loaded import LoadedModel
from intel_spec.errors import UsageError
from support.checks import assert_accepted_and_rejected, left_padded, manifest_of, new_ids
from support.tiny import byte_tokenizer, tiny_model

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT = [40, 50, 60, 70, 80]
FOUR = {"num_assistant_tokens": 4, "max_new_tokens": 40}
optimum = functools.partial(pytest.importorskip, "optimum.intel")


@torch.no_grad()
def test_a_forward_call_gives_the_logits_and_the_loss(exact, reference):
    batch = left_padded([PROMPT, list(range(3, 250))])
    mask = batch["attention_mask"].bool()
    batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    batch["labels"] = batch["input_ids"].masked_fill(mask.cumsum(1) < 2, -100)
    for _ in range(2):  # the second finds the text in the prefix cache
        actual, expected = exact(**batch), reference(**batch)
        torch.testing.assert_close(actual.logits[mask], expected.logits[mask], atol=1e-3, rtol=0)
        assert actual.loss.item() == pytest.approx(expected.loss.item(), abs=1e-4)
    with pytest.raises(UsageError, match="output_hidden_states"):
        exact(**batch, output_hidden_states=True)
    with pytest.raises(UsageError, match="windows"):
        exact([[5] * 513])


def test_a_loop_written_by_hand(library, model):
    output, tokens = model(torch.tensor([PROMPT]), use_cache=True), []
    for _ in range(20):
        tokens.append(output.logits[0, -1].argmax().item())
        output = model([tokens[-1:]], past_key_values=output.past_key_values)
    assert tokens == new_ids(model, PROMPT)[0]


def test_the_pipeline_with_chats_and_batches(exact, reference, caplog):
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "A longer question")]

    def run(model):
        tokenizer = byte_tokenizer()
        tokenizer.pad_token = "<|endoftext|>"
        pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
        options = {"do_sample": False, "max_new_tokens": 12}
        return pipe(chats, batch_size=2, **options), pipe("Hey", **options), repr(pipe) != ""

    transformers.logging.enable_propagation()
    assert run(exact) == run(reference)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_saving_keeps_the_draft_the_defaults_and_other_files(library, bundle, tmp_path):
    model = load(bundle, export=True, torch_dtype="auto", device_map="cpu", compile=False)
    model.generation_config.max_new_tokens = 9
    (tmp_path / "notes.txt").write_text("mine")
    model.save_pretrained(tmp_path)
    again = load(tmp_path, config=transformers.AutoConfig.from_pretrained(bundle))
    again.save_pretrained(tmp_path)
    assert again.draft_engine
    assert again.config.model_type == "llama"
    assert len(new_ids(again, PROMPT)[0]) == 9
    assert new_ids(load(tmp_path), PROMPT, **FOUR)[0] == new_ids(model, PROMPT, **FOUR)[0]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_torch_backend_saves_a_bundle_and_searches_beams_in_one_slot(
    checkpoint, noisy_draft, reference, tmp_path
):
    load(checkpoint(), draft_model=noisy_draft, backend="torch").save_pretrained(tmp_path)
    model, ids = load(tmp_path), torch.tensor([PROMPT])
    assert model.draft_engine.backend == "torch"
    assert model.generate(ids, num_beams=3).equal(reference.generate(ids, num_beams=3))


def test_nothing_compiles_until_it_is_asked_for_and_to_moves_the_model(bundle, monkeypatch):
    devices, real = [], LoadedModel.load
    monkeypatch.setattr(LoadedModel, "load", lambda r: devices.append(r.device.label) or real(r))
    model = load(bundle, compile=False)
    assert model.to("CPU").eval() is model
    assert not devices
    model.compile()
    with pytest.raises(UsageError, match="no gpu here"):
        model.to("gpu")
    assert len(new_ids(model.to("cpu"), PROMPT)[0]) == 20
    assert devices == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("options", "weight_format"),
    [
        ({"quantization_config": {"bits": 8}}, "int8"),
        ({"load_in_8bit": True}, "int8"),
        ({"quantization_config": {"bits": 4}}, "int4"),
    ],
)
def test_quantizing_a_float_export(library, checkpoint, exported, tmp_path, options, weight_format):
    model = load(exported(checkpoint(), weight_format="fp32"), **options)
    model.save_pretrained(tmp_path)
    assert manifest_of(tmp_path)["target"]["quantization"]["weight_format"] == weight_format
    assert model.engine.bit_exact
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template


def test_quantizing_a_checkpoint(library, checkpoint, bundle):
    config = optimum().OVWeightQuantizationConfig(bits=4, sym=True)
    model = load(checkpoint(), quantization_config=config, draft_model=bundle)
    assert_accepted_and_rejected(new_ids(model, PROMPT, **FOUR)[1])
    assert config.group_size is None
    with pytest.raises(UsageError, match="does not divide"):
        load(checkpoint(), quantization_config={"bits": 4, "group_size": 96})


@pytest.mark.parametrize("kind", ["ours", "optimum", "torch"])
def test_an_assistant_model(library, checkpoint, bundle, exported, kind):
    model = load(exported(checkpoint()))
    assistant = {
        "ours": lambda: load(bundle / "draft"),
        "optimum": lambda: optimum().OVModelForCausalLM.from_pretrained(
            bundle / "draft", compile=False
        ),
        "torch": lambda: tiny_model(noise=0.1),
    }[kind]()
    assistant.generation_config.num_assistant_tokens = 3
    before = copy.deepcopy(assistant.config.to_dict())
    fast, stats = new_ids(model, PROMPT, assistant_model=assistant, max_new_tokens=40)
    assert fast == new_ids(model, PROMPT, max_new_tokens=40, speculate=False)[0]
    assert_accepted_and_rejected(stats)
    assert stats.drafted_tokens > 2.5 * (stats.target_passes - 2)
    assert assistant.config.to_dict() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revison": "v1"}, "Did you mean revision"),
        ({"revision": "v1"}, "has no revision"),
        ({"load_in_8bit": True, "weight_format": "int4"}, "both set the precision"),
        ({"quantization_config": "int4"}, "OVWeightQuantizationConfig"),
        ({"use_cache": False}, "not supported"),
        ({"config": transformers.LlamaConfig()}, "config sets"),
        ({"cache_size": 1e-6}, "needs"),
        ({"cache_size": "1"}, "gigabytes"),
    ],
)
def test_a_load_that_cannot_be_honoured_raises(bundle, options, message):
    with pytest.raises(UsageError, match=message):
        load(bundle, **options)
