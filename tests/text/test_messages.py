import pytest

from intel_spec import IntelSpecError, Session
from intel_spec.text.chat.messages import for_template
from intel_spec.text.tools.syntaxes.hermes import Hermes


@pytest.mark.parametrize(
    ("texts", "joined"),
    [
        (["Multiply by 12", "34 is the number"], "Multiply by 12\n34 is the number"),
        (["a", "", "b"], "a\nb"),
        (["Error: ", "a", "\n\nb"], "Error: a\n\nb"),
    ],
)
def test_text_parts_stay_apart(texts, joined):
    message = {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}
    assert for_template([message], Hermes())[0]["content"] == joined


def test_a_role_in_capitals_is_that_role_and_a_models_own_stays():
    messages = [{"role": role, "content": "a"} for role in ("Developer", "User", "Narrator")]
    roles = [each["role"] for each in for_template(messages, Hermes())]
    assert roles == ["system", "user", "Narrator"]


@pytest.mark.parametrize("depth", [600, 5000])
def test_a_session_refuses_what_is_nested_too_deeply(bundle, depth):
    deep = {}
    for _ in range(depth):
        deep = {"items": deep}
    hi, session = {"role": "user", "content": "Hi"}, Session(bundle)
    call = {"function": {"name": "f", "arguments": "[" * depth + "]" * depth}}
    for prompt, options in [
        ([hi], {"json_schema": deep}),
        ([hi], {"tools": [{"name": "f", "parameters": deep}]}),
        ([hi | {"more": deep}], {}),
        ([hi, {"role": "assistant", "tool_calls": [call]}], {}),
    ]:
        with pytest.raises(IntelSpecError, match="100 levels deep"):
            session.generate(prompt, **options)
