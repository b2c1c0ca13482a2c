"""Each family's calls: read however they are cut, written back, and held to their schemas."""

import contextlib
import json
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intel_spec.errors import UsageError
from intel_spec.runtime.request.chat import Chat
from intel_spec.runtime.request.grammar import Grammars
from intel_spec.text.tools.calls import PastCall
from intel_spec.text.tools.finder import CallFinder
from intel_spec.text.tools.syntaxes import find_syntax
from support.replies import SCHEMAS, parsed, read_reply
from support.syntaxes import ARGUMENTS, FAMILIES, TOOLS
from support.tiny import VOCABULARY

TOKENIZERS = {name: family.tokenizer() for name, family in FAMILIES.items()}
SYNTAXES = {name: find_syntax(tokenizer) for name, tokenizer in TOKENIZERS.items()}
EOS = 2
each_family = pytest.mark.parametrize("name", FAMILIES)


def read(name, pieces, schemas=SCHEMAS, is_cut=False):
    thinking, content, calls = read_reply(SYNTAXES[name], pieces, schemas, is_cut=is_cut)
    return thinking, content, parsed(calls)


@each_family
def test_the_syntax_is_found_from_the_template(name):
    assert type(SYNTAXES[name]).__name__ == name.split()[0]


@each_family
def test_a_call_cut_at_every_place_is_the_same_call(name):
    text, expected = FAMILIES[name].thought + FAMILIES[name].call, [("weather", ARGUMENTS)]
    for pieces in text, *([text[:cut], text[cut:]] for cut in range(len(text))):
        assert read(name, pieces) == ("Hm.", "", expected)


@each_family
def test_arguments_stream_before_the_call_ends(name):
    start = FAMILIES[name].call.partition("</b>")[0]
    answer = SYNTAXES[name].splitter("unknown").add(start)[1]
    _, pieces, calls = CallFinder(SYNTAXES[name], SCHEMAS).add(answer)
    assert (pieces[0].name, calls) == ("weather", [])
    assert "".join(each.arguments for each in pieces).startswith('{"city": "Zü \\"r\\"')


@each_family
def test_any_beginning_reads_alike_whole_and_by_characters(name):
    text = FAMILIES[name].call
    for end in range(len(text)):
        for broken in text[:end], text[:end] + "?\0" + text[end:].replace("3", "x"):
            assert read(name, broken) == read(name, [broken])
        assert read(name, text[:end], is_cut=True) == read(name, [text[:end]], is_cut=True)


_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="<"), max_size=8)
_KEYS = st.from_regex(r"[a-z_]{1,6}", fullmatch=True)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=6,
)


@each_family
@settings(max_examples=40)
@given(arguments=st.dictionaries(_KEYS, _VALUES, max_size=3))
def test_what_is_written_reads_back(name, arguments):
    texts = {key: {"type": "string"} for key, each in arguments.items() if isinstance(each, str)}
    calls = [PastCall("abc123xyz", "weather", arguments), PastCall("abc123xy2", "clock", {})]
    calls = calls[: 1 if name == "Harmony" else 2]
    schemas = {"weather": {"properties": texts}, "clock": {}}
    found = read(name, SYNTAXES[name].write(calls), schemas)
    assert found == ("", "", [(call.name, call.arguments) for call in calls])


CLOCK = [("clock", {})]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("Llama3", '{"name": "Ann", "age": 3}', None, []),
        ("Llama3", 'Say {"name": "clock"}', None, []),
        ("Llama3", '<|python_tag|>{"type": "function", "name": "clock"}', "", CLOCK),
        ("Granite", '[{"arguments": {}, "name": "clock"}]', "", CLOCK),
        ("Granite", "[1] is a source.", None, []),
        ("Phi4", 'functools[{"name": "clock", "arguments": {}}]', "", CLOCK),
        ("Hermes", '<tool_call>{"name": "clock", "arguments": "{}"}</tool_call>', "", CLOCK),
        (
            "Hermes",
            '<tool_call>{"name": "f", "arguments": {"a": "\\ud83d"}}</tool_call>',
            "",
            [("f", '{"a": ""}}')],
        ),
        ("Hermes", "<tool_call>" + '{"arguments": ' + "[" * 5000, None, []),
        (
            "Lfm2",
            r"<|tool_call_start|>[f(a='\d\'\ud83d\ude42', b=(None,))]<|tool_call_end|> On it.",
            "On it.",
            [("f", {"a": "\\d'🙂", "b": [None]})],
        ),
        (
            "QwenXml",
            "<tool_call><function=weather><parameter=city>3</parameter><parameter=x>True"
            "</parameter></function></tool_call>",
            "",
            [("weather", {"city": "3", "x": True})],
        ),
        (
            "Harmony",
            "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant to=functions.clock"
            "<|channel|>commentary json<|message|>{}",
            "On it.",
            CLOCK,
        ),
        ("Harmony", "<|channel|>final<|message|>Yes <|", "Yes <|", []),
        ("Harmony", "Yes", "Yes", []),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_what_models_write_besides(name, text, content, calls):
    expected = ("", text if content is None else content, calls)
    assert read(name, text) == read(name, [text]) == expected


def grammar(name, tools=TOOLS, schema=None, **options):
    grammars = Grammars(TOKENIZERS[name], SYNTAXES[name], VOCABULARY)
    return grammars.compile(schema, Chat(tools=tools, **options), [EOS], False)


def allows(constraint, name, text):
    return bool(constraint.allowed_after(TOKENIZERS[name].encode(text))[EOS])


@each_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_grammar_takes_the_models_own_call_and_no_wrong_one(name, choice):
    constraint, family = grammar(name, tool_choice=choice), FAMILIES[name]
    assert allows(constraint, name, family.call)
    assert allows(constraint, name, family.header + "Sunny.") == (choice == "auto")
    for right, wrong in ("weather", "whether"), ("days", "daze"), ("tags", "on"):
        assert not allows(constraint, name, family.call.replace(right, wrong))


@each_family
def test_a_schema_and_tools_are_both_open(name):
    schema = {"type": "object", "properties": {"note": {"const": 1}}, "required": ["note"]}
    constraint, family = grammar(name, schema=schema), FAMILIES[name]
    assert allows(constraint, name, family.call)
    assert allows(constraint, name, family.header + '{"note": 1}')
    assert not allows(constraint, name, family.header + '{"note": 2}')


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    kitten: "Cat | None" = None


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    name: Annotated[str, pydantic.Field(min_length=1, max_length=3)]


class Everyday(pydantic.BaseModel, extra="forbid"):
    tags: Annotated[set[Literal["a", "b"]], pydantic.Field(max_length=2)]
    scores: dict[Literal["x", "y"], bool]
    number: Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    pair: tuple[Annotated[int, pydantic.Field(ge=1, le=5)], bool] | None = None
    code: Annotated[str, pydantic.Field(pattern="^[a-c]{2}/$")] | None = None


@each_family
def test_a_random_walk_through_a_grammar_is_a_valid_call(name):
    tool = {"name": "f", "parameters": Everyday.model_json_schema()}
    start, random = grammar(name, [tool], tool_choice=tool), np.random.default_rng(0)
    assert start.unenforced == ["maximum", "minimum", "uniqueItems"]
    for _ in range(8):
        constraint, tokens = start.copy(), []
        while not (allowed := constraint.allowed())[EOS]:
            tokens.append(int(random.choice(np.flatnonzero(allowed))))
            constraint.advance(tokens[-1])
        text = TOKENIZERS[name].decode(tokens, shows_controls=True)
        _, content, [(called, arguments)] = read(name, [text], {"f": tool["parameters"]})
        assert (content, called) == ("", "f")
        Everyday.model_validate_json(json.dumps(arguments | {"number": 0}), strict=True)
        assert type(arguments["number"]) is int


def test_nested_literal_keys_do_not_multiply():
    schema = {"type": "boolean"}
    for _ in range(20):
        keys = {"enum": list("abcdefgh")}
        schema = {"type": "object", "propertyNames": keys, "additionalProperties": schema}
    assert grammar("Hermes", schema=schema).unenforced == ["propertyNames"]


_KEYWORDS = "type enum const $ref anyOf properties required items prefixItems pattern minItems a"
_JUNK = st.recursive(
    st.sampled_from([None, True, -1, 2, "", "#", "a", "^/$", "string", "array", "object"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*_KEYWORDS.split(), "propertyNames"]), inner, max_size=3)
    ),
)


@pytest.mark.parametrize("name", ["QwenXml", "Gemma4", "Lfm2"])
@given(_JUNK)
def test_any_schema_is_followed_or_refused(name, junk):
    parameters = {"properties": {"city": junk}}
    assert read(name, [FAMILIES[name].call], {"weather": parameters})[2][0][0] == "weather"
    with contextlib.suppress(UsageError):
        grammar(name, [{"name": "f", "parameters": parameters}], tool_choice="required")


def test_a_pattern_that_looks_ahead_is_left_out():
    schema = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}
    assert grammar("Hermes", schema=schema).unenforced == ["pattern"]


@each_family
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": 3},
        {"properties": {"a": {"type": "text"}}, "required": ["a"]},
        {"properties": {"a": {"enum": []}}, "required": ["a"]},
        {"properties": {"a": {"$ref": "other.json"}}, "required": ["a"]},
    ],
)
def test_a_broken_schema_is_refused(name, parameters):
    with pytest.raises(UsageError, match="schema"):
        grammar(name, [{"name": "f", "parameters": parameters}], tool_choice="required")
