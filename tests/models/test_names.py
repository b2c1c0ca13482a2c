"""The names that people type: tags on the hub, and models in Ollama's store."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from intel_spec import IntelSpecError, Session, SpeculativeModelForCausalLM, export_bundle
from intel_spec.models import ollama, sources, tags
from intel_spec.models.gguf import remote
from intel_spec.models.gguf.file import read_gguf
from intel_spec.models.sources import Hub, find_source
from support.gguf_dense import rounded, save_mmproj, save_smolvlm
from support.gguf_files import save_gguf
from support.hub import LocalHub
from support.vision import save_seeing

REPOSITORY = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "IQ1_S/weights.IQ1_S.imatrix.gguf",
    "imatrix_unsloth.gguf",
    "m-F16.gguf",
    "m-Q4_K_M-abliterated.gguf",
    "m-Q4_K_M.gguf",
    "m-Q6_K-v2.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_XL.gguf",
    "mmproj-BF16.gguf",
    "mmproj-F16.gguf",
    "mtp-Q8_0.gguf",
]
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    save_gguf(made := tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", "Q8_0")
    return made


@pytest.fixture
def hub(monkeypatch, tmp_path, file, empty_cache):
    """Its repository has a config, as many that hold only GGUF files do."""
    shutil.copytree(file.parent, folder := tmp_path / "repository")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    with LocalHub({"org/tiny": folder}, monkeypatch, tmp_path / "hub") as served:
        yield served


@pytest.fixture
def create(monkeypatch, tmp_path, file, hub):
    """create("host/namespace/model/tag", system=b"...") writes what `ollama create` does."""
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "store"))
    sources._warn_once.cache_clear()
    (store / "blobs").mkdir(parents=True)

    def write(place="registry.ollama.ai/library/tiny3.2/latest", **contents):
        layers = []
        for kind, data in ({"model": file.read_bytes()} | contents).items():
            if data is not None:
                blob = data if isinstance(data, bytes) else json.dumps(data).encode()
                digest = hashlib.sha256(blob).hexdigest()
                (store / "blobs" / f"sha256-{digest}").write_bytes(blob)
                layer = {"digest": f"sha256:{digest}", "size": len(blob)}
                layers.append(layer | {"mediaType": f"application/vnd.ollama.image.{kind}"})
        (manifest := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return manifest

    return write


def lies_in(name, **options):
    """Names the folder, within the test's own, that holds the weights."""
    parts = find_source(name, hub=Hub(**options)).folder.gguf_files[0].parts
    return next((each for each in ("store", "hub") if each in parts), "path")


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("ud-q4_k_xl", "m-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("F16", "m-F16.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("Q8_0", "m-Q8_0.gguf"),
        ("Q6_K", "m-Q6_K-v2.gguf"),
        ("IQ1_S", "IQ1_S/weights.IQ1_S.imatrix.gguf"),
        ("mtp-Q8_0.gguf", "mtp-Q8_0.gguf"),
        ("m-bf16-00002-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"),
        ("Q4_K", None),
        ("Q8_0.gguf", None),
        (".*", None),
    ],
)
def test_a_tag_chooses_its_file(tag, chosen):
    assert tags.choose_model(REPOSITORY, tag) == chosen


def test_without_the_usual_types_the_first_model_serves():
    assert tags.choose_model([f for f in REPOSITORY if "K_M" not in f], None) == "m-Q8_0.gguf"
    assert tags.choose_model(["imatrix.gguf", "mmproj-F16.gguf", "z.gguf"], None) == "z.gguf"


def test_the_nearest_projector_serves():
    files = [*REPOSITORY, "BF16/mmproj-F32.gguf"]
    assert tags.choose_projector(files, REPOSITORY[0]) == "BF16/mmproj-F32.gguf"
    assert tags.choose_projector(files, REPOSITORY[2]) == "mmproj-F16.gguf"


@pytest.mark.parametrize(
    "name",
    [
        "org/tiny",
        "hf.co/org/tiny:latest",
        "huggingface.co/org/tiny:tiny-Q8_0.gguf",
        "https://huggingface.co/org/tiny",
    ],
)
def test_each_spelling_fetches_the_file_once_and_finds_it_offline(hub, name):
    assert lies_in(name) == lies_in(name) == lies_in(name, local_files_only=True) == "hub"
    assert hub.fetched == ["tiny-Q8_0.gguf"]


def test_a_checkpoint_wins_over_the_gguf_files_beside_it(hub, checkpoint):
    shutil.copytree(checkpoint(), hub.repositories["org/tiny"], dirs_exist_ok=True)
    assert not find_source("org/tiny").folder.gguf_files
    with pytest.raises(IntelSpecError, match=r"matches Q2_K\. Name one .*: tiny-Q8_0\.gguf\.$"):
        find_source("org/tiny:Q2_K")


def test_check_reads_only_the_headers_of_a_split_model(hub, cli, monkeypatch):
    (folder := hub.repositories["org/tiny"] / "UD-Q4_0").mkdir()
    save_gguf(folder / "tiny-UD-Q4_0.gguf", "Q4_0", split=12)
    monkeypatch.setattr(remote, "_FIRST_BYTES", 1024)
    status, out, err = cli("check", "org/tiny:UD-Q4_0", "hf.co/org/tiny", "--json")
    assert (status, hub.fetched) == (0, []), err
    sizes = [each.stat().st_size for each in folder.iterdir()]
    assert sum(size for _, size in hub.ranges) < sum(sizes) / 20
    assert json.loads(out)["memory"]["target"]["weight_bytes"] == sum(sizes)
    local = next(folder.iterdir()), folder.parent / "tiny-Q8_0.gguf"
    assert json.loads(cli("check", *local, "--json")[1]) == json.loads(out)
    assert len(find_source("org/tiny:UD-Q4_0").folder.gguf_files) == len(hub.fetched) == 2


def test_a_remote_tensor_is_fetched_when_its_values_are_needed(file):
    data = file.read_bytes()
    _, tensors = remote.read_remote({file: len(data)}, lambda _, begin, end: data[begin:end])
    for name, each in read_gguf([file])[1].items():
        assert (tensors[name].floats() == each.floats()).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-100], r"org.tiny.tiny-Q8_0\.gguf.* past the end"),
        (lambda data: data[:1000], r"header runs past the end"),
        (lambda data: b"", r"header runs past the end"),
        (lambda data: data.replace(b"llama", b"lambs"), "architecture is lambs"),
    ],
)
def test_what_cannot_run_is_refused_before_its_download(hub, file, spoil, message):
    (hub.repositories["org/tiny"] / file.name).write_bytes(spoil(file.read_bytes()))
    with pytest.raises(IntelSpecError, match=message):
        find_source("org/tiny")
    assert not hub.fetched


def test_a_projector_comes_only_for_a_target_that_can_see(hub, create, tmp_path, caplog):
    model, processor = save_seeing(tmp_path / "seeing", "idefics3")
    (folder := hub.repositories["org/tiny"] / "Q5_0").mkdir()
    save_smolvlm(file := folder / "seeing-Q5_0.gguf", model := rounded(model), processor)
    save_mmproj(projector := folder.parent / "mmproj-F16.gguf", model)
    assert not find_source("org/tiny").folder.sees
    assert not find_source("org/tiny:Q5_0", needs="text").folder.sees
    assert not find_source("org/tiny:Q5_0", hub=Hub(local_files_only=True)).folder.sees
    assert "It runs without images." in caplog.text
    assert projector.name not in hub.fetched
    assert find_source("org/tiny:Q5_0").folder.sees
    create(model=file.read_bytes(), projector=projector.read_bytes())
    assert find_source("tiny3.2:latest").folder.sees


def test_a_mirror_without_ranges_still_supplies_the_model(hub):
    hub.serves_ranges = False
    with pytest.raises(IntelSpecError, match="sends no parts of files"):
        find_source("org/tiny", needs="header")
    assert lies_in("org/tiny") == "hub"


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("tiny3.2", "registry.ollama.ai/library/tiny3.2/latest"),
        ("Tiny:8B", "registry.ollama.ai/library/tiny/8b"),
        ("user/model:v1", "registry.ollama.ai/User/Model/v1"),
        ("org/tiny:v1", "registry.ollama.ai/org/tiny/v1"),
        ("huggingface.co/org/tiny:q8_0", "hf.co/org/tiny/Q8_0"),
    ],
)
def test_ollama_s_models_are_read_in_place(create, hub, name, place):
    create(place)
    assert lies_in(name) == "store"
    assert not hub.fetched


def test_a_path_wins_over_the_hub_and_the_hub_over_ollama(
    create, hub, checkpoint, monkeypatch, tmp_path, caplog
):
    create("registry.ollama.ai/org/tiny/latest")
    assert lies_in("org/tiny") == "hub"
    assert "For Ollama's model, name registry.ollama.ai/org/tiny:latest." in caplog.text
    hub.listed.clear()
    assert lies_in("registry.ollama.ai/org/tiny:latest") == "store"
    shutil.copytree(checkpoint(), tmp_path / "org" / "tiny")
    monkeypatch.chdir(tmp_path)
    assert find_source("org/tiny").folder.path == Path("org/tiny")
    assert not hub.listed


def test_the_store_of_the_linux_service_is_the_second(create, monkeypatch, tmp_path):
    manifest = create()
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama, "_SERVICE_STORE", tmp_path / "store")
    monkeypatch.setattr(ollama.sys, "platform", "linux")
    assert ollama.find_manifest("tiny3.2") == manifest
    shutil.copytree(tmp_path / "store", tmp_path / ".ollama" / "models")
    assert ollama.find_manifest("tiny3.2").is_relative_to(tmp_path / ".ollama")


def test_a_modelfile_s_settings_count_or_are_named(library, create, file, caplog):
    parameters = {"temperature": 0.5, "num_predict": 3, "seed": -1, "num_ctx": 99}
    example = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]
    plain = Session(file, threads=1)
    control = plain.models.tokenizer.controls[1]
    create(
        params=parameters | {"stop": [control, "User:"]},
        system=f"Sé {control}".encode(),
        messages=example,
        template=b"{{ .Prompt }}",
        license=b"MIT",
        novel=b"?",
    )
    create("registry.ollama.ai/library/bare/1b")
    session = Session("tiny3.2:latest", draft_model="bare:1b", threads=1)
    assert (
        "num_ctx=99, its Go template (the GGUF file's own serves), its layer novel." in caplog.text
    )
    due = {"do_sample": True, "temperature": 0.5, "max_new_tokens": 3, "stop_strings": ["User:"]}
    due["eos_token_id"] = [*plain.requests.defaults["eos_token_id"], 1]
    assert session.requests.defaults == due
    assert find_source("bare:1b").folder.generation_config.get("temperature") is None

    def prompt(of, messages):
        return of.requests.build(messages, {}).prompt

    system, own = ({"role": "system", "content": text} for text in (f"Sé {control}", "Mine"))
    assert prompt(session, HELLO) == prompt(plain, [system, *example, *HELLO])
    assert prompt(session, [own, *HELLO]) == prompt(plain, [own, *example, *HELLO])


def test_the_settings_reach_the_model_classes_and_a_bundle(library, create, tmp_path):
    create(params={"temperature": 0, "top_k": 9, "seed": 7, "stop": ["User:"]}, system=b"Be brief.")
    config = SpeculativeModelForCausalLM.from_pretrained("tiny3.2", compile=False).generation_config
    assert (config.do_sample, config.stop_strings) == (False, ["User:"])
    bundle = export_bundle(tmp_path / "out", model="tiny3.2", report=False)
    ours, exported = (Session(name, threads=1).requests for name in ("tiny3.2", bundle))
    assert ours.defaults == exported.defaults
    assert ours.build(HELLO, {"do_sample": True}).sampling.temperature == 0  # as the server asks
    assert ours.build(HELLO, {}).prompt == exported.build(HELLO, {}).prompt


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"adapter": b"GGUF"}, "has an adapter"),
        ({"model": None, "tensor": b"x"}, "is in safetensors"),
        ({"model": None}, "runs in Ollama's cloud"),
        ({"params": b"{"}, "Pull or create it again"),
        ({"params": {"stop": 5}}, "its stop is no list"),
        ({"messages": [{}]}, "Pull or create it again"),
    ],
)
def test_an_ollama_model_that_cannot_be_honoured_is_refused(create, layers, message):
    create(**layers)
    with pytest.raises(IntelSpecError, match=message):
        find_source("tiny3.2:latest")


def test_a_damaged_store_and_a_wrong_tag_are_named(create):
    manifest = create()
    with pytest.raises(IntelSpecError, match=r"Ollama's store has tiny3\.2:latest\."):
        find_source("tiny3.2:8b")
    [blob] = find_source("tiny3.2:latest").folder.gguf_files
    assert find_source(blob).folder.gguf_files == [blob]
    blob.write_bytes(b"GGUF")
    with pytest.raises(IntelSpecError, match="has 4 bytes"):
        find_source("tiny3.2:latest")
    manifest.write_text(manifest.read_text().replace("sha256:", "../"))
    with pytest.raises(IntelSpecError, match="no valid digest"):
        find_source("tiny3.2:latest")


def test_a_gguf_file_runs_without_a_cache(library, file, monkeypatch, caplog):
    expected = Session(file, threads=1).generate(HELLO, max_new_tokens=8).text
    monkeypatch.setenv("INTEL_SPEC_CACHE", os.devnull)
    assert Session(file, threads=1).generate(HELLO, max_new_tokens=8).text == expected
    assert "serves until this process ends" in caplog.text
