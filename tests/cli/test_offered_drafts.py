"""The draft that a model from the hub gets when none is named."""

import json
import shutil

import pytest
from huggingface_hub import constants

from intel_spec import Session
from intel_spec.models.known_drafts import known_draft, known_pairs
from intel_spec.models.sources import find_source
from intel_spec.runtime.opening import loading, placing
from support.gguf_files import save_gguf
from support.heads import add_built_in, save_head
from support.hub import LocalHub

TARGET, SIBLING = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN, HEAD = "Qwen/Qwen3-8B", "RedHatAI/Qwen3-8B-speculator.eagle3"
LLAMAS = "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3"


@pytest.fixture
def hub(monkeypatch, tmp_path, checkpoint, noisy_draft):
    repositories = {TARGET: checkpoint(), SIBLING: noisy_draft}
    with LocalHub(repositories, monkeypatch, tmp_path / "hub") as served:
        yield served


@pytest.fixture
def generate(cli, monkeypatch):
    """Gives the answer's tokens, the draft that was loaded, and the lines about a draft."""
    real, drafts = Session.start, []

    def start(session, request):
        drafts.append(session.models.pair().draft)
        return real(session, request)

    def run(model, *flags):
        status, out, err = cli(
            "generate", "-m", model, "-p", "Hi", "--max-new-tokens", 24, "--json", *flags
        )
        assert status == 0, err
        lines = [each for each in err.splitlines() if each.startswith(("The draft", "No draft"))]
        run.stats, run.err = json.loads(out)["stats"], err
        return json.loads(out)["token_ids"], drafts[-1], lines

    monkeypatch.setattr(Session, "start", start)
    return run


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        (TARGET.lower(), SIBLING),
        (f"{TARGET}-GGUF", SIBLING),
        ("https://huggingface.co/bartowski/SmolLM2-1.7B-Instruct-GGUF:IQ4_XS", SIBLING),
        ("hf.co/unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL", HEAD),
        ("bartowski/Qwen_Qwen3-8B-GGUF", HEAD),
        ("someone/Qwen3-8B-Q4_K_M-GGUF", HEAD),
        ("OpenVINO/Qwen3-8B-int4-cw-ov", HEAD),
        ("RedHatAI/Qwen3-8B-FP8-dynamic", HEAD),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", LLAMAS),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "Qwen/Qwen2.5-0.5B-Instruct"),
        ("qwen3:8b", HEAD),
        ("registry.ollama.ai/library/qwen3:8b-q8_0", HEAD),
        ("llama3.1:latest", LLAMAS),
        ("llama3.1:8b-instruct-q4_K_M", LLAMAS),
        *[(each, None) for each in ("llama3.1:405b", "llama3.1:8b-text-q4_0", "someone/qwen3:8b")],
        *[(each, None) for each in (SIBLING, HEAD, f"{QWEN}-Base", "Qwen/Qwen3-30B-A3B", "")],
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", None),
        ("someone/Qwen3-8B-abliterated-GGUF", None),
    ],
)
def test_a_copy_gets_its_models_draft_and_a_tuned_model_none(name, draft):
    assert known_draft(name) == draft


def test_each_listed_name_leads_to_its_own_pair():
    for pair in known_pairs():
        assert pair["source"].startswith("https://")
        names = [*pair["models"], *pair.get("ollama", ())]
        assert {known_draft(each) for each in names} == {pair["draft"]}


def test_a_sibling_is_announced_before_any_download_and_can_be_declined(
    library, hub, generate, empty_cache, noisy_draft
):
    fast, _, (line,) = generate(TARGET, "--num-assistant-tokens", 3)
    size = (noisy_draft / "model.safetensors").stat().st_size / 1e6
    assert line.startswith(f"The draft is {SIBLING}, a small sibling, with {size:.0f} MB to down")
    assert generate.err.index(line) < generate.err.index("Downloading")
    assert 0 < generate.stats["accepted_tokens"] < generate.stats["drafted_tokens"]
    assert "download" not in generate(TARGET)[2][0]
    hub.listed.clear()
    for flags in ["--draft-model", "none"], ["--no-speculate"], ["--prompt-lookup-num-tokens", 3]:
        assert generate(TARGET, *flags) == (fast, None, [])
    assert Session(TARGET).draft_engine is None
    assert set(hub.listed) == {TARGET}


def test_a_mirror_that_lists_no_sizes_is_asked_for_them(hub, noisy_draft):
    hub.lists_sizes = False
    assert find_source(SIBLING).bytes_due() == (noisy_draft / "model.safetensors").stat().st_size
    assert "model.safetensors" not in hub.fetched


def test_a_gguf_copy_gets_the_sibling_too(library, hub, generate, tmp_path):
    (folder := tmp_path / "copy").mkdir()
    save_gguf(folder / "m-Q8_0.gguf", "Q8_0")
    hub.repositories["someone/SmolLM2-1.7B-Instruct-GGUF"] = folder
    _, draft, _ = generate("someone/SmolLM2-1.7B-Instruct-GGUF:Q8_0")
    assert draft.folder.record["source"] == SIBLING
    assert draft.folder.is_translated  # the file names one token otherwise


def test_a_published_head(library, hub, generate, checkpoint, tmp_path):
    hub.repositories |= {QWEN: checkpoint(), HEAD: save_head(tmp_path / "head", checkpoint())}
    tokens, draft, (line,) = generate(QWEN, "--num-assistant-tokens", 2)
    assert (draft.head.kind, f"{HEAD}, a published head" in line) == ("EAGLE-3", True)
    assert tokens == generate(QWEN, "--no-speculate")[0]


def test_a_models_own_draft_comes_first(library, hub, generate, bundle, checkpoint, tmp_path):
    hybrid = add_built_in(shutil.copytree(checkpoint("qwen3_5_text"), tmp_path / "hybrid"))
    for folder, kind in (bundle, "the bundle's own"), (hybrid, "the model's own head"):
        hub.repositories[TARGET] = folder
        tokens, draft, (line,) = generate(TARGET)
        assert draft
        assert line.startswith(f"The draft is {kind}.")
        assert generate(TARGET, "--draft-model", "none") == (tokens, None, [])
    assert SIBLING not in hub.listed


def test_an_unknown_model_has_lookups_and_a_path_asks_no_hub(hub, generate, checkpoint, tmp_path):
    assert generate(shutil.copytree(checkpoint(), tmp_path / TARGET))[1:] == (None, [])
    assert not hub.listed
    _, draft, (line,) = generate(SIBLING)
    assert (draft, f"No draft is known for {SIBLING}, so lookups" in line) == (None, True)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("absent", "no folder or hub model"),
        ("gated", "is gated"),
        ("offline", "did not supply"),
        ("damaged", "model.safetensors"),
        ("unfit", "cannot draft"),
        ("unsupported", "no room on the device"),
        ("unloadable", "no room on the device"),
    ],
)
def test_a_failing_draft_costs_one_line_unless_it_was_named(
    library, hub, generate, cli, monkeypatch, tmp_path, checkpoint, noisy_draft, fault, reason
):
    def fail(*_):
        raise MemoryError("no room on the device")

    plain = generate(TARGET, "--draft-model", "none")[0]
    match fault:
        case "absent":
            del hub.repositories[SIBLING]
        case "gated":
            hub.refuses = lambda _, name: name == SIBLING and 403
        case "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        case "damaged":
            hub.repositories[SIBLING] = folder = shutil.copytree(noisy_draft, tmp_path / "cut")
            (folder / "model.safetensors").write_bytes(b"\0" * 100)
        case "unfit":
            hub.repositories[SIBLING] = save_head(
                tmp_path / "h", checkpoint(), target_hidden_size=8
            )
        case "unsupported":
            monkeypatch.setattr(placing, "place_draft", fail)
        case "unloadable":
            monkeypatch.setattr(loading, "_load_draft", fail)
    tokens, draft, lines = generate(TARGET)
    (line,) = (each for each in lines if "left out" in each)
    assert (tokens, draft, reason in line) == (plain, None, True), line
    if fault in ("unsupported", "unloadable"):
        with pytest.raises(MemoryError):
            Session(TARGET, draft_model=SIBLING)
    else:
        assert cli("generate", "-m", TARGET, "--draft-model", SIBLING, "-p", "Hi")[:2] == (1, "")


def test_ctrl_c_is_not_taken_for_a_failing_draft(hub, cli, monkeypatch):
    def interrupt(*_):
        raise RuntimeError("wrapped") from KeyboardInterrupt()

    monkeypatch.setattr(placing, "place_draft", interrupt)
    assert cli("generate", "-m", TARGET, "-p", "Hi")[:2] == (130, "")
