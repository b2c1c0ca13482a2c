"""GGUF files that others have made. `make test-gguf` runs these."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from tokenizers.trainers import BpeTrainer

from intel_spec import Session, export_bundle
from intel_spec.engines.base.conformance import logits_of
from intel_spec.models.families import FAMILIES
from intel_spec.models.gguf.file import read_gguf
from intel_spec.models.gguf.splitting import SPLITTINGS
from intel_spec.models.gguf.tokenizer import Vocabulary
from intel_spec.text.pretrained import wrap
from intel_spec.text.tools.syntaxes import find_syntax
from support.built_in import BUILT_IN, save_with_head
from support.checks import FINE, assert_equal_up_to_a_near_tie, mean_kl, median_kl, open_runner
from support.gguf_dense import rounded, write
from support.heads import first_logits, relative_error
from support.manners import DIFFUSING
from support.replies import SCHEMAS, parsed, read_reply
from support.syntaxes import ARGUMENTS
from support.syntaxes import FAMILIES as REPLIES
from support.tiny import byte_tokenizer, tiny_model
from support.vision import chat_about, greedy_tokens, picture, save_seeing

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("library")]

TOKENS = list(range(20, 80))
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1 + n / 8 for n in range(8)],
    "long_factor": [1.0 + n for n in range(8)],
}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 48}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_FACTORS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
# Each name is a model type, and then perhaps a remark or a flag of the converter.
CASES = {
    "llama": _BIASES | {"rope_parameters": _LLAMA3},
    "llama --fuse-qkv": _BIASES | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "mistral": {"sliding_window": None},
    "mixtral": {},
    "smollm3": {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]},
    "granite": _BIASES | _FACTORS,
    "granitemoehybrid": _FACTORS
    | {
        "attention_multiplier": 0.1,
        "num_hidden_layers": 2,
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "position_embedding_type": "rope",
    },
    "phi3": {"sliding_window": 8},
    "phi3 short": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 128},
    "phi3 long": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 32},
    "starcoder2": {},
    "qwen2": {"rope_parameters": _YARN | {"beta_fast": 16.0}},
    "qwen3": {"rope_parameters": _YARN | {"attention_factor": 1.5}},
    "qwen3_moe": {},
    "qwen3_5_text --no-mtp": {},
    "qwen3_5_text --no-mtp --fuse-qkv": {},
    "qwen3_5_moe_text --no-mtp --fuse-gate-up-exps": {},
    "qwen3_next --no-mtp": {},
    "qwen4_exp_text --no-mtp": {"indexer_n_heads": 8},
    "lfm2": {},
    "lfm2_moe": {"tie_word_embeddings": True},
    "lfm3": {},
    "ministral3": {},
    "muse_glimmer_text": {"qk_scale_factor": 2.0},
    "gemma4_unified_text": {},
    "glm4_moe_lite --no-mtp": {},
    "nemotron_h dense": {"hybrid_override_pattern": "M-M*-"},
    "nemotron_h --no-mtp": {"hybrid_override_pattern": "MEM*E", "routed_scaling_factor": 2.5},
    "granitemoehybrid with experts": _FACTORS | {"mamba_n_groups": 2},
    "granitemoehybrid dense": {"num_local_experts": 0, "num_experts_per_tok": 0},
    "gpt_oss": {},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {
        "num_hidden_layers": 7,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "gemma4_text": {},
    "gemma4_text with experts": {
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    },
}
TEXTS = [
    "Hello, world! It's 12345.678 o'clock; I'LL pay $1,000,000. McDonald's HTTPServer;\n//x",
    "def f(x):\n\tif x:\r\n        return {'a':  [1, 2]}   \n\n\n# <b>done</b>",
    "  Grüße, naïve café. 東京は晴れ。 Привет! नमस्ते 🦙🚀 👩\u200d💻 \u00a0\u2003end ",
    "<|im_start|>user\nHi<|im_end|>\n<start_of_turn>model\n ok<end_of_turn>",
]
NEAR_TIE = 0.2  # in logits. The two round their activations differently
# What llama-completion answers at temperature 0.
REAL = {
    "gemma3-270m-q4_k_m.gguf": {
        "The capital of France is": " the capital of the country of France. It is the largest city "
        "in France. It is the capital of the country of France. It is the largest city in",
        "def fibonacci(n):\n": "    if n == 0:\n        return 0\n    elif n == 1:\n"
        "        return 1\n    elif n == 2",
        "Wasser kocht bei 100 Grad, und": " das ist nicht nur für die Tiere, sondern auch für die "
        "Pflanzen.\n\nDie Pflanzen brauchen Wasser, um ihre Blätter zu fassen."
        "\n\nDie Tiere brauchen",
    },
    "SmolLM2-135M-Instruct.Q4_1.gguf": {
        "The capital of France is": " Paris.\n\nThe United States has a population of "
        "approximately 321 million people.\n\nThe United States has a population of "
        "approximately 31",
        "def fibonacci(n):\n": "\ndef fibonacci(n):\n    if n <= 1:\n        return n\n    else:\n"
        "        return fibonacci(n - 1) + fib",
        "Wasser kocht bei 100 Grad, und": " wir können wir die Ausfühle auf der Aufzeichnung der "
        "Ausfühle.",
    },
}


def named_folder(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} names no folder. See `make test-gguf`")
    return Path(os.environ[variable])


def run(program, *arguments):
    command = [named_folder("LLAMA_CPP_BIN") / program, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, input=b"").stdout.decode()


def ids_of(file, text):
    return json.loads(run("llama-tokenize", "-m", file, "--ids", "--no-escape", "-p", text))


def job(folder, name, kind, *flags):
    """A file must have a merge."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    if not (bpe := tokenizer["model"])["merges"]:
        bpe["vocab"]["zq"], bpe["merges"] = bpe["vocab"].pop("<unused0>"), [["z", "q"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = as_published(json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    return [folder, "--outtype", kind, "--outfile", folder / name, *flags]


def as_published(config):
    """The converter knows the makers' spellings, and transformers saves others."""
    kinds = {"indexed_attention": "full_attention"}
    match config["model_type"]:
        case "idefics3":
            config["text_config"]["architectures"] = ["LlamaForCausalLM"]
        case "gemma4_unified_text":
            config["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
        case "glm4_moe_lite":
            config["first_k_dense_replace"] = config["mlp_layer_types"].count("dense")
        case "granitemoehybrid":
            kinds = {"linear_attention": "mamba", "full_attention": "attention"}
        case "nemotron_h" if "mlp" in config["layers_block_type"]:
            letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-"}
            pattern = "".join(map(letters.get, config.pop("layers_block_type")))
            config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
            del config["num_experts_per_tok"]
    if "layer_types" in config:
        config["layer_types"] = [kinds.get(each, each) for each in config["layer_types"]]
    return config


def convert(*jobs):
    script = Path(__file__).parents[1] / "support" / "convert_to_gguf.py"
    lines = "\n".join(json.dumps(list(map(str, each))) for each in jobs)
    command = [sys.executable, "-P", script, named_folder("LLAMA_CPP")]
    subprocess.run(command, check=True, input=lines, text=True)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    named_folder("LLAMA_CPP")
    made, jobs = {}, []
    for name, config in CASES.items():
        (kind, *words), folder = name.split(), tmp_path_factory.mktemp("tiny")
        model = rounded(tiny_model(kind, **config))
        for own, weight in model.named_parameters():
            if "kv_b_proj" in own:  # which the converter transposes before it rounds
                weight.data = (weight >= 0) * 254 / 1024 - 127 / 1024
        model.set_attn_implementation("eager")
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        made[name] = model, folder / "a.gguf"
        jobs.append(job(folder, "a.gguf", "q8_0", *(w for w in words if w.startswith("--"))))
    for kind in "idefics3", "qwen3_5":
        model, processor = save_seeing(folder := tmp_path_factory.mktemp(kind), kind)
        model.save_pretrained(folder, save_original_format=False)  # with the makers' names
        made[kind] = model, processor, folder / "a.gguf"
        jobs.append(job(folder, "a.gguf", "f32", *(["--no-mtp"] if kind == "qwen3_5" else [])))
        jobs.append(job(folder, "mmproj-a.gguf", "f32", "--mmproj"))
    convert(*jobs)
    return made


@pytest.mark.parametrize("family", sorted(BUILT_IN.keys() - {"qwen4_moe_text"}))
def test_the_converter_keeps_a_built_in_head(tmp_path, family):
    folder = save_with_head(tmp_path, family)
    convert(job(folder, "a.gguf", "f32"))
    file = (folder / "a.gguf").rename(tmp_path / "a.gguf")
    bundles = (
        export_bundle(tmp_path / str(n), model=each, draft_weight_format="int8", report=False)
        for n, each in enumerate([folder, file])
    )
    due, actual = (first_logits(Session(each, **FINE), TOKENS) for each in bundles)
    assert relative_error(actual, due) < 1e-3


def test_every_family_has_a_case():
    unknown_to_llama_cpp = {"qwen4_text", "qwen4_moe_text"}
    assert {name.split()[0] for name in CASES} == FAMILIES.keys() - unknown_to_llama_cpp - DIFFUSING


@torch.no_grad()
@pytest.mark.parametrize("name", CASES)
def test_what_the_converter_writes_gives_the_logits_of_transformers(converted, name):
    model, file = converted[name]
    expected = model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    measure = median_kl if getattr(model.config, "num_experts_per_tok", 0) else mean_kl
    assert measure(expected, logits_of(open_runner(file, **FINE), TOKENS)) < 1e-6


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5"])
@pytest.mark.parametrize("options", [{}, {"weight_format": "fp32"}])
def test_what_the_converter_writes_sees_as_transformers_does(converted, kind, options):
    """The picture is within the tiny processor's sizes, which Qwen's file does not hold."""
    model, processor, file = converted[kind]
    chat = chat_about(picture(size=(48, 24) if kind == "qwen3_5" else (50, 38)))
    prompt, expected = greedy_tokens(model, processor, chat, 12)
    session = Session(file, **options)
    assert session.models.folder.is_ir == bool(options)
    assert list(map(int, session.requests.build(chat, {}).prompt)) == prompt
    assert session.generate(chat, max_new_tokens=12, eos_token_id=[]).token_ids == expected


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_what_llama_gguf_split_cuts_and_merges_is_the_same_model(converted, tmp_path, flags):
    file = converted["phi3 long"][1]
    run("llama-gguf-split", "--split-max-tensors", 4, *flags, file, tmp_path / "a")
    first, *_, last = sorted(tmp_path.iterdir())
    run("llama-gguf-split", "--merge", first, tmp_path / "whole.gguf")
    expected = logits_of(open_runner(file), TOKENS)
    for each in last, tmp_path / "whole.gguf":
        assert (logits_of(open_runner(each), TOKENS) == expected).all()


@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "qwen35"),
        *("gpt-2", "mpt", "starcoder", "refact", "deepseek-coder"),
    ],
)
def test_a_vocabulary_of_llama_cpp_gives_the_ids_that_it_expects(name):
    file = named_folder("LLAMA_CPP") / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_str(json.dumps(Vocabulary(read_gguf([file])[0]).tokenizer()))
    given, mark = Path(f"{file}.inp").read_bytes().decode(), "\n__ggml_vocab_test__\n"
    texts = given.removesuffix(mark).split(mark)
    lines = Path(f"{file}.out").read_text().splitlines()
    found = [tokenizer.encode(each, add_special_tokens=False).ids for each in texts]
    assert found == [list(map(int, line.split())) for line in lines]


@pytest.mark.parametrize(
    ("file", "syntax"),
    [
        ("GLM-4.7-Flash", "Glm"),
        ("muse-glimmer", "Muse"),
        ("LFM3", "QwenXml"),
        ("LFM2.5-8B-A1B", "Lfm2"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "QwenXml"),
        ("ibm-granite-granite-4.1", "Hermes"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "Mistral"),
        ("google-gemma-4-31B-it", "Gemma4"),
    ],
)
def test_a_call_reads_back_as_the_makers_template_writes_it(file, syntax):
    pretrained = REPLIES[syntax].pretrained()
    templates = named_folder("LLAMA_CPP") / "models" / "templates"
    pretrained.chat_template = (templates / f"{file}.jinja").read_text()
    pretrained.bos_token = pretrained.eos_token
    found = find_syntax(wrap(pretrained))
    assert type(found).__name__ == syntax
    arguments = ARGUMENTS | {"city": "Zürich", "more": {"tags": ["a"]}}
    call = {
        "id": "abc123xyz",
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }
    chat = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    text = pretrained.apply_chat_template(chat, tokenize=False).partition("Rain?")[2]
    reply = text[text.find(" to=") :] if syntax == "Muse" else text[text.find(found.openers[0]) :]
    assert parsed(read_reply(found, [reply], SCHEMAS)[2]) == [("weather", arguments)]


@pytest.mark.parametrize("name", SPLITTINGS)
def test_each_splitting_cuts_where_llama_cpp_does(tmp_path, name):
    """The vocabulary has learnt to merge across every place, so that a cut changes the ids."""
    text, whole = "".join(TEXTS), Tokenizer(models.BPE())
    whole.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bytes_ = pre_tokenizers.ByteLevel.alphabet()
    pieces = [text[n : n + 7] for n in range(len(text))]
    whole.train_from_iterator(pieces, BpeTrainer(initial_alphabet=bytes_, show_progress=False))
    bpe = json.loads(whole.to_str())["model"]
    keys = {"model": "gpt2", "pre": name, "add_bos_token": False, "tokens": list(bpe["vocab"])}
    keys["merges"] = list(map(" ".join, bpe["merges"]))
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    write(file := tmp_path / "a.gguf", "llama", metadata, {})
    tokenizer = Tokenizer.from_str(json.dumps(Vocabulary(metadata).tokenizer()))
    assert tokenizer.encode(text).tokens == list(map(tokenizer.id_to_token, ids_of(file, text)))


@torch.no_grad()
def test_smolvlm_after_the_converter_answers_as_its_checkpoint(tmp_path):
    """A smaller picture than usual takes five tiles in place of thirteen."""
    photo = Image.open(named_folder("LLAMA_CPP") / "tools" / "mtmd" / "test-1.jpeg")
    files = ["*.json", "*.txt", "model.safetensors"]
    hub = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files)
    settings = shutil.copytree(hub, source := tmp_path / "source") / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace("2048", "1024"))
    common = source, "--outfile", tmp_path, "--outtype"
    convert([*common, "q8_0"], [*common, "f16", "--mmproj"])
    [file] = (each for each in tmp_path.glob("*.gguf") if "mmproj" not in each.name)
    session, chat = Session(file, threads=1), chat_about(photo, text="What is the headline?")
    ours, count = session.requests.build(chat, {}).prompt, {"max_new_tokens": 20}
    processor = transformers.AutoProcessor.from_pretrained(source, backend="pil")
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[photo], return_tensors="pt")
    assert list(map(int, ours)) == inputs.input_ids[0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype="float32")
    theirs = model.generate(**inputs, **count, output_logits=True, return_dict_in_generate=True)
    answer, runner = theirs.sequences[0, len(ours) :].tolist(), session.models.pair().target.runner
    logits = logits_of(runner, [*ours, *answer[:-1]])[-len(answer) :]
    assert mean_kl(torch.cat(theirs.logits).numpy(), logits) < 2e-3


@pytest.fixture(scope="module", params=REAL)
def real(request):
    with Session(file := named_folder("GGUF_FILES") / request.param, threads=1) as session:
        yield file, session


def test_a_real_file_has_the_tokens_of_llama_cpp(real):
    file, session = real
    for text in TEXTS:
        expected = ids_of(file, text)
        assert session.models.tokenizer.encode(text) == expected
        assert session.models.tokenizer.decode(expected, True).removeprefix("<bos>") == text


def test_a_real_file_answers_as_llama_cpp_does(real):
    file, session = real
    encode, runner = session.models.tokenizer.encode, session.models.pair().target.runner
    for text, answer in REAL[file.name].items():
        prompt, expected = encode(text), encode(answer, starts_text=False)
        found = session.generate(text, max_new_tokens=len(expected)).token_ids
        assert_equal_up_to_a_near_tie(runner, prompt, found, expected, NEAR_TIE)
        # Past a tie the two texts part, so each later token is judged after llama.cpp's own.
        logits = logits_of(runner, prompt + expected[:-1])[-len(expected) :]
        gaps = logits.max(axis=1) - logits[range(len(expected)), expected]
        assert gaps.max() < NEAR_TIE
