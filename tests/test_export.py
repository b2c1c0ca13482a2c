import hashlib
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from filelock import FileLock
from transformers import AutoTokenizer

from intel_spec import SpeculativeModelForCausalLM, export_bundle
from intel_spec.errors import ModelError, UsageError
from intel_spec.export import job
from intel_spec.export.compress import fit_group_size
from intel_spec.export.options import Quantization
from intel_spec.export.staging import staged
from support.checks import new_ids

load = SpeculativeModelForCausalLM.from_pretrained


def digest(folder):
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder): hashlib.sha256(file.read_bytes()).digest() for file in files}


@pytest.fixture
def earlier(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "earlier")


@pytest.fixture
def no_slow_work(monkeypatch):
    monkeypatch.setattr(job, "convert", lambda *_: pytest.fail("a conversion began"))


def test_the_manifest_records_the_defaults(bundle, checkpoint):
    manifest = json.loads((bundle / "intel_spec.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["target"]["source"] == str(checkpoint())
    assert manifest["target"]["quantization"]["weight_format"] == "int8"
    assert manifest["draft"]["quantization"].items() >= {
        ("weight_format", "int4"),
        ("group_size", 128),
    }
    assert "IntelSpec" not in (bundle / "openvino_model.xml").read_text()


def test_other_libraries_open_the_target(bundle, model):
    import openvino_genai
    from optimum.intel import OVModelForCausalLM

    inputs = AutoTokenizer.from_pretrained(bundle)("Hello", return_tensors="pt")
    ours = model.generate(**inputs, max_new_tokens=3)[0].tolist()
    precise = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    precise |= {"KV_CACHE_PRECISION": "f16"}
    theirs = OVModelForCausalLM.from_pretrained(bundle, ov_config=precise)
    assert theirs.generate(**inputs, max_new_tokens=3)[0].tolist() == ours
    pipeline = openvino_genai.LLMPipeline(str(bundle), "CPU", **precise)
    encoded = pipeline.get_tokenizer().encode("Hello")
    assert pipeline.generate(encoded, max_new_tokens=3).tokens[0] == ours[-3:]


def test_a_plain_optimum_cli_export_with_mixed_precisions_loads(library, checkpoint, tmp_path):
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
        ({"weight_format": "int4", "group_size": "64"}, "type int"),
        ({"draft_weight_format": "int8"}, "needs a draft"),
    ],
)
def test_a_bad_option_is_refused(checkpoint, tmp_path, no_slow_work, options, message):
    with pytest.raises(UsageError, match=message):
        export_bundle(tmp_path, model=checkpoint(), **options)


def test_a_draft_with_two_tokens_swapped_is_refused(checkpoint, tmp_path, no_slow_work):
    with pytest.raises(UsageError, match=r"another tokenizer .* id 40"):
        export_bundle(tmp_path, model=checkpoint(), draft_model=checkpoint(swapped=True))


def test_an_export_is_replaced_only_with_overwrite(checkpoint, earlier):
    before = digest(earlier)
    with pytest.raises(UsageError, match="--overwrite"):
        export_bundle(earlier, model=checkpoint())
    assert digest(earlier) == before
    export_bundle(earlier, model=checkpoint(), overwrite=True)
    assert load(earlier).draft_engine is None
    assert list(earlier.parent.iterdir()) == [earlier]


def test_overwrite_spares_a_folder_of_other_things(checkpoint, tmp_path, no_slow_work):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(UsageError, match="other files"):
        export_bundle(tmp_path, model=checkpoint(), overwrite=True)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failure_midway_leaves_the_earlier_bundle(checkpoint, earlier, monkeypatch, error):
    def fail(*_):
        raise error

    before = digest(earlier)
    monkeypatch.setattr(job, "compress", fail)
    with pytest.raises((KeyboardInterrupt, ModelError)) as raised:
        export_bundle(earlier, model=checkpoint(), weight_format="int4", overwrite=True)
    if isinstance(error, OSError):
        raised.match(r"earlier .*No space left")
    assert digest(earlier) == before
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_killed_export_leaves_the_earlier_bundle_and_the_next_cleans_up(checkpoint, earlier):
    before = digest(earlier)
    flags = ["-m", checkpoint(), "--weight-format", "int4", "--overwrite", earlier]
    with subprocess.Popen([sys.executable, "-m", "intel_spec", "export", *flags]) as process:
        while process.poll() is None and not list(earlier.parent.glob(".*/new/**/*.json")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode != 0
    assert digest(earlier) == before
    export_bundle(earlier, model=checkpoint(), overwrite=True)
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
    request.getfixturevalue("no_slow_work")
    assert load(source).model_save_dir == second != first


def test_a_truncated_checkpoint_is_named(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    os.truncate(source / "model.safetensors", 5000)
    with pytest.raises(ModelError, match=r"cannot convert .*source"):
        export_bundle(tmp_path / "out", model=source)
    assert list(tmp_path.iterdir()) == [source]
