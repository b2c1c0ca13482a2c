import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from filelock import FileLock
from transformers import AutoTokenizer

from intel_spec import SpeculativeModelForCausalLM, export_bundle
from intel_spec.errors import IntelSpecError, ModelError, UsageError
from intel_spec.export.base import resources
from intel_spec.export.base.cache import build_once
from intel_spec.export.base.quantization import Quantization, fit_group_size
from intel_spec.export.conversion import job
from intel_spec.export.rounding import graph
from intel_spec.models.storage.staging import staged
from support.checks import manifest_of, new_ids

load = SpeculativeModelForCausalLM.from_pretrained


def digest(folder):
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder): hashlib.sha256(file.read_bytes()).digest() for file in files}


@pytest.fixture
def earlier(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "earlier")


def test_the_manifest_records_the_defaults(bundle, checkpoint):
    manifest = manifest_of(bundle)
    assert manifest["format_version"] == 4
    assert manifest["target"]["source"] == str(checkpoint())
    assert manifest["target"]["quantization"]["weight_format"] == "int8"
    assert manifest["draft"]["quantization"].items() >= {
        ("weight_format", "int4"),
        ("group_size", 128),
    }
    assert "IntelSpec" not in (bundle / "openvino_model.xml").read_text()


def test_other_libraries_open_the_target(bundle, model):
    openvino_genai, optimum = map(pytest.importorskip, ("openvino_genai", "optimum.intel"))

    inputs = AutoTokenizer.from_pretrained(bundle)("Hello", return_tensors="pt")
    ours = model.generate(**inputs, max_new_tokens=3)[0].tolist()
    precise = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    precise |= {"KV_CACHE_PRECISION": "f16"}
    theirs = optimum.OVModelForCausalLM.from_pretrained(bundle, ov_config=precise)
    assert theirs.generate(**inputs, max_new_tokens=3)[0].tolist() == ours
    pipeline = openvino_genai.LLMPipeline(str(bundle), "CPU", **precise)
    encoded = pipeline.get_tokenizer().encode("Hello")
    assert pipeline.generate(encoded, max_new_tokens=3).tokens[0] == ours[-3:]


@pytest.mark.slow
def test_a_plain_optimum_cli_export_with_mixed_precisions_loads(library, checkpoint, tmp_path):
    pytest.importorskip("optimum")
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    flags = ["--task", "text-generation-with-past", "--weight-format", "int4", "--ratio", "0.5"]
    subprocess.run(
        [*command, "-m", checkpoint(), *flags, "--group-size", "64", tmp_path], check=True
    )
    model = load(tmp_path, draft_model=checkpoint())
    assert model.engine.kernels == "native"
    fast, stats = new_ids(model, [5, 6], max_new_tokens=40, num_assistant_tokens=3)
    assert fast == new_ids(model, [5, 6], max_new_tokens=40, speculate=False)[0]
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize(("width", "size"), [(2048, 128), (576, 64), (960, 64), (96, 32), (72, -1)])
def test_a_group_size_that_fits_is_chosen(width, size):
    config = {"hidden_size": width, "intermediate_size": 2560}
    assert fit_group_size("m", config, Quantization("int4")).group_size == size


def test_a_group_size_that_does_not_fit_fails_early(checkpoint, tmp_path, no_slow_work):
    with pytest.raises(UsageError, match=r"128 does not divide .* 72\. Use -1"):
        export_bundle(
            tmp_path,
            model=checkpoint(),
            draft_model=checkpoint(hidden_size=72),
            draft_group_size=128,
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_fromat": "int4"}, "Did you mean weight_format"),
        ({"weight_format": "int2"}, "int8, int4"),
        ({"group_size": 64}, "does not apply to int8"),
        ({"weight_format": "fp16", "sym": True}, "does not apply to fp16"),
        ({"weight_format": "int4", "group_size": 0}, "positive"),
        ({"weight_format": "int4", "group_size": "64"}, "whole number"),
        ({"mean_bits": 4.67}, "does not apply to int8"),
        ({"weight_format": "int4", "mean_bits": 4}, "from 4.2 to 8"),
        ({"weight_format": "int4", "mean_bits": 5, "ratio": 0.8}, "exclude each other"),
        ({"device": "npu", "mean_bits": 5}, "the NPU wants one"),
        ({"draft_weight_format": "int8"}, "needs a draft"),
        ({"prune_layers": 1}, "needs a draft"),
        ({"awq": True}, "does not apply to int8"),
        ({"smooth_quant_alpha": 0.5}, "--quant-mode int8"),
        ({"weight_format": "int8", "quant_mode": "int8"}, "exclude each other"),
        ({"num_samples": 8}, "no use"),
        ({"dataset": "x.txt", "report": False}, "no use"),
        ({"draft_model": "self", "heal_loss": "tv"}, "needs a budget"),
        ({"draft_model": "self", "heal_minutes": float("nan")}, "above 0"),
        ({"draft_model": "self", "prune_layers": "-1"}, "or auto"),
        ({"draft_model": "self", "prune_layers": 2}, "at most 1"),
        ({"draft_model": "self", "drop_layers": "1-2"}, "no layer 2"),
        ({"draft_model": "self", "drop_layers": "one"}, "such as 13-18"),
        ({"draft_model": "self", "draft_vocab_size": 999}, "272 tokens"),
    ],
)
def test_a_bad_option_is_refused(checkpoint, tmp_path, no_slow_work, options, message):
    with pytest.raises(UsageError, match=message):
        export_bundle(tmp_path, model=checkpoint(), **options)


def test_an_export_is_replaced_only_with_overwrite(checkpoint, earlier):
    before = digest(earlier)
    with pytest.raises(UsageError, match="--overwrite"):
        export_bundle(earlier, model=checkpoint())
    assert digest(earlier) == before
    export_bundle(earlier, model=checkpoint(), overwrite=True, report=False)
    assert load(earlier).draft_engine is None
    assert list(earlier.parent.iterdir()) == [earlier]


def test_overwrite_spares_a_folder_of_other_things(checkpoint, tmp_path, no_slow_work):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(UsageError, match="other files"):
        export_bundle(tmp_path, model=checkpoint(), overwrite=True)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failure_midway_leaves_the_earlier_bundle(
    checkpoint, earlier, monkeypatch, empty_cache, error
):
    def fail(*_, **__):
        raise error

    before = digest(earlier)
    monkeypatch.setattr(graph, "round_rows", fail)
    with pytest.raises((KeyboardInterrupt, ModelError)) as raised:
        export_bundle(earlier, model=checkpoint(), weight_format="int4", overwrite=True)
    if isinstance(error, OSError):
        raised.match(r"Cannot write .*No space left")
    assert digest(earlier) == before
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_killed_export_leaves_the_earlier_bundle_and_the_next_cleans_up(checkpoint, earlier):
    before = digest(earlier)
    flags = ["-m", checkpoint(), "--draft-model", "self", "--overwrite", earlier]
    with subprocess.Popen([sys.executable, "-m", "intel_spec", "export", *flags]) as process:
        while process.poll() is None and not list(earlier.parent.glob(".*/new/**/*.json")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode != 0
    assert digest(earlier) == before
    export_bundle(earlier, model=checkpoint(), overwrite=True, report=False)
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_swap_that_was_cut_short_is_undone(tmp_path):
    (tmp_path / ".out.partial" / "old").mkdir(parents=True)
    (tmp_path / ".out.partial" / "old" / "kept").touch()
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "out"):
        raise KeyboardInterrupt
    assert (tmp_path / "out" / "kept").exists()


def test_two_exports_cannot_write_one_folder(tmp_path):
    with (
        FileLock(tmp_path / ".out.partial" / "lock"),
        pytest.raises(UsageError, match="Another export"),
        staged(tmp_path / "out"),
    ):
        pass


def test_a_checkpoint_is_exported_once_until_it_changes(checkpoint, tmp_path, request):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    first = load(source).model_save_dir
    os.utime(source / "model.safetensors", (1, 1))
    second = load(source).model_save_dir
    shutil.copyfile(checkpoint(noise=0.3) / "model.safetensors", source / "model.safetensors")
    os.utime(source / "model.safetensors", (1, 1))  # as `cp -p` from an archive leaves it
    third = load(source).model_save_dir
    request.getfixturevalue("no_slow_work")
    assert load(source).model_save_dir == third != second != first


def test_changing_only_the_draft_does_not_convert_the_target_again(
    checkpoint, bundle, tmp_path, monkeypatch
):
    converted, write = [], job.Job._write
    monkeypatch.setattr(
        job.Job, "_write", lambda one, *rest: converted.append(one.source.name) or write(one, *rest)
    )
    export_bundle(tmp_path, model=checkpoint(), draft_model=checkpoint(noise=0.3), report=False)
    assert converted == [str(checkpoint(noise=0.3))]


def test_two_builders_of_one_cache_entry_build_it_once(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "done").touch()

    def get(_):
        return build_once(tmp_path / "entry", build, lambda entry: (entry / "done").exists())

    with ThreadPoolExecutor(2) as pool:
        assert all((entry / "done").exists() for entry in pool.map(get, range(2)))
    assert len(builds) == 1


def test_ready_irs_are_paired_without_converting(bundle, model, tmp_path, no_slow_work):
    out = export_bundle(tmp_path, model=bundle, draft_model=bundle / "draft", draft_vocab_size=200)
    assert (out / "openvino_model.bin").read_bytes() == (bundle / "openvino_model.bin").read_bytes()
    assert manifest_of(out)["report"]["acceptance"] > 0.1
    assert new_ids(load(out), [5], num_assistant_tokens=3)[0] == new_ids(model, [5])[0]
    with pytest.raises(UsageError, match="--prune-layers cannot change it"):
        export_bundle(tmp_path / "x", model=bundle, draft_model=bundle / "draft", prune_layers=1)
    with pytest.raises(UsageError, match="no draft can be made"):
        export_bundle(tmp_path / "x", model=bundle, draft_model="self")


@pytest.mark.parametrize(
    ("method", "kernels"),
    [
        ({"weight_format": "int4", "awq": True, "scale_estimation": True}, "native"),
        ({"weight_format": "int4", "gptq": True, "all_layers": True}, "native"),
        ({"quant_mode": "int8", "smooth_quant_alpha": 0.5}, "stock"),
    ],
)
@pytest.mark.slow
def test_data_aware_methods(library, checkpoint, exported, method, kernels):
    folder = exported(checkpoint(), num_samples=3, report=True, **method)
    report = manifest_of(folder)["report"]
    assert report["agreement"]["target"]["kl"] < 0.2
    text = (folder / "openvino_model.xml").read_text()
    for name in method.keys() & {"awq", "scale_estimation", "gptq", "all_layers"}:
        assert f'<{name} value="True"' in text
    assert ("FakeQuantize" in text) == ("quant_mode" in method)
    assert load(folder).engine.kernels == kernels


def test_what_will_not_fit_is_refused_early(checkpoint, tmp_path, monkeypatch, no_slow_work):
    with monkeypatch.context() as patch:
        patch.setattr(resources, "memory_limit", lambda: 1 << 20)
        with pytest.raises(UsageError, match=r"needs about 1\.1 GB of memory"):
            export_bundle(tmp_path, model=checkpoint(), sym=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UsageError, match="Free some space"):
        export_bundle(tmp_path, model=checkpoint(), sym=True)


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with (
        pytest.raises(ModelError, match=r"disk that holds .*out is full"),
        staged(tmp_path / "out"),
    ):
        raise RuntimeError("basic_ios::clear: iostream error")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "novel", "auto_map": {}}, "--trust-remote-code"),
        ({"model_type": "novel", "transformers_version": "9.1"}, "saved by version 9.1"),
    ],
)
def test_an_unknown_architecture_is_explained(checkpoint, tmp_path, no_slow_work, change, message):
    config = shutil.copytree(checkpoint(), tmp_path / "source") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(IntelSpecError, match=message):
        export_bundle(tmp_path / "out", model=config.parent)


def test_a_model_that_needs_another_transformers_says_which(checkpoint, tmp_path):
    with pytest.raises(ModelError, match=r"pip install 'transformers==5\.0"):
        export_bundle(tmp_path, model=checkpoint("gemma"))


@pytest.mark.parametrize(
    ("exporter", "message"),
    [("optimum", "cannot convert .*source"), ("direct", "source.*damaged: lm_head.weight ends")],
)
def test_a_truncated_checkpoint_is_named(checkpoint, tmp_path, exporter, message):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    os.truncate(source / "model.safetensors", 5000)
    with pytest.raises(ModelError, match=message):
        export_bundle(tmp_path / "out", model=source, exporter=exporter)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("family", "kind"),
    [("nemotron_h", "npu"), ("glm4_moe_lite", "npu"), ("qwen4_text", "npu"), ("qwen4_text", "gpu")],
)
def test_what_a_device_cannot_run_is_refused_from_its_config(
    checkpoint, tmp_path, cli, family, kind
):
    source = shutil.copytree(checkpoint(family), tmp_path / "source")
    (source / "model.safetensors").write_bytes(b"")
    status, _, errors = cli("export", "-m", source, "--device", kind, tmp_path / "out")
    assert status == 1
    assert f"which the {kind.upper()} cannot run" in errors
