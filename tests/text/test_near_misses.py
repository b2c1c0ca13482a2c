"""What real models write in the place of a proper call, as other servers' users report it."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intel_spec.text.tools.finder import CallFinder
from intel_spec.text.tools.syntaxes import find_syntax
from support.replies import SCHEMAS, parsed, read_reply
from support.syntaxes import ARGUMENTS, FAMILIES

SYNTAXES = {name: find_syntax(family.tokenizer()) for name, family in FAMILIES.items()}
TYPES = {"s": "string", "t": "string", "n": "integer", "list": "array", "id": "integer"}
F = {"f": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, **SCHEMAS}


def read(name, text, **options):
    def outcome(pieces):
        thinking, content, calls = read_reply(SYNTAXES[name], pieces, F, **options)
        return thinking, content, parsed(calls)

    whole = outcome([text])
    assert outcome(text) == whole
    return whole


def xml(inside):
    return f"<tool_call>\n<function=f>\n{inside}\n</function>\n</tool_call>"


def value(key, text):
    return f"<parameter={key}>\n{text}\n</parameter>"


def hermes(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


N = value("n", 1)


@pytest.mark.parametrize(
    "text",
    [
        "It ends with </parameter> here.",
        "a\n</parameter>\nb",
        "</parameter>",
        "a\n</parameter>\n</function>\nb",
        "a\n</function>\n</tool_call>\nb",
        f"Call so:\n{xml(value('x', 1))}\nThat is all.",
        xml(value("x", 1)),
    ],
)
def test_a_string_in_xml_may_hold_its_markup(text):
    assert read("QwenXml", xml(value("s", text))) == ("", "", [("f", {"s": text})])
    found = read("QwenXml", f"{xml(value('s', text) + N)}\n{xml(N)} Done.")
    assert found == ("", "Done.", [("f", {"s": text, "n": 1}), ("f", {"n": 1})])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("QwenXml", xml(value("list", "[a, b c]")), {"list": ["a", "b c"]}),
        ("QwenXml", xml(value("list", "['a', 2, None]")), {"list": ["a", 2, None]}),
        ("QwenXml", xml(value("list", "[C:/a, x=(1)]")), {"list": ["C:/a", "x=(1)"]}),
        ("QwenXml", xml(value("list", '["</parameter>"]')), {"list": ["</parameter>"]}),
        ("QwenXml", xml(value("list", '[{"a": 1]')), {"list": '[{"a": 1]'}),
        ("QwenXml", xml(value("other", "[draft]")), {"other": "[draft]"}),
        ("QwenXml", xml(value("n", "") + value("s", "")), {"s": ""}),
        ("QwenXml", xml("<parameter=s>\na\n<parameter=n>\n1"), {"s": "a", "n": 1}),
        (
            "QwenXml",
            xml('<parameter="s">a</parameter><parameter=n\n1</parameter>'),
            {"s": "a", "n": 1},
        ),
        ("QwenXml", xml(N).replace("=f", ' name="f"').replace("=n", ' name="n"'), {"n": 1}),
        ("QwenXml", xml(N).removeprefix("<tool_call>"), {"n": 1}),
        ("QwenXml", xml(N).replace("</function>", ""), {"n": 1}),
        ("QwenXml", xml(N).partition("</function>")[0], {"n": 1}),
        ("Hermes", hermes('{"name": "f", "arguments": {"n": 1}'), {"n": 1}),
        ("Hermes", hermes('{"name": "f", "arguments": {"n": 1'), {"n": 1}),
        ("Hermes", hermes('{"name": "f", "arguments": {"n": 1}}}'), {"n": 1}),
        ("Hermes", hermes('{"name": "f", "arguments": {"n": 1,},}'), {"n": 1}),
        ("Hermes", hermes('```json\n{"name": "f", "args": {"n": 1}}\n```'), {"n": 1}),
        (
            "Hermes",
            hermes('{"name": "f", "id": 1, "type": "function", "s": "a"}'),
            {"id": 1, "s": "a"},
        ),
        ("Hermes", hermes('{"name": "f", "arguments": null}'), {}),
        ("Hermes", hermes("{name: 'f', arguments: {list: [a, b]}}"), {"list": ["a", "b"]}),
        ("Llama3", '{"name": "f", "parameters": {"n": 1}, "note": "a"}}', {"n": 1}),
        ("Mistral", '[TOOL_CALLS]f{"n": 1}', {"n": 1}),
        ("Mistral list", '[TOOL_CALLS][{"name": "f", "arguments": {"n": 1}]', {"n": 1}),
        ("Granite", '<tool_call>{"name": "f", "arguments": {}}</tool_call>', {}),
        (
            "Gemma4",
            '<|tool_call>call:f(s: "a", t: New York)<tool_call|>',
            {"s": "a", "t": "New York"},
        ),
        ("Lfm2", "<|tool_call_start|>f(n=1)<|tool_call_end|>", {"n": 1}),
        ("Harmony", '<|channel|>analysis to=functions.f<|message|>{"n": 1}}', {"n": 1}),
        ("Harmony", "<|channel|>commentary to=functions.f<|message|>", {}),
    ],
    ids=lambda each: each[-24:] if isinstance(each, str) else "",
)
def test_a_near_miss_is_a_call(name, text, arguments):
    assert read(name, text) == ("", "", [("f", arguments)])


def test_several_calls_may_share_their_tags():
    text = hermes('{"name": "f", "arguments": {}}\n{"name": "clock"}')
    assert read("Hermes", text) == ("", "", [("f", {}), ("clock", {})])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("Hermes", hermes('{"name": "f", "arguments": {"s": "rm "a b""}}'), '{"s": "rm "a b""}}'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"s": "rm /', '{"s": "rm /'),
        ("QwenXml", "<tool_call><function=f><parameter=s>rm /", '{"s": "rm /'),
        ("QwenXml", "<tool_call><function=f><parameter=list>[1", '{"list": [1'),
        ("Lfm2", '<|tool_call_start|>[f("a")]<|tool_call_end|>', '{"a")]'),
    ],
)
def test_what_is_past_repair_is_a_call_that_no_tool_takes(name, text, arguments):
    assert read(name, text) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("QwenXml", "Write <function=f> first."),
        ("QwenXml", "<function=other>\n</function>"),
        ("Llama3", '{"name": "f", "age": 3}'),
        ("Hermes", "The tag is <tool_call>, you see."),
    ],
)
def test_words_about_calls_stay_words(name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize("name", ["Hermes", "QwenXml", "Mistral", "Gemma4", "Lfm2"])
def test_a_call_that_ends_the_thinking_counts_and_one_within_it_does_not(name):
    call, (opener, closer) = FAMILIES[name].call, SYNTAXES[name].thinking
    made = ("weather", ARGUMENTS)
    assert read(name, f"{opener}Hm.\n\n{call}\n") == ("Hm.", "", [made])
    assert read(name, f"Hm. {call}{call}{closer}\n", phase="thinking") == ("Hm.", "", [made] * 2)
    assert read(name, f"{opener}{call} No. {call}") == (f"{call} No.", "", [made])
    assert read(name, f"{opener}Hm. {call}{closer}No.") == (f"Hm. {call}", "No.", [])
    assert read(name, f"{opener}Hm. {call}", is_cut=True) == (f"Hm. {call}", "", [])
    for thought in f"{call} No.", call.replace("weather", "other"), call.partition("ü")[0]:
        assert read(name, opener + thought) == (thought, "", [])


def test_reading_ends_with_the_closer_of_the_last_call_that_is_allowed():
    finder = CallFinder(SYNTAXES["Hermes"], F, most=1)
    finder.add('<tool_call>{"name": "f", "arguments": {}}')
    assert (len(finder.calls), finder.is_done) == (1, False)
    finder.add("</tool_call>")
    assert (finder.is_done, finder.has_surplus) == (True, False)
    finder = CallFinder(SYNTAXES["Hermes"], F, most=1)
    finder.add('<tool_call>[{"name": "f", "arguments": {}}, {"name": "f", "arguments": {')
    assert (len(finder.calls), finder.is_done, finder.has_surplus) == (1, True, True)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25)
@given(data=st.data())
def test_any_damage_reads_alike_however_it_is_cut_and_loses_no_call(name, data):
    family = FAMILIES[name]
    text = family.thought + family.call * 2
    for _ in range(data.draw(st.integers(1, 3))):
        start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 12))
        junk = data.draw(st.sampled_from(["", '"', "}", "\n", " ", *SYNTAXES[name].markers]))
        text = text[:start] + junk + text[start + length :]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, None])]
    is_cut = data.draw(st.booleans())
    outcomes = [read_reply(SYNTAXES[name], each, is_cut=is_cut) for each in (text, pieces, [text])]
    assert outcomes[0] == outcomes[1] == outcomes[2]
