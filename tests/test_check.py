import json
import shutil

import pytest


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
        ({}, {"architectures": ["LlamaForCausalLMEagle3"]}, "unusable", "not supported yet"),
        ({}, {"medusa_num_heads": 4}, "unusable", "not supported yet"),
        ({}, {"num_hidden_layers": 1, "tokenizer": False}, "unusable", "not supported yet"),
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
