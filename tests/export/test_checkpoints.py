"""A checkpoint reaches its bundle as it is, or is refused with the reason."""

import importlib.metadata
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from intel_spec import IntelSpecError, SpeculativeModelForCausalLM, export_bundle
from intel_spec.models.storage.bundle import ModelFolder
from support.checks import new_ids
from support.tiny import byte_tokenizer

load = SpeculativeModelForCausalLM.from_pretrained
TEXT_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"),
    "additional_chat_templates/tool_use.jinja",
)
HPU = {"device": "hpu", "max_context": 16, "max_batch": 1}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def distilled(checkpoint, tmp_path_factory):
    """Its tokenizer is as in DeepSeek's distillations, and its defaults are meant for vLLM."""
    folder = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("distilled") / "model")
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    defaults = {"temperature": 0.6, "top_k": -1, "eos_token_id": [0, 2], "max_new_tokens": -1}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    (folder / "additional_chat_templates").mkdir()
    (folder / TEXT_FILES[-1]).write_text("tools")
    return folder


def assert_same_text_files(source, *folders):
    for folder in folders:
        for name in TEXT_FILES:
            assert (folder / name).read_bytes() == (source / name).read_bytes(), folder / name


@pytest.mark.parametrize("options", [{}, HPU], ids=["openvino", "torch"])
def test_text_files_reach_an_export(distilled, tmp_path, options):
    options = options | {"draft_model": "self", "drop_layers": "1", "report": False}
    export_bundle(tmp_path, model=distilled, **options)
    assert_same_text_files(distilled, tmp_path, tmp_path / "draft")


@pytest.mark.parametrize("options", [{}, {"quantization_config": {"bits": 4}}])
def test_text_files_reach_a_saved_model_and_genai(distilled, tmp_path, options):
    openvino_genai = pytest.importorskip("openvino_genai")

    load(distilled, compile=False, **options).save_pretrained(tmp_path)
    assert_same_text_files(distilled, tmp_path)
    tokenizer, ids = openvino_genai.Tokenizer(str(tmp_path)), byte_tokenizer().encode("a b é")
    assert tokenizer.encode("a b é").input_ids.data[0].tolist() == ids
    assert tokenizer.decode(ids) == "a b é"


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_a_typo_in_a_setting_is_named_before_any_work(
    checkpoint, tmp_path, cli, no_slow_work, name
):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    (folder / name).write_text('{"a": 1,}')
    for command in ("check", folder), ("export", "-m", folder, tmp_path / "out"):
        status, out, err = cli(*command)
        assert status == 1
        assert f"{folder / name} is not valid JSON" in out + err
    with pytest.raises(IntelSpecError, match=f"model/{name} is not valid JSON"):
        load(folder)


def test_an_assistant_with_a_temperature_and_no_sampling_drafts(model, checkpoint):
    assistant = transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    assistant.generation_config.temperature = 0.6
    ids, stats = new_ids(model, [5, 6], assistant_model=assistant, num_assistant_tokens=3)
    assert ids == new_ids(model, [5, 6], speculate=False)[0]
    assert stats.accepted_tokens


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        ("lm_head.weight", None),
        ("model.layers.1.mlp.up_proj.weight", None),
        ("model.norm.weight", torch.ones(7)),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(
    checkpoint, tmp_path, no_slow_work, cli, tensor, value
):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    tensors = load_file(checkpoint() / "model.safetensors") | {tensor: value}
    tensors = {name: each for name, each in tensors.items() if each is not None}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    for use in (
        lambda: load(source),
        lambda: load(source, backend="torch"),
        lambda: load(source, quantization_config={"bits": 4}),
        lambda: export_bundle(tmp_path / "out", model=source, **HPU),
        lambda: export_bundle(tmp_path / "out", model=checkpoint(), sym=True, draft_model=source),
    ):
        with pytest.raises(IntelSpecError, match=tensor):
            use()
    assert tensor in cli("check", source)[1]


def test_a_gptq_checkpoint_is_called_one(checkpoint, tmp_path, no_slow_work):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    edit(source / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    for backend in "openvino", "torch":
        with pytest.raises(IntelSpecError, match=r"quantized by GPTQ.*original checkpoint"):
            load(source, backend=backend)


def test_another_library_version_exports_again(checkpoint, monkeypatch):
    first, real = load(checkpoint(), compile=False).model_save_dir, importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda n: real(n) + "+1" * (n == "nncf"))
    assert load(checkpoint(), compile=False).model_save_dir != first


def scaled(kind, factor=4.0, original=None):
    return {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, 256),
        ({"rope_parameters": scaled("yarn", original=48)}, 192),
        ({"rope_parameters": scaled("yarn", original=16)}, 64),
        ({"rope_parameters": scaled("yarn", None, original=16)}, 64),
        ({"rope_parameters": scaled("linear")}, 256),
        ({"rope_parameters": scaled("llama3", original=64)}, 256),
        ({"rope_parameters": scaled("llama3", 32, original=4)}, 64),  # as in Llama 3.2
        ({"rope_parameters": scaled("dynamic")}, 64),
        ({"rope_parameters": scaled("longrope", original=16)}, 64),
        ({"rope_parameters": {"full": scaled("longrope", original=16), "sliding": {}}}, 64),
        ({"rope_scaling": scaled("linear"), "model_type": "gemma3_text"}, 64),
        ({"text_config": {"max_position_embeddings": 8, "rope_scaling": scaled("yarn")}}, 32),
    ],
)
def test_the_context_follows_the_scaling_of_rope(tmp_path, config, context):
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 64} | config))
    assert ModelFolder(tmp_path).context == context


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_scaled_rope_runs_past_the_stated_length(checkpoint, tmp_path, kind):
    source, prompt = shutil.copytree(checkpoint(), tmp_path / "source"), list(range(5, 105))
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 10000.0}
    edit(
        source / "config.json", max_position_embeddings=64, rope_parameters=rope, rope_scaling=rope
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(source)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=20)[0, 100:].tolist()
    assert new_ids(load(source, weight_format="fp32"), prompt, max_new_tokens=20)[0] == expected
