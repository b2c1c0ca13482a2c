"""What a GGUF file's keys mean: its architecture, tokenizer, sampling, parts and encoder."""

import json
import struct

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from intel_spec import IntelSpecError, Session
from intel_spec.engines.base.conformance import logits_of
from intel_spec.models.families import describe
from intel_spec.models.families.config import UndescribedError
from intel_spec.models.gguf.config import config_of
from intel_spec.models.gguf.file import GgufTensor, read_gguf
from intel_spec.models.gguf.folder import files_of, folder_for
from intel_spec.models.gguf.sampling import sampling_of
from intel_spec.models.gguf.tokenizer import Vocabulary
from support.checks import FINE, mean_kl, open_runner
from support.gguf_dense import DENSE, USUAL, rounded, save_dense, save_mmproj, save_smolvlm
from support.gguf_files import save_gguf
from support.vision import chat_about, greedy_tokens, picture, save_seeing

TOKENS = list(range(20, 80))
EMBEDDING = {"token_embd.weight": GgufTensor("F32", (272, 128), np.empty((0, 0), np.uint8))}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
USUAL_SCALE = 1 + 0.1 * np.log(4)
BYTES = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ["a", "b", "ab", "e", "Ã", "©"],
    "merges": ["a b"],
}
PIECES = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "b", "▁a", "ab", "<", "s>", "s", ">"],
    "token_type": [2, 3, 3, 6, *[1] * 9],
    "scores": [0] * 13,
}


def metadata_of(architecture, own=(), tokenizer=()):
    keys = {f"{architecture}.{name}": value for name, value in (USUAL | dict(own)).items()}
    keys |= {f"tokenizer.ggml.{name}": value for name, value in dict(tokenizer).items()}
    return keys | {"general.architecture": architecture}


def first_mixer(architecture, own):
    return describe(config_of(metadata_of(architecture, own), EMBEDDING)).blocks[0].mixer


def tokenizer_of(keys, architecture="llama"):
    entries = Vocabulary(metadata_of(architecture, tokenizer=keys)).tokenizer()
    return Tokenizer.from_str(json.dumps(entries))


@torch.no_grad()
@pytest.mark.parametrize("architecture", DENSE)
def test_each_dense_architecture_gives_the_logits_of_transformers(library, tmp_path, architecture):
    model = save_dense(tmp_path / "a.gguf", architecture)
    expected = model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    assert mean_kl(expected, logits_of(open_runner(tmp_path / "a.gguf", **FINE), TOKENS)) < 1e-6


@pytest.mark.parametrize(
    ("architecture", "depth", "scalar"),
    [("gemma2", 46, 32), ("gemma3", 62, 32), ("gemma3", 46, 48)],
)
def test_the_largest_gemmas_have_their_own_query_scale(architecture, depth, scalar):
    own = {"block_count": depth, "attention.key_length": 48}
    assert first_mixer(architecture, own).scale == scalar**-0.5


@pytest.mark.parametrize(
    ("own", "scale"),
    [
        ({}, USUAL_SCALE),
        ({"rope.scaling.yarn_attn_factor": 1.0, "rope.scaling.yarn_ext_factor": 1.0}, USUAL_SCALE),
        ({"rope.scaling.yarn_attn_factor": 0.8782488}, 1),  # DeepSeek's Qwen3
        ({"rope.scaling.yarn_attn_factor": 1.25}, 1.25),
        ({"rope.scaling.attn_factor": 2.0}, 2 * USUAL_SCALE),
    ],
)
def test_yarn_takes_its_scale_from_either_key(own, scale):
    assert first_mixer("qwen3", YARN | own).rope.factor == pytest.approx(scale)


@pytest.mark.parametrize(
    ("own", "first"),
    [
        ({"rope.scaling.factor": 4.0}, 0.25),
        ({"rope.scale_linear": 4.0}, 0.25),
        ({"rope.scaling.factor": 4.0, "rope.scaling.type": "none"}, 1),
        ({"rope.scaling.finetuned": True, "expert_count": 0, "attention.causal": True}, 1),
    ],
)
def test_older_and_idle_keys_are_read_as_llama_cpp_reads_them(own, first):
    assert first_mixer("llama", own).rope.frequencies[0] == first


@pytest.mark.parametrize(
    ("architecture", "own"),
    [
        ("llama", {"attention.causal": False}),
        ("llama", {"rope.scaling.attn_factor": 1.5}),
        ("llama", {"rope.scaling.type": "longrope"}),
        ("llama", {"rope.dimension_count": 16}),
        ("llama", {"attention.temperature_scale": 0.1}),
        ("llama", {"feed_forward_length": "wide"}),
        ("qwen3", {"rope.scaling.yarn_log_multiplier": 0.1} | YARN),
        ("qwen3", {"attention.sliding_window": 8}),
        ("qwen3moe", {"expert_weights_norm": False}),
        ("granite", {"rope.scaling.finetuned": False}),
        ("gemma3", {"rope.local.freq_base": 1e4}),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_named(architecture, own):
    with pytest.raises(UndescribedError, match=f"its key {architecture}.{next(iter(own))}="):
        config_of(metadata_of(architecture, own), EMBEDDING)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "rwkv7"}, "general.architecture is rwkv7"),
        ({"general.type": "adapter"}, "general.type is adapter"),
        ({"llama.block_count": None}, "lacks the key llama.block_count"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "key tokenizer.ggml.tokens="),
        ({"tokenizer.ggml.token_type": [1]}, "key tokenizer.ggml.token_type="),
        ({"tokenizer.ggml.merges": ["b a"]}, "tokenizer.ggml.merges holds 'b a'"),
        ({"tokenizer.ggml.eos_token_id": 6}, "tokenizer.ggml.eos_token_id=6"),
        ({"tokenizer.ggml.add_bos_token": True}, "lacks the key tokenizer.ggml.bos_token_id"),
        ({"tokenizer.ggml.pre": "default"}, "tokenizer.ggml.pre='default'"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer.ggml.model='t5'"),
        ({"tokenizer.ggml.normalizer.nfkd": True}, "tokenizer.ggml.normalizer.nfkd=True"),
    ],
)
def test_a_missing_or_wrong_key_is_named(changes, message):
    with pytest.raises(UndescribedError, match=message):
        files_of(metadata_of("llama", tokenizer=BYTES) | changes, EMBEDDING)


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    for scores, due in ([-1, -2], [1, 7, 6, 3]), ([-2, -1], [1, 4, 8, 3]):
        tokenizer = tokenizer_of(PIECES | {"scores": [0] * 7 + scores + [0] * 4})
        assert (tokenizer.encode("ab!").ids, tokenizer.decode(due)) == (due, "ab!")


def test_no_merge_spells_a_control_token():
    tokenizer = tokenizer_of(PIECES)
    tokenizer.encode_special_tokens = True
    assert tokenizer.encode("<s>").tokens == ["<s>", "▁", "<", "s>"]


@pytest.mark.parametrize(
    ("architecture", "keys", "text", "tokens"),
    [
        ("llama", PIECES, "a</s> a", "<s> ▁a </s> ▁ ▁a"),
        ("phi3", PIECES, "a</s> a", "<s> ▁a </s> ▁a"),
        ("llama", PIECES | {"metaspace.prepend_scheme": "first"}, "a</s>a", "<s> ▁a </s> a"),
        ("gemma3", PIECES | {"add_space_prefix": False, "add_eos_token": True}, "a", "<s> a </s>"),
        ("llama", BYTES | {"normalizer.nfc": True}, "e\u0301", "Ã ©"),
        (
            "llama",
            BYTES | {"normalizer.lowercase": True, "normalizer.strip_accents": True},
            "É",
            "e",
        ),
    ],
)
def test_spaces_and_normalizers_follow_the_keys(architecture, keys, text, tokens):
    ids = tokenizer_of(keys, architecture).encode(text).ids
    assert [keys["tokens"][n] for n in ids] == tokens.split()


@pytest.mark.parametrize(
    ("more", "ends"),
    [(["<end_of_turn>", "<|end|>"], [0, 7, 6]), (["<|end|>", "<|return|>"], [0, 7])],
)
def test_the_tokens_that_end_an_answer_are_known_by_sight(more, ends):
    keys = BYTES | {"tokens": BYTES["tokens"] + more, "eos_token_id": 0, "suppress_tokens": [3, 99]}
    found = Vocabulary(metadata_of("llama", tokenizer=keys)).token_ids()
    assert (found["eos_token_id"], found["suppress_tokens"]) == (ends, [3])


@pytest.mark.parametrize(
    ("keys", "entries"),
    [
        ({"temp": 0.0}, {"temperature": 0, "do_sample": False}),
        ({"penalty_repeat": 1.1, "penalty_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0, "mirostat": 0}, {}),
    ],
)
def test_a_sampling_key_that_is_off_asks_for_nothing(keys, entries):
    assert sampling_of({f"general.sampling.{n}": v for n, v in keys.items()}) == (entries, [])


def test_sampling_keys_are_defaults_and_each_start_names_unused_keys(library, tmp_path, caplog):
    keys = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    metadata = {
        f"general.sampling.{name}": value for name, value in (keys | {"mirostat": 2}).items()
    }
    metadata |= {"fork.rotation": 128, "quantize.imatrix.file": "a"}
    save_gguf(file := tmp_path / "a.gguf", "Q8_0", metadata=metadata)
    session = Session(file)
    given = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
    given["repetition_penalty"] = 1.1
    assert session.models.folder.generation_config.items() >= given.items()
    own, stated, greedy = (
        session.generate(TOKENS, max_new_tokens=20, **each).token_ids
        for each in ({"seed": 1}, given | {"seed": 1}, {"do_sample": False})
    )
    assert own == stated != greedy
    folder_for(file)
    assert caplog.text.count("honour: general.sampling.mirostat, fork.rotation.") == 2


def test_a_part_under_another_name_is_refused(tmp_path):
    save_gguf(tmp_path / "a.gguf", "Q8_0", split=9)
    first, second, third = sorted(tmp_path.iterdir())
    third.write_bytes(second.read_bytes())
    with pytest.raises(IntelSpecError, match=f"{third.name} has split.no=1 and split.count=3"):
        Session(first)
    with pytest.raises(IntelSpecError, match=r"has split\.no=0 and split\.count=3"):
        Session(first.rename(tmp_path / "alone.gguf"))


def test_tensors_that_overlap_are_named(tmp_path):
    save_gguf(file := tmp_path / "a.gguf", "Q8_0")
    data = bytearray(file.read_bytes())
    after = data.index(name := b"output_norm.weight") + len(name)
    struct.pack_into("<Q", data, after + 16, 32)  # past its rank, its size and its type
    file.write_bytes(data)
    with pytest.raises(IntelSpecError, match=r"token_embd\.weight and output_norm\.weight overlap"):
        read_gguf([file])


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    model, processor = save_seeing(tmp_path_factory.mktemp("smolvlm"), "idefics3")
    return rounded(model), processor


@pytest.mark.parametrize("options", [{}, {"weight_format": "fp32"}])
def test_the_mmproj_file_beside_a_model_lets_it_see(library, smolvlm, tmp_path, options):
    save_smolvlm(file := tmp_path / "a.gguf", *smolvlm)
    save_mmproj(tmp_path / "mmproj-a.gguf", smolvlm[0], {"vision.projection_dim": 64})
    save_mmproj(tmp_path / "other-MMPROJ.gguf", smolvlm[0], is_older=bool(options))
    prompt, expected = greedy_tokens(*smolvlm, chat := chat_about(picture()), 6)
    session = Session(file, **options)
    assert session.models.folder.is_ir == bool(options)
    assert list(map(int, session.requests.build(chat, {}).prompt)) == prompt
    assert session.generate(chat, max_new_tokens=6).token_ids == expected


def test_an_mmproj_file_that_does_not_serve_costs_only_the_images(library, smolvlm, tmp_path):
    def assert_blind(why):
        session = Session(file)
        assert session.generate(TOKENS, max_new_tokens=1).token_ids
        with pytest.raises(IntelSpecError, match=f"cannot see images, since .*{why}"):
            session.generate(chat_about(picture()))

    save_smolvlm(file := tmp_path / "a.gguf", *smolvlm)
    assert_blind("no mmproj file lies beside it")
    save_mmproj(projector := tmp_path / "mmproj.gguf", smolvlm[0], {"vision.window_size": 8})
    assert_blind("clip.vision.window_size=8")
    save_mmproj(projector, smolvlm[0], {"vision.block_count": 3})
    assert_blind("lacks the tensor v.blk.2")
    projector.write_bytes(projector.read_bytes()[:-100])
    assert_blind("mm.model.fc.weight ends 100 bytes past")
    save_mmproj(projector, smolvlm[0])
    assert folder_for(file).sees
