"""Which kernels a model gets, and what it says about them."""

import json
import platform
import re
import shutil
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset15 as opset
import pytest

import intel_spec.kernels
from intel_spec import SpeculativeModelForCausalLM
from intel_spec.errors import UsageError
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.coverage import check_operations
from intel_spec.kernels.executor import load_executor
from intel_spec.kernels.library import load_library
from intel_spec.kernels.weights import read_matrix
from support.checks import assert_accepted_and_rejected, new_ids

load = SpeculativeModelForCausalLM.from_pretrained


@pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64")
    or not any(map(shutil.which, ["c++", "g++", "clang++", "cl"])),
    reason="the kernels need x86-64 and a compiler",
)
def test_the_kernels_were_built():
    assert "avx2" in load_library().instruction_sets


def test_an_integer_model_gets_native_kernels(library, model):
    assert model.engine.kernels == model.draft_engine.kernels == "native"
    assert model.engine.bit_exact
    assert "bit for bit" in str(model.engine)


def test_stock_kernels_on_request(bundle):
    engine = load(bundle, kernels="stock").engine
    assert (engine.kernels, engine.bit_exact) == ("stock", False)
    assert "near-ties" in str(engine)


@pytest.mark.parametrize(
    ("model_type", "export", "ov_config", "reason"),
    [
        ("llama", {"weight_format": "fp32"}, {}, "float weights"),
        ("llama", {"weight_format": "fp16"}, {}, "float weights"),
        ("llama", {"weight_format": "int4", "group_size": 16}, {}, "groups of 16"),
        ("llama", {}, {"KV_CACHE_PRECISION": "u8"}, "KV_CACHE_PRECISION=u8"),
        ("bloom", {}, {}, "ALiBi"),
    ],
)
def test_what_is_not_covered_runs_on_stock_kernels_and_says_why(
    library, checkpoint, exported, caplog, model_type, export, ov_config, reason
):
    folder = exported(checkpoint(model_type), **export)
    model = load(folder, ov_config=ov_config)
    assert model.engine.kernels == "stock"
    assert reason in caplog.text
    assert len(new_ids(model, [5, 6, 7], max_new_tokens=4)[0]) == 4
    with pytest.raises(UsageError, match=reason):
        load(folder, ov_config=ov_config, kernels="native")


@pytest.mark.parametrize(
    ("model_type", "export", "cause", "cure"),
    [
        ("mixtral", {"weight_format": "fp32"}, "routes its tokens to experts", "as int8 or int4"),
        ("bloom", {}, "ALiBi", "such as Llama"),
        ("llama", {"weight_format": "int4", "group_size": 16}, "groups of 16", "export it with"),
    ],
)
def test_a_reason_names_the_cause_and_a_cure_that_helps(
    library, checkpoint, exported, model_type, export, cause, cure
):
    reason = load(exported(checkpoint(model_type), **export)).engine.reason
    assert re.search(f"{cause}.*; .*{cure}", reason)


def test_the_reason_for_other_graphs_is_in_plain_words():
    source = opset.parameter([-1, 32], ov.Type.f32)
    quantized = opset.fake_quantize(source, *np.float32([-1, 1, -1, 1]), levels=256)
    with pytest.raises(NotCoveredError, match=r"quantized activations \(w8a8\); export it as"):
        check_operations(ov.Model([quantized], [source]))
    with pytest.raises(NotCoveredError, match=r"arithmetic that they lack \(Softmax\); use a"):
        check_operations(ov.Model([opset.softmax(source, 1)], [source]))
    nf4 = opset.convert(ov.op.Constant(ov.Tensor(ov.Type.nf4, [16, 32])), ov.Type.f32)
    with pytest.raises(NotCoveredError, match=r"not stored as plain INT8 or INT4; export it"):
        read_matrix(opset.matmul(source, opset.multiply(nf4, np.float32(2)), False, True))


@pytest.mark.parametrize(
    ("stamp", "reason"),
    [
        (None, "not built"),
        (
            {"openvino": "2025.1.0", "library": "x.so", "executor": "x.so"},
            "install openvino==2025.1.0",
        ),
        ({"openvino": "2026.4.1", "library": "x.so", "executor": "x.so"}, "does not load"),
    ],
)
def test_without_a_usable_library_a_model_still_decodes(
    bundle, tmp_path, monkeypatch, request, stamp, reason
):
    if stamp:
        (tmp_path / "build_info.json").write_text(json.dumps(stamp))
    monkeypatch.setattr(intel_spec.kernels, "__path__", [str(tmp_path)])
    for load_once in load_library, load_executor:
        load_once.cache_clear()
        request.addfinalizer(load_once.cache_clear)
    model = load(bundle)
    assert reason in model.engine.reason
    assert_accepted_and_rejected(new_ids(model, [5, 6, 7], num_assistant_tokens=4)[1])


def test_a_clone_uses_the_installed_build_while_that_fits_it(
    library, tmp_path, monkeypatch, request
):
    """As after `pip install .`, in a Python that starts in the clone."""
    installed = tmp_path / "intel_spec" / "kernels"
    installed.mkdir(parents=True)
    for folder in map(Path, intel_spec.kernels.__path__):
        for file in folder.glob("*.*"):
            (installed / file.name).symlink_to(file)
    (tmp_path / "intel_spec-0.1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(intel_spec.kernels, "__path__", [str(tmp_path / "clone")])
    request.addfinalizer(load_library.cache_clear)
    load_library.cache_clear()
    assert load_library().instruction_sets == library.instruction_sets

    (installed / "ops.py").unlink()
    load_library.cache_clear()
    with pytest.raises(NotCoveredError, match="differs from the installed"):
        load_library()


def test_another_release_of_openvino_stops_only_the_extension(
    library, bundle, checkpoint, exported, monkeypatch, request
):
    undescribed = exported(checkpoint("gpt2"))
    monkeypatch.setattr(ov, "get_version", lambda: "2027.0.0-1")
    load_library.cache_clear()
    request.addfinalizer(load_library.cache_clear)
    assert (load(bundle).engine.kernels, load(undescribed).engine.kernels) == ("native", "stock")
