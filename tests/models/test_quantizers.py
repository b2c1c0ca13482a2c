"""Checkpoints that the quantizers write from SmolLM2-135M, for `make test-quantizers`."""

import shutil
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from intel_spec import Session
from intel_spec.models.readers.safetensors import read_checkpoint
from support.checks import assert_accepted_and_rejected

auto_round = pytest.importorskip("auto_round", reason="run `make test-quantizers`")
load = transformers.AutoModelForCausalLM.from_pretrained

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Explain why the sky is blue."}]
CALIBRATION = """The river rises in the hills and reaches the sea after 240 kilometres. If a boat
covers 30 kilometres a day, the whole journey takes 8 days. Bad weather may make the trip longer, so
most crews carry food for a fortnight. Here is a function that works this out:

def days_needed(distance, speed):
    if speed <= 0:
        raise ValueError("The speed must be positive.")
    return distance / speed
"""


def original():
    model = load(SOURCE, dtype=torch.bfloat16)
    return model, transformers.AutoTokenizer.from_pretrained(SOURCE)


def projections(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def by_auto_round(folder, form, scheme, **options):
    options |= {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    tool = auto_round.AutoRound(*original(), scheme=scheme, **options)
    folder = Path(tool.quantize_and_save(str(folder), format=form)[1])
    if form == "auto_round":
        config = transformers.AutoRoundConfig(backend="torch")
        model = load(folder, quantization_config=config)
        return folder, {name: multiplied_by(each) for name, each in projections(model).items()}
    modules = defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, part = name.rpartition(".")
        modules[module][part] = tensor
    return folder, {n: decoded(form, each) for n, each in modules.items() if n.endswith("_proj")}


def decoded(form, parts):
    """transformers would hand these formats to another library."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round.utils.weight_handler import _dequant_fp8_linear_weight
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    if form == "fp8":
        return _dequant_fp8_linear_weight(parts["weight"], parts["weight_scale_inv"], [128, 128])
    if form == "auto_awq":
        return dequantize_gemm(**parts, bits=4, group_size=64).T
    # It writes a short last group, and reads only whole ones.
    inputs, (groups, rows) = len(parts.pop("g_idx")), parts["scales"].shape
    parts["qweight"] = torch.nn.functional.pad(parts["qweight"], (0, 0, 0, -inputs % 128 // 8))
    layer = QuantLinear(4, 128, 128 * groups, rows, bias=False)
    layer.load_state_dict(parts)
    return multiplied_by(layer)[:, :inputs]


def multiplied_by(layer):
    """auto-round's layers for integers decode their weights only on the way into a product."""
    if hasattr(layer, "dequant_weight_online"):
        return layer.dequant_weight_online()
    with mock.patch("torch.matmul", wraps=torch.matmul) as product:
        layer(torch.zeros(1, layer.infeatures))
    return product.call_args.args[1].T


def by_llm_compressor(folder, scheme, **changes):
    """Its groups must divide the rows, which 128 does not."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, tokenizer = original()
    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights = group.weights.model_copy(update=changes)
    recipe = QuantizationModifier(config_groups={"all": group}, ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)
    return folder, decompressed(folder)


def decompressed(folder):
    config = transformers.CompressedTensorsConfig(run_compressed=False)
    model = load(folder, quantization_config=config)
    return {name: each.weight for name, each in projections(model).items()}


def by_gptqmodel(folder):
    from gptqmodel import GPTQModel, QuantizeConfig

    for each in original():
        each.save_pretrained(folder / "original")
    options = {"desc_act": True, "act_group_aware": False, "sym": False, "offload_to_disk": False}
    model = GPTQModel.load(
        str(folder / "original"), QuantizeConfig(bits=4, group_size=64, device="cpu", **options)
    )
    model.quantize([CALIBRATION], backend="torch")
    model.save(str(folder / "packed"))
    model = GPTQModel.load(str(folder / "packed"), device="cpu", backend="torch").model
    order = load_file(folder / "packed/model.safetensors")["model.layers.0.mlp.up_proj.g_idx"]
    assert (order.diff() < 0).any()
    return folder / "packed", {n: m.dequantize_weight().T for n, m in projections(model).items()}


def case(write, *arguments, **options):
    name = "-".join([write.__name__.removeprefix("by_"), *arguments])
    return pytest.param(lambda folder: write(folder, *arguments, **options), id=name)


MIXED = {"model.layers.9.mlp.up_proj": {"bits": 3}, "down_proj": {"group_size": 64}}
CASES = [
    case(by_auto_round, "auto_gptq", "W4A16"),
    case(by_auto_round, "auto_awq", "W4A16", sym=False, group_size=64),
    case(by_auto_round, "auto_round", "W4A16", sym=False, group_size=32, layer_config=MIXED),
    case(by_auto_round, "auto_round", "MXFP4"),
    case(by_auto_round, "fp8", "FP8_BLOCK"),
    case(by_llm_compressor, "W4A16", group_size=64),
    case(by_llm_compressor, "W4A16_ASYM", group_size=32),
    case(by_llm_compressor, "W8A16", group_size=64),
    case(by_llm_compressor, "W8A8"),
    case(by_llm_compressor, "FP8_DYNAMIC"),
    case(by_llm_compressor, "FP8_BLOCK"),
    case(by_llm_compressor, "MXFP8A16"),
    case(by_llm_compressor, "MXFP4A16"),
    case(by_llm_compressor, "NVFP4A16"),
    case(by_gptqmodel),
]


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path):
    """The tools leave logs where they run."""
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return by_llm_compressor(tmp_path_factory.mktemp("draft"), "W3A16", group_size=32)[0]


@pytest.mark.parametrize("write", CASES)
def test_it_has_the_tools_weights_and_speculates_exactly(library, draft, tmp_path, write):
    folder, weights = write(tmp_path)
    held = read_checkpoint(folder, "it")
    assert {f"{n}.weight" for n in weights} == {n for n, each in held.items() if each.quantized}
    assert len(weights) == 7 * 30
    for name, due in weights.items():
        # A tool rounds each product to 16 bits, and NVFP4's scales too.
        ours, due = held[f"{name}.weight"].floats(), due.detach().float().numpy()
        assert (np.abs(ours - due) <= 2**-7 * np.abs(due) + 2**-24).all(), name

    session = Session(folder, draft_model=draft, threads=1)
    assert "executor" in session.engine.reason
    assert "Paris" in session.generate(QUESTION, max_new_tokens=16, do_sample=False).text
    options = {"max_new_tokens": 32, "do_sample": False}
    answer = session.generate(STORY, num_assistant_tokens=3, **options)
    assert answer.token_ids == session.generate(STORY, speculate=False, **options).token_ids
    assert_accepted_and_rejected(answer.stats)
