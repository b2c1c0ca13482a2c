"""What is fetched from the hub, and when. A local folder plays the hub."""

import shutil

import pytest
from huggingface_hub.utils import filter_repo_objects

from intel_spec import SpeculativeModelForCausalLM
from support.checks import new_ids

load = SpeculativeModelForCausalLM.from_pretrained


@pytest.fixture
def fetched(monkeypatch, tmp_path, bundle, checkpoint):
    repositories = {"org/bundle": bundle, "org/ir": bundle / "draft", "org/source": checkpoint()}
    names = set()

    def snapshot_download(name, allow_patterns, ignore_patterns=None, **options):
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        names.update(each for each in options.items() if each[1] and each[0] != "tqdm_class")
        source, snapshot = repositories[name], tmp_path / name / "commit"
        files = [
            file.relative_to(source).as_posix() for file in source.rglob("*") if file.is_file()
        ]
        for file in filter_repo_objects(files, **patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            if not (snapshot / file).exists():
                shutil.copyfile(source / file, snapshot / file)
            names.add(file)
        return str(snapshot)

    monkeypatch.setattr("intel_spec.models.download.snapshot_download", snapshot_download)
    return names


@pytest.mark.parametrize("draft", [None, "org/ir"])
def test_ready_models_load_from_the_hub(fetched, model, no_slow_work, draft):
    ids, stats = new_ids(load("org/bundle", draft_model=draft), [5], num_assistant_tokens=3)
    assert ids == new_ids(model, [5], num_assistant_tokens=3)[0]
    assert stats.accepted_tokens > 0


def test_check_fetches_no_weights(fetched, cli):
    assert cli("check", "org/source", "org/ir")[0] == 0
    assert "config.json" in fetched
    assert not [name for name in fetched if str(name).endswith((".bin", ".safetensors"))]


def test_local_folders_never_touch_the_hub(fetched, checkpoint, bundle):
    assert load(checkpoint(), draft_model=bundle / "draft").draft_engine
    assert not fetched


def test_the_hub_arguments_reach_the_hub(fetched, bundle, tmp_path):
    options = {"revision": "v1", "token": "secret", "cache_dir": tmp_path, "local_files_only": True}
    model = load("org/bundle", subfolder="draft", **options)
    assert fetched >= set(options.items())
    assert "openvino_model.bin" not in fetched
    assert new_ids(model, [5])[0] == new_ids(load(bundle, subfolder="draft"), [5])[0]
