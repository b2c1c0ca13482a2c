"""Qwen4's table of n-grams, at the published model's sizes and in the forms that it comes in."""

import json

import numpy as np
import openvino as ov
import pytest
import torch
from safetensors.torch import load_file, save_file

from intel_spec.engines.base.conformance import TOKENS, logits_of
from intel_spec.engines.openvino.stateful import stateful_inputs
from intel_spec.errors import ModelError
from intel_spec.export.direct.context import Context
from intel_spec.export.direct.qwen4 import ngram_rows
from intel_spec.models.families import describe
from intel_spec.models.readers.safetensors import choose_tensors, read_checkpoint
from support.checks import open_runner
from support.tiny import byte_tokenizer, save_checkpoint, text_config, tiny_model

FAMILY, END, VOCABULARY = "qwen4_exp_text", 248_044, 248_320
TABLE = "model.layers.2.ple.ple_embedding.ngram_embedding"


def tensors_of(folder):
    description = describe(json.loads((folder / "config.json").read_text()))
    return choose_tensors(read_checkpoint(folder, "it"), "it", description)


def test_a_graph_hashes_as_the_host_does_with_numbers_of_the_real_size():
    real = {"vocab_size": VOCABULARY, "eos_token_id": END, "ngram_vocab_size_base": 20_000_000}
    [table] = describe(text_config(FAMILY, **real) | {"model_type": FAMILY}).ngram_tables
    context, tokens = Context(True, False), np.random.default_rng(0).integers(0, VOCABULARY, 300)
    tokens[[5, 99, 100, 199]] = END
    model = ov.Model(
        ngram_rows(table, context, VOCABULARY).outputs(), context.sinks, context.parameters
    )
    compiled = ov.Core().compile_model(model, "CPU")
    request, places = compiled.create_infer_request(), [(0, 0, 0)] * 100
    found = [
        request.infer(stateful_inputs(compiled, part, places))[0][0]
        for part in tokens.reshape(3, -1)
    ]
    np.testing.assert_array_equal(np.vstack(found), table.look_up((), tokens, range(-1, 299)))


def test_a_table_in_one_piece_is_the_same_model(library, checkpoint, exported, tmp_path):
    tiny_model(FAMILY).save_pretrained(tmp_path, save_original_format=False)
    byte_tokenizer().save_pretrained(tmp_path)
    assert f"{TABLE}.weight" in load_file(tmp_path / "model.safetensors")
    whole, parted = (
        logits_of(open_runner(exported(n)), TOKENS) for n in (tmp_path, checkpoint(FAMILY))
    )
    np.testing.assert_array_equal(whole, parted)


def test_shards_in_fp8_share_one_scale(library, tmp_path):
    held = load_file(file := save_checkpoint(tmp_path, FAMILY) / "model.safetensors")
    shards = {n: (100 * t).to(torch.float8_e4m3fn) for n, t in sorted(held.items()) if TABLE in n}
    save_file(held | shards | {f"{TABLE}.weight_scale": torch.tensor([0.01])}, file)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    due = torch.stack([each.float() * 0.01 for each in shards.values()]).numpy()
    np.testing.assert_allclose(tensors_of(tmp_path)[f"{TABLE}.weight"].floats(), due, rtol=1e-6)
    assert np.isfinite(logits_of(open_runner(tmp_path), TOKENS)).all()


def test_a_config_whose_seed_is_not_the_checkpoints_is_refused(tmp_path):
    file = save_checkpoint(tmp_path, FAMILY) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"seed": 5}))
    with pytest.raises(ModelError, match="other layer_multipliers than its config"):
        tensors_of(tmp_path)
