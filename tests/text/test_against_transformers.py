"""Our tokenizer and templates give the ids that transformers gives."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from intel_spec.errors import UsageError
from intel_spec.models.sources import find_source
from intel_spec.text.loading import load_tokenizer
from support.sentencepiece import sentencepiece_tokenizer
from support.tiny import CHAT_TEMPLATE, byte_tokenizer

CHAT = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": " naïve 東京 {{ x }}\n"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Go on"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>", "a": 1}}]
TEMPLATES = {
    "json": "{{ tools | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}",
    "date": "{{ strftime_now('%Y') | length }}",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
    "{{ m.content }}{% if m.role == 'assistant' %}{% break %}{% endif %}{% endfor %}",
    "generation": "{% for m in messages %}{%- generation -%} {% set a = m.role %}{{ a }}"
    "{%- endgeneration %}{{ a }}{% endfor %}",
    "white space": "{% for m in messages %}\n  {# c #}\n  {{ m.role }}\n{% endfor %}\n",
    "variables": "{{ eos_token }}{{ bos_token }}{{ documents ~ flag }}{{ add_generation_prompt }}",
}


def both(folder):
    return load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_chat(ours, theirs, **variables):
    options = {"add_generation_prompt": True, "return_dict": False}
    assert ours.encode_chat(CHAT, **variables) == theirs.apply_chat_template(
        CHAT, **options, **variables
    )


def edit(file, **entries):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | entries))


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google/flan-t5-small"]
)
def test_real_tokenizers(name):
    ours, theirs = both(find_source(name).folder.path)
    assert (ours.eos, ours.vocabulary()) == (theirs.eos_token_id, theirs.get_vocab())

    @given(st.lists(st.sampled_from(["a", " The", " 東京", "🙂", " 12", ".", theirs.eos_token])))
    def check(parts):
        text = "I" + "".join(parts)
        assert ours.encode(text) == theirs.encode(text)

    check()
    if theirs.chat_template:
        assert_same_chat(ours, theirs)


@pytest.mark.parametrize("scheme", ["first", "always", "legacy"])
def test_sentencepiece(tmp_path, scheme):
    sentencepiece_tokenizer(scheme).save_pretrained(tmp_path)
    ours, theirs = both(tmp_path)
    assert ours.encode("a b</s> 東") == theirs.encode("a b</s> 東")
    assert_same_chat(ours, theirs)


@pytest.mark.parametrize("feature", TEMPLATES)
def test_what_a_template_may_use(tmp_path, feature):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATES[feature])
    assert_same_chat(*both(tmp_path), tools=TOOLS, flag=3)


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates(tmp_path, as_files):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": TEMPLATES["json"]}
    tokenizer.save_pretrained(tmp_path, save_jinja_files=as_files)
    assert (tmp_path / "additional_chat_templates").exists() == as_files
    for variables in {}, {"tools": TOOLS}:
        assert_same_chat(*both(tmp_path), **variables)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_may_refuse_and_may_not_change_the_messages(tmp_path, template, message):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(UsageError, match=message):
        load_tokenizer(tmp_path).encode_chat(CHAT)


@pytest.mark.parametrize(
    ("file", "entries"),
    [
        ("tokenizer_config.json", {"pad_token": "<new>"}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<new>"]}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"272": {"content": "<new>"}}}),
        ("special_tokens_map.json", {"eos_token": {"content": "<new>", "lstrip": True}}),
    ],
)
def test_a_token_that_only_a_config_names(tmp_path, file, entries):
    byte_tokenizer().save_pretrained(tmp_path)
    edit(tmp_path / file, **entries)
    ours, theirs = both(tmp_path)
    assert ours.encode("a <new>") == theirs.encode("a <new>")
    assert (ours.encode("<new>"), ours.eos) == ([272], theirs.eos_token_id)


def test_saved_truncation_and_padding_do_not_apply(tmp_path):
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding(length=20)
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert len(load_tokenizer(tmp_path).encode("abcdefg")) == 7


def test_a_tokenizer_that_is_written_in_python(tmp_path):
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    transformers.ByT5Tokenizer(chat_template=template).save_pretrained(tmp_path)
    ours, theirs = both(tmp_path)
    assert_same_chat(ours, theirs)
    assert ours.encode_turn("a</s>").count(ours.eos) == 1
    assert ours.decode(ours.encode("a 東")) == "a 東"
