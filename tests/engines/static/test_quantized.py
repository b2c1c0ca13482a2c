"""Neural Compressor's loader as far as it runs on a CPU, and torchao's walk through a model."""

from unittest.mock import create_autospec

import numpy as np
import pytest
import torch

from intel_spec import Session, export_bundle
from intel_spec.engines.base.conformance import TOKENS, logits_of
from intel_spec.engines.torch import extras, quantized
from intel_spec.errors import ModelError, UsageError
from intel_spec.export import pipeline
from support.checks import assert_accepted_and_rejected, mean_kl, open_runner, reference_ids
from support.quantized import save_quantized
from support.tiny import tiny_model

SMALL = {"device": "hpu", "max_context": 64, "max_batch": 1}
EAGER = SMALL | {"torch_config": {"compile": False}}


def stand_in(monkeypatch, owner, name, **behaviour):
    """Calls must fit the real function's signature."""
    monkeypatch.setattr(owner, name, create_autospec(getattr(owner, name), **behaviour))


@pytest.fixture
def compressor():
    return pytest.importorskip("neural_compressor.torch.quantization")


@pytest.mark.parametrize(("method", "reorders"), [("gptq", False), ("gptq", True), ("awq", False)])
def test_a_quantized_checkpoint_drafts(checkpoint, compressor, bridge, tmp_path, method, reorders):
    packed, rounded = save_quantized(checkpoint(), tmp_path, method, reorders)
    due = logits_of(open_runner(rounded, weight_format="fp32", **EAGER), TOKENS[:20])
    files = set(packed.iterdir())
    for _ in "staged", "kept":
        actual = logits_of(open_runner(packed, **EAGER), TOKENS[:20])
        np.testing.assert_allclose(actual, due, atol=0.02)
    assert set(packed.iterdir()) == files

    session = Session(checkpoint(), draft_model=packed, weight_format="fp32", **EAGER)
    answer = session.generate(TOKENS[:9], max_new_tokens=40, num_assistant_tokens=3)
    assert session.draft_engine.reason == "PyTorch, int4, eager"
    assert answer.token_ids == reference_ids(checkpoint(), TOKENS[:9], 40)
    assert_accepted_and_rejected(answer.stats)


def test_a_bundle_keeps_it_as_it_is_and_compiles_it(
    checkpoint, compressor, bridge, prompts, tmp_path
):
    packed, _ = save_quantized(checkpoint(tie_word_embeddings=True), tmp_path, "awq")
    options = SMALL | {"draft_vocab_size": 200, "dataset": prompts}
    out = export_bundle(
        tmp_path / "out", model=checkpoint(tie_word_embeddings=True), draft_model=packed, **options
    )
    for name in "config.json", "model.safetensors":
        assert (out / "draft" / name).read_bytes() == (packed / name).read_bytes()
    session = Session(out, device="hpu")
    assert session.draft_engine.reason == "PyTorch, int4, compiled"
    assert session.generate(
        TOKENS[:9], max_new_tokens=30, num_assistant_tokens=3
    ).stats.accepted_tokens


@pytest.mark.parametrize(
    ("method", "changes", "reason"),
    [
        ("gptq", {"bits": 8}, "it has 8 bits"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "packed as gptq_v2"),
        ("gptq", {"rotation": "hadamard"}, "has a rotation"),
        ("awq", {"version": "GEMV"}, "packed as gemv"),
        ("gptq", {"quant_method": "bitsandbytes"}, "quantized by bitsandbytes"),
    ],
)
def test_what_the_library_would_misread_is_refused(
    checkpoint, bridge, tmp_path, method, changes, reason
):
    packed, _ = save_quantized(checkpoint(), tmp_path, method, **changes)
    with pytest.raises(UsageError, match=reason):
        Session(checkpoint(), draft_model=packed, **EAGER)
    with pytest.raises(UsageError, match=reason):
        export_bundle(tmp_path / "out", model=checkpoint(), draft_model=packed, **SMALL)


def test_a_missing_library_is_named(checkpoint, bridge, monkeypatch):
    monkeypatch.setattr(quantized, "has_compressor", lambda: False)
    with pytest.raises(UsageError, match="FP8 needs Neural Compressor"):
        Session(checkpoint(), weight_format="fp8", **EAGER)


def test_fp8_settings_pass_the_librarys_checks_for_gaudi(
    checkpoint, compressor, bridge, monkeypatch, tmp_path
):
    """The library parses them and picks the layers. Its kernels need a card, so we round."""
    from neural_compressor.torch.algorithms.fp8_quant._core import patching_common, utils
    from neural_compressor.torch.algorithms.fp8_quant._quant_common import (
        helper_modules,
        quant_config,
    )
    from neural_compressor.torch.utils import auto_accelerator

    def rounded(values, axes):
        scales = values.abs().amax(axes, keepdim=True) / 240
        return (values / scales).to(torch.float8_e4m3fn).to(values.dtype) * scales

    def quantize(model, names):
        assert quant_config.get_hqt_config(model).cfg["dynamic_quantization"]
        chosen[:] = names
        for module in map(model.get_submodule, names):
            module.__class__ = type(helper_modules.PatchedLinear.__name__, (torch.nn.Linear,), {})
            module.weight.copy_(rounded(module.weight, (0, 1)))
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], -1))

    chosen, card = [], create_autospec(auto_accelerator.HPU_Accelerator, instance=True)
    card.current_device_name.return_value = "hpu:0"
    card.get_inc_accelerator_type.return_value = quant_config.INCAcceleratorType.GAUDI3
    stand_in(monkeypatch, quant_config, "auto_detect_accelerator", return_value=card)
    stand_in(monkeypatch, utils, "quantize", side_effect=quantize)
    stand_in(monkeypatch, utils, "set_gaudi_modes_and_attributes")
    with pytest.raises(ModelError, match="converted no layer"):  # by its table for a CPU
        Session(checkpoint(), weight_format="fp8", **EAGER)
    table = patching_common._mod_default_dict
    stand_in(monkeypatch, quant_config, "get_patched_module_table", return_value=table)
    small = SMALL | {"report": False}
    monkeypatch.setattr(pipeline, "warm_up_on_gaudi", lambda *_: None)
    session = Session(
        export_bundle(tmp_path, model=checkpoint(), weight_format="fp8", **small), **EAGER
    )
    assert session.engine.reason == "PyTorch, fp8, eager"
    assert [each.endswith("_proj") for each in chosen] == [True] * 14
    runners = session.models.pair().target.runner, open_runner(checkpoint(), **EAGER)
    assert 1e-3 < mean_kl(*(logits_of(each, TOKENS[:20]) for each in runners)) < 0.1


def test_fp8_is_for_gaudi_alone(checkpoint):
    with pytest.raises(UsageError, match="cannot become fp8"):
        Session(checkpoint(), weight_format="fp8", backend="torch")


def test_xpu_never_holds_two_matrices_unpacked(monkeypatch):
    """The meta device stands in for the card, and the packing holds to torchao's own checks."""
    quantization = pytest.importorskip("torchao.quantization")
    model, unpacked = tiny_model(hidden_size=192).bfloat16(), []

    def pack(weight, block):
        assert (weight.device.type, weight.dtype, block) == ("meta", torch.bfloat16, [1, 64])
        matrices = (each for name, each in model.named_parameters() if "_proj" in name)
        unpacked.append(sum(each.is_meta and each.is_floating_point() for each in matrices))
        return weight.new_empty(len(weight), weight.shape[1] // 8, dtype=torch.int32)

    stand_in(monkeypatch, quantization.Int4PlainInt32Tensor, "from_hp", side_effect=pack)
    extras.quantize_int4(model, torch.device("meta"))
    assert unpacked == [1] * 14
    assert all(each.is_meta for each in model.parameters())
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert not torch._inductor.config.coordinate_descent_tuning
