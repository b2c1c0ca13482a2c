import json
import shutil

import pytest
import transformers

from intel_spec import IntelSpecError, SpeculativeModelForCausalLM, export_bundle
from support.checks import manifest_of

load = SpeculativeModelForCausalLM.from_pretrained


@pytest.fixture
def without_weights(tmp_path_factory):
    def copy(source, tokenizer=True, **changes):
        ignored = ["*.safetensors", "*.bin", *([] if tokenizer else ["tokenizer*"])]
        folder = tmp_path_factory.mktemp("model") / "model"
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*ignored))
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return folder

    return copy


@pytest.mark.parametrize(
    ("options", "changes", "verdict", "reason"),
    [
        ({}, {}, "same vocabulary", "All 272 ids"),
        ({}, {"vocab_size": 400}, "padded", "400"),
        ({"swapped": True}, {}, "needs translation", "id 40"),
        ({}, {"model_type": "whisper", "is_encoder_decoder": True}, "unusable", "encoder-decoder"),
        ({}, {"layer_types": ["conv", "full_attention"]}, "unusable", "recurrent"),
        ({}, {"medusa_num_heads": 4}, "unusable", "none of EAGLE-3"),
        ({}, {"num_hidden_layers": 1, "tokenizer": False}, "unusable", "EAGLE or EAGLE-2"),
    ],
)
def test_verdicts(cli, checkpoint, without_weights, options, changes, verdict, reason):
    pair = without_weights(checkpoint()), without_weights(checkpoint(**options), **changes)
    status, out, _ = cli("check", *pair)
    assert out.startswith(f"Verdict: {verdict}\n")
    assert reason in out
    assert status == (verdict == "unusable")


def test_memory_is_close_to_the_export_and_the_graph_outranks_the_config(
    cli, checkpoint, bundle, without_weights
):
    ready = without_weights(bundle / "draft", num_hidden_layers=28)
    memory = json.loads(cli("check", without_weights(checkpoint()), ready, "--json")[1])["memory"]
    for role, folder in ("target", bundle), ("draft", bundle / "draft"):
        size = (folder / "openvino_model.bin").stat().st_size
        assert memory[role]["weight_bytes"] == pytest.approx(size, rel=0.05)
        assert memory[role]["layers"] == 2
        assert memory[role]["cache_bytes"] == 512 * 2 * 2 * 2 * 32 * 2


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("falcon_h1", {}, "recurrent state"),
        ("gemma", {}, "pip install 'transformers==5.0"),
        ("llava", {}, "nested in text_config"),
        ("doge", {}, "cannot export doge"),
        ("llama", {"quantization_config": {"quant_method": "hqq", "bits": 4}}, "by HQQ"),
    ],
)
def test_what_export_refuses_is_unusable(cli, tmp_path, model_type, changes, reason):
    transformers.AutoConfig.for_model(model_type, **changes).save_pretrained(tmp_path)
    for draft in ["self"], []:
        status, out, _ = cli("check", tmp_path, *draft)
        assert (status, out.splitlines()[0]) == (1, "Verdict: unusable")
        assert reason in out
    with pytest.raises(IntelSpecError, match=reason):
        export_bundle(tmp_path / "out", model=tmp_path)


@pytest.mark.parametrize(
    ("model_type", "kernels"), [("llama", "native"), ("mixtral", "native"), ("qwen2_moe", "stock")]
)
def test_one_model_is_told_its_kernels(library, cli, checkpoint, exported, model_type, kernels):
    folder = exported(checkpoint(model_type))
    assert load(folder).engine.kernels == kernels
    for model in checkpoint(model_type), folder:
        status, out, _ = cli("check", model)
        assert (status, out.splitlines()[0]) == (0, "Verdict: usable")
        assert f"Kernels for the target: {kernels} (" in out


@pytest.mark.parametrize("name", ["openvino_model.bin", "draft/openvino_model.bin"])
def test_overwritten_weights_are_found_and_never_vouched_for(cli, bundle, tmp_path, name):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    with (copy / name).open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    status, out, _ = cli("check", copy)
    assert status == 1
    assert f"{copy / name} is damaged" in out
    with pytest.raises(IntelSpecError, match="checksum"):  # a draft's damage is found in saving
        load(copy, compile=False).save_pretrained(tmp_path / "saved")


def test_line_endings_and_edits_are_no_damage(cli, bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    for file in copy.rglob("*"):
        if file.suffix in (".xml", ".json", ".jinja"):
            file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    assert "Files: all " in cli("check", copy)[1]
    (copy / "generation_config.json").write_text("{}")
    status, out, _ = cli("check", copy)
    assert status == 0
    assert "Edited or removed since: generation_config.json." in out


def test_a_bundle_without_checksums_says_so(cli, bundle, tmp_path):
    copy, manifest = shutil.copytree(bundle, tmp_path / "copy"), manifest_of(bundle)
    for role in "target", "draft":
        manifest[role].pop("checksums", None)
    (copy / "intel_spec.json").write_text(json.dumps(manifest))
    status, out, _ = cli("check", copy)
    assert status == 0
    assert "has no checksums" in out
