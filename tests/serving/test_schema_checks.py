"""An answer that breaks a keyword which no grammar enforces never passes for a good one."""

import json

import openai
import pytest

from intel_spec.errors import UsageError
from intel_spec.text.tools.checks import SchemaCheck
from support.puppet import puppet_of
from support.syntaxes import FAMILIES

NUMBERS = {"type": "array", "items": {"type": "integer"}}
UNIQUE = NUMBERS | {"uniqueItems": True}


@pytest.fixture(scope="module")
def roomy(checkpoint, exported):
    return exported(checkpoint(max_position_embeddings=2048))


@pytest.fixture(scope="module")
def puppet(roomy, tmp_path_factory):
    return puppet_of(FAMILIES["Hermes"], roomy, tmp_path_factory.mktemp("hermes"))


def wanting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (UNIQUE, "[1, 2]", "[1, 1]"),
        (NUMBERS | {"contains": {"const": 7}}, "[7]", "[1]"),
        ({"type": "integer", "not": {"const": 1}}, "2", "1"),
        ({"type": "string", "pattern": "^(?!a).*$"}, '"b"', '"a"'),
        ({"type": "integer", "maximum": 2**63}, str(2**63), str(2**63 + 1)),
    ],
)
def test_an_answer_that_breaks_its_schema_is_an_error(puppet, schema, good, bad):
    assert puppet.chat(good, **wanting(schema)).choices[0].message.content == good
    with pytest.raises(openai.BadRequestError, match="answer breaks its schema"):
        puppet.chat(bad, **wanting(schema))


def test_a_stream_ends_with_the_error_and_a_cut_answer_with_its_reason(puppet):
    with pytest.raises(openai.APIError, match="breaks its schema"):
        list(puppet.chat("[1, 1]", stream=True, **wanting(UNIQUE)))
    cut = puppet.chat("[1, 1]", max_tokens=5, **wanting(UNIQUE))
    assert cut.choices[0].finish_reason == "length"


@pytest.mark.parametrize("is_parallel", [True, False])
def test_a_call_that_breaks_its_schema_is_an_error(puppet, is_parallel):
    parameters = {"type": "object", "properties": {"ids": UNIQUE}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": is_parallel}

    def call(ids):
        text = json.dumps({"name": "f", "arguments": {"ids": ids}})
        return puppet.chat(f"<tool_call>\n{text}\n</tool_call>", **options).choices[0].message

    assert json.loads(call([1, 2]).tool_calls[0].function.arguments) == {"ids": [1, 2]}
    with pytest.raises(openai.BadRequestError, match="call of f breaks its schema"):
        call([1, 1])


def test_a_schema_reads_no_file(tmp_path):
    (file := tmp_path / "other.json").write_text("{}")
    with pytest.raises(UsageError, match="schema is not valid"):
        SchemaCheck({"$ref": file.as_uri()}, {}, is_needed=True)


def test_a_loose_schema_that_the_grammar_follows_is_still_served(puppet):
    reply = puppet.chat("[1]", **wanting(NUMBERS | {"description": None}))
    assert reply.choices[0].message.content == "[1]"


def test_a_rule_across_the_parameters_holds_in_a_syntax_that_is_not_json(roomy, tmp_path):
    parameters = {"properties": {"a": {"type": "integer"}}, "anyOf": [{"required": ["a"]}]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    puppet = puppet_of(FAMILIES["QwenXml"], roomy, tmp_path)
    script = FAMILIES["QwenXml"].thought + "<tool_call>\n<function=f>\n</function>\n</tool_call>"
    with pytest.raises(openai.BadRequestError, match="call of f breaks its schema"):
        puppet.chat(script, tools=tools, tool_choice="required")
