"""What the real client fetches from a hub on the loopback, and what happens when that fails."""

import shutil

import pytest
from huggingface_hub import constants, snapshot_download

from intel_spec import IntelSpecError, SpeculativeModelForCausalLM
from intel_spec.models.sources import Hub, find_source
from support.checks import new_ids
from support.gguf_files import save_gguf
from support.hub import LocalHub
from support.messages import assert_only_our_progress
from support.tiny import byte_tokenizer, tiny_model

load = SpeculativeModelForCausalLM.from_pretrained
FAILS = 501  # which the client does not try again


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    tiny_model().save_pretrained(
        folder := tmp_path_factory.mktemp("shards"), max_shard_size="600KB"
    )
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path, bundle, checkpoint, sharded, empty_cache):
    repositories = {"org/bundle": bundle, "org/ir": bundle / "draft", "org/source": checkpoint()}
    with LocalHub(repositories | {"org/shards": sharded}, monkeypatch, tmp_path / "hub") as served:
        yield served


def download(name, **options):
    (source := find_source(name, hub=Hub(**options))).download_weights()
    return source


def test_an_export_lists_each_model_once_and_prints_only_its_own_progress(hub, cli, tmp_path):
    hub.refuses = lambda kind, name: kind == "listing" and hub.listed.count(name) > 1 and FAILS
    flags = "-m", "org/shards", "--draft-model", "org/source", "--no-report"
    status, out, err = cli("export", *flags, tmp_path / "out")
    assert (status, out) == (0, f"{tmp_path / 'out'}\n"), err
    assert hub.listed == ["org/shards", "org/source"]
    assert "Downloading org/shards (1 MB) ..." in err
    assert_only_our_progress(err)


def test_a_failed_download_is_called_one_and_the_next_goes_on(hub):
    hub.refuses = lambda kind, name: name.startswith("model-00002") and FAILS
    with pytest.raises(IntelSpecError, match=r"download of model-00002.* from org/shards failed"):
        download("org/shards")
    hub.refuses = lambda *_: None
    download("org/shards")
    assert len(set(hub.fetched)) == len(hub.fetched)


@pytest.mark.parametrize("lacking", ["tokenizer_config.json", "model-00002"])
@pytest.mark.parametrize("keeps_our_cache", [True, False])
@pytest.mark.parametrize("is_offline", [True, False])
def test_a_partial_download_is_never_taken_for_the_model(
    hub, monkeypatch, tmp_path, lacking, keeps_our_cache, is_offline
):
    hub.refuses = lambda kind, name: name.startswith(lacking) and FAILS
    with pytest.raises(IntelSpecError):
        download("org/shards")
    hub.refuses = lambda *_: FAILS
    if not keeps_our_cache:
        monkeypatch.setenv("INTEL_SPEC_CACHE", str(tmp_path / "other"))
    with pytest.raises(IntelSpecError, match=r"not whole|failed|did not supply|not in the down"):
        download("org/shards", local_files_only=is_offline)


@pytest.mark.parametrize("name", ["org/shards", "org/bundle"])
@pytest.mark.parametrize("downloader", [download, snapshot_download])
def test_a_whole_download_opens_without_the_hub(hub, monkeypatch, capsys, name, downloader):
    downloader(name)
    hub.refuses = lambda *_: FAILS
    folder = download(name).folder.path
    assert f"The hub did not list {name}" in capsys.readouterr().err
    assert download(name, local_files_only=True).folder.path == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download(name).folder.path == folder
    assert snapshot_download(name) == str(folder)


def test_an_update_that_fails_leaves_the_whole_download_in_use(hub):
    whole = download("org/source").revision
    hub.commit, hub.refuses = "1" * 40, lambda kind, name: name.endswith("tensors") and FAILS
    with pytest.raises(IntelSpecError, match="failed"):
        download("org/source")
    assert download("org/source", local_files_only=True).revision == whole


def test_each_refusal_names_its_cure(hub, checkpoint, tmp_path):
    bare = shutil.copytree(checkpoint(), tmp_path / "bare", ignore=lambda *_: ["model.safetensors"])
    hub.repositories["org/bare"] = bare
    for name, message in ("org/bare", "has no weights"), ("org/none", "no folder or hub model"):
        with pytest.raises(IntelSpecError, match=message):
            download(name)
    hub.refuses = lambda kind, name: kind == "file" and 403
    with pytest.raises(IntelSpecError, match=r"gated\. Accept its licence"):
        download("org/source")


@pytest.mark.parametrize("draft", [None, "org/ir"])
def test_ready_models_load_from_the_hub(hub, model, no_slow_work, draft):
    ids, stats = new_ids(load("org/bundle", draft_model=draft), [5], num_assistant_tokens=3)
    assert ids == new_ids(model, [5], num_assistant_tokens=3)[0]
    assert stats.accepted_tokens > 0


def test_check_fetches_no_weights(hub, cli):
    assert cli("check", "org/source", "org/ir")[0] == 0
    assert "config.json" in hub.fetched
    assert not [name for name in hub.fetched if name.endswith((".bin", ".safetensors"))]


def test_local_folders_never_touch_the_hub(hub, bundle):
    assert load(bundle, draft_model=bundle / "draft").draft_engine
    assert not hub.listed


def test_the_hub_arguments_reach_the_hub(hub, bundle, tmp_path):
    options = {"revision": "v1", "token": "secret", "cache_dir": tmp_path / "own"}
    model = load("org/bundle", subfolder="draft", **options)
    assert (hub.listed, hub.tokens) == (["org/bundle/v1"], {"Bearer secret"})
    assert model.model_save_dir.is_relative_to(tmp_path / "own")
    assert "openvino_model.bin" not in hub.fetched
    assert new_ids(model, [5])[0] == new_ids(load(bundle, subfolder="draft"), [5])[0]
    download("org/bundle", subfolder="draft", force_download=True, **options)
    assert hub.fetched.count("draft/openvino_model.xml") == 2


def test_a_gguf_file_is_named_by_its_type_or_its_name(hub, tmp_path):
    (folder := hub.repositories.setdefault("org/tiny", tmp_path / "tiny")).mkdir()
    save_gguf(folder / "tiny-Q8_0.gguf", "Q8_0", split=12)
    parts = sorted(file.name for file in folder.iterdir())
    (folder / "mmproj-Q8_0.gguf").touch()
    for source in download("org/tiny:q8_0"), download("org/tiny", gguf_file=parts[0]):
        assert [file.name for file in source.folder.gguf_files] == sorted(hub.fetched) == parts
    with pytest.raises(IntelSpecError, match=r"no GGUF file that matches .*Q6_K"):
        download("org/tiny:Q6_K")
