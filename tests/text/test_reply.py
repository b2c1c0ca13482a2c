"""Stop strings, reasoning and tool calls, however the text is cut."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intel_spec.text.reply import Reasoning, Stops
from intel_spec.text.tools.calls import ToolCall
from intel_spec.text.tools.finder import CallFinder
from intel_spec.text.tools.syntaxes.hermes import Hermes

QWEN = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call> \\" 東"}}\n</tool_call>'
SMOL = (
    '<tool_call>[{"name": "f", "arguments": {}}, {"name": "g", "arguments": {"b": 1}}]</tool_call>'
)
FIRST = ToolCall("f", '{"a": "</tool_call> \\" 東"}')
OTHERS = [ToolCall("f", "{}"), ToolCall("g", '{"b": 1}')]


def read(pieces, phase="unknown", stops=()):
    reasoning, stopper, tools = Reasoning(phase), Stops(stops), CallFinder(Hermes(), {})
    thinking, content, calls = "", "", []
    for piece, is_last in [*((piece, False) for piece in pieces), ("", True)]:
        thought, answer = reasoning.add(piece, is_last)
        said, _, found = tools.add(stopper.add(answer, is_last), is_last)
        thinking, content, calls = thinking + thought, content + said, calls + found
    return thinking, content, calls


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (f"Let me look.\n{QWEN}\n{SMOL}\n", {}, ("", "Let me look.", [FIRST, *OTHERS])),
        (f"<think>\nMaybe {SMOL}\n</think>\n\n{QWEN}", {}, (f"Maybe {SMOL}", "", [FIRST])),
        ("a\n\nb\n</think> c ", {"phase": "thinking"}, ("a\n\nb", "c ", [])),
        (" <thin air> <think>", {}, ("", " <thin air> <think>", [])),
        ("<think>cut off </thi", {}, ("cut off </thi", "", [])),
        (f"<tool_call>oops</tool_call> {SMOL}", {}, ("", "<tool_call>oops</tool_call>", OTHERS)),
        (SMOL.removesuffix("</tool_call>"), {}, ("", "", OTHERS)),
        ('x <tool_call>{"name": "f", "argu', {}, ("", 'x <tool_call>{"name": "f", "argu', [])),
        ("<think>1, 2</think>1, 12, 13", {"stops": ["1, 12, 1", "2, "]}, ("1, 2", "1, 1", [])),
    ],
)
def test_a_reply_cut_at_every_place(text, options, expected):
    for cut in range(len(text)):
        assert read([text[:cut], text[cut:]], **options) == expected
    assert read(text, **options) == expected


parts = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    QWEN,
    SMOL,
    " ",
    "\n",
    '"',
    "<",
    "ab",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(parts)).map("".join), st.lists(st.integers(0, 200)))
def test_any_grouping_gives_what_the_whole_gives(text, cuts):
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    assert read(pieces, stops=["b a"]) == read(text, stops=["b a"]) == read([text], stops=["b a"])


@pytest.mark.parametrize(
    "text",
    [
        SMOL.removesuffix("]</tool_call>") + ', {"name": "f", "argu',
        SMOL.removesuffix("]</tool_call>") + ", ",
        SMOL.removesuffix("call>"),
        SMOL + '\n<tool_call>{"name": "f"',
        SMOL + "\n<tool_ca",
    ],
)
def test_calls_that_are_cut_off_give_the_finished_ones_and_no_markup(text):
    assert read(text) == read([text]) == ("", "", OTHERS)


def test_a_control_token_stops_only_where_a_stop_string_names_it():
    stops = Stops(["\n<|im_start|>user", "im"])
    shown = [stops.add("a\n"), stops.add_control("<|im_end|>"), stops.add("b")]
    assert ("".join(shown), stops.is_reached) == ("a\nb", False)
    stops = Stops(["\n<s>user"])
    shown = [stops.add("a\n"), stops.add_control("<s>"), stops.add("b\n")]
    shown += [stops.add_control("<s>"), stops.add("user")]
    assert ("".join(shown), stops.is_reached) == ("a\nb", True)


def test_a_stop_string_may_begin_before_the_text_but_not_end_there():
    stops = Stops(["ab", "cd"], before="ab c")
    assert (stops.add(""), stops.is_reached) == ("", False)
    assert (stops.add("de"), stops.is_reached) == ("", True)
