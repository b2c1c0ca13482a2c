"""GGUF files against transformers, on the weights that the gguf package reads out of them."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from intel_spec import IntelSpecError, Session
from intel_spec.engines.base.conformance import logits_of
from support.checks import FINE, assert_accepted_and_rejected, mean_kl, median_kl, open_runner
from support.gguf_families import ARCHITECTURES, save_family
from support.gguf_files import save_gguf
from support.tiny import byte_tokenizer

pytestmark = pytest.mark.usefixtures("library")

TOKENS = list(range(20, 80))


@torch.no_grad()
def distance(reference, runner):
    measure = median_kl if hasattr(reference.config, "num_experts_per_tok") else mean_kl
    return measure(
        reference(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy(),
        logits_of(runner, TOKENS),
    )


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    save_gguf(path := tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", "Q8_0")
    return path


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", "Q4_1"])
def test_a_file_keeps_its_own_numbers(tmp_path, kind):
    """Only weights of fewer than 8 bits meet 8-bit activations."""
    reference = save_gguf(tmp_path / "a.gguf", kind)
    assert distance(reference, open_runner(tmp_path / "a.gguf", **FINE)) < (
        1e-3 if "4" in kind else 1e-6
    )


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_each_architecture_in_a_split_file(tmp_path, model_type, config):
    reference = save_gguf(tmp_path / "a.gguf", "Q8_0", model_type, split=9, **config)
    *_, last = sorted(tmp_path.glob("a-*.gguf"))
    assert distance(reference, open_runner(last, **FINE)) < 1e-6
    last.unlink()
    with pytest.raises(IntelSpecError, match=f"{last.name} is missing"):
        Session(min(tmp_path.glob("a-*.gguf")))


@pytest.mark.parametrize(
    ("kind", "options"), [("F16", {"weight_format": "int8"}), ("Q4_0", {"kernels": "stock"})]
)
def test_other_formats_and_other_kernels_go_through_an_export(tmp_path, kind, options):
    reference = save_gguf(tmp_path / "a.gguf", kind)
    session = Session(tmp_path / "a.gguf", **options)
    assert session.models.folder.is_ir
    assert distance(reference, session.models.pair().target.runner) < 2e-3


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hybrids_and_experts_as_they_are_and_through_an_export(tmp_path, architecture):
    """gpt-oss has its experts in MXFP4, which meets 8-bit activations."""
    reference = save_family(file := tmp_path / "a.gguf", architecture)
    session = Session(file, **FINE)
    assert session.models.folder.gguf_files
    assert distance(reference, session.models.pair().target.runner) < (
        2e-3 if architecture == "gpt-oss" else 1e-6
    )
    assert (
        distance(reference, Session(file, weight_format="fp32").models.pair().target.runner) < 1e-8
    )


def test_a_chat_with_a_draft_of_either_kind(file, tmp_path, cli):
    save_gguf(tmp_path / "q4.gguf", "Q4_0")
    assert cli("export", "-m", file, "--no-report", tmp_path / "out")[0] == 0
    chat, options = (
        [{"role": "user", "content": "Hi"}],
        {"max_new_tokens": 60, "min_new_tokens": 60},
    )
    for target, draft in (file, tmp_path / "q4.gguf"), (tmp_path / "out", tmp_path / "q4.gguf"):
        session = Session(target, draft_model=draft)
        answer = session.generate(chat, num_assistant_tokens=4, **options)
        assert answer.token_ids == session.generate(chat, speculate=False, **options).token_ids
        assert_accepted_and_rejected(answer.stats)
    assert Session(file, draft_model=tmp_path / "out").draft_engine.bit_exact
    due = byte_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert list(session.requests.build(chat, {}).prompt) == due
    assert session.models.tokenizer.encode("ab") == [271]


@pytest.mark.parametrize(
    ("kind", "metadata", "message"),
    [
        ("Q8_0", {"llama.expert_group_count": 8}, "expert_group_count=8"),
        (
            "Q8_0",
            {"llama.expert_count": 8, "llama.expert_used_count": 2},
            "lacks blk.0.ffn_down_exps",
        ),
        ("Q8_0", {"llama.attention.key_length": 32}, "wrong shape for blk.0.attn_k.weight"),
    ],
)
def test_what_it_cannot_run_is_named(tmp_path, kind, metadata, message):
    save_gguf(tmp_path / "a.gguf", kind, metadata=metadata)
    with pytest.raises(IntelSpecError, match=message):
        Session(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-100], r"output\.weight ends 100 bytes past"),
        (lambda data: data[:900], "past the end of the file, at .* 'tokenizer.ggml.tokens'"),
        (lambda data: b"", "header"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "header"),
    ],
)
def test_a_damaged_file_is_refused(file, tmp_path, spoil, message):
    (tmp_path / "a.gguf").write_bytes(spoil(file.read_bytes()))
    with pytest.raises(IntelSpecError, match=message):
        Session(tmp_path / "a.gguf")


def test_fuzzed_files_run_or_are_refused(file, tmp_path):
    whole, ran = file.read_bytes(), []
    tensors = whole.index(b"token_embd.weight")

    @settings(max_examples=200)
    @given(
        st.integers(0, 500) | st.integers(tensors, tensors + 1200),
        st.sampled_from([0, 1, 2, 12, 127, 255]),
    )
    def check(place, byte):
        (spoiled := tmp_path / f"{place}-{byte}.gguf").write_bytes(
            whole[:place] + bytes([byte]) + whole[place + 1 :]
        )
        with contextlib.suppress(IntelSpecError):
            ran.append(logits_of(open_runner(spoiled, keeps_packed=False), [5, 6]))
        spoiled.unlink()

    check()
    assert 0 < len(ran) < 200
