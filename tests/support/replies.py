"""Reads a reply as an answer's builder does, and goes through a loop of calls without a model."""

import json

from intel_spec.runtime.request.chat import Chat
from intel_spec.text.chat.messages import for_template
from intel_spec.text.chat.prompter import Prompter
from intel_spec.text.chat.turns import Turns, Written
from intel_spec.text.tools.finder import CallFinder
from intel_spec.text.tools.thoughts import CallsInThought
from support.syntaxes import TOOLS

SCHEMAS = Chat(tools=TOOLS).schemas


def read_reply(syntax, pieces, schemas=SCHEMAS, phase="unknown", is_cut=False):
    """Also checks that the streamed pieces add up to the calls, and that no call is lost."""
    splitter, thoughts = syntax.splitter(phase), CallsInThought(syntax, schemas)
    finder, thinking, content, streamed = CallFinder(syntax, schemas), "", "", {}
    for piece, is_last in [*((piece, False) for piece in pieces), ("", True)]:
        ending = is_last, is_last and is_cut
        thought, answer = thoughts.add(*splitter.add(piece, is_last), *ending)
        said, parts, _ = finder.add(answer, *ending)
        thinking, content = thinking + thought, content + said
        for part in parts:
            streamed.setdefault(part.index, []).append(part)
    whole = [each for each in streamed.values() if each[-1].is_last]
    assert len(streamed) - len(whole) <= is_cut
    assert [(each[0].id, each[0].name, "".join(p.arguments for p in each)) for each in whole] == [
        (call.id, call.name, call.arguments) for call in finder.calls
    ]
    return thinking, content, finder.calls


def parsed(calls):
    """Arguments that are no JSON stay a string."""

    def arguments(text):
        try:
            return json.loads(text)
        except ValueError:
            return text

    return [(call.name, arguments(call.arguments)) for call in calls]


class Dialogue:
    """A conversation with tools, in which the test speaks for the model."""

    def __init__(self, tokenizer, **variables):
        self.tokenizer, self.variables = tokenizer, variables
        self.prompter, self.turns, self.salt = Prompter(tokenizer), Turns(), None
        self.messages = [{"role": "system", "content": "RULE"}, {"role": "user", "content": "ASK"}]

    def _encode(self):
        messages = for_template(self.messages, self.prompter.syntax)
        tools = Chat(tools=TOOLS).offered
        return self.turns.encode(
            self.prompter, self.messages, messages, tools, self.variables, self.salt
        )

    @property
    def prompt(self):
        return self._encode()[0]

    @property
    def text(self):
        return self.tokenizer.decode(self.prompt, shows_controls=True)

    def call(self, reply, result="RESULT", returns_reasoning=True):
        """Gives the tokens that the model has in its cache after this reply."""
        syntax, (prompt, remember) = self.prompter.syntax, self._encode()
        is_opened = self.text.rstrip().endswith(syntax.thinking[0])
        reply = reply.removeprefix(syntax.thinking[0]) if is_opened else reply
        phase = "thinking" if is_opened else "unknown"
        thinking, content, calls = read_reply(syntax, [reply], phase=phase)
        tokens = self.tokenizer.encode(reply, starts_text=False)
        remember(Written(tokens, None, thinking, content, calls))
        message = {"role": "assistant", "content": content, "tool_calls": []}
        self.messages.append(
            message | ({"reasoning_content": thinking} if returns_reasoning else {})
        )
        for call in calls:
            function = {"name": call.name, "arguments": call.arguments}
            message["tool_calls"].append({"id": f"call_{call.id}", "function": function})
            self.messages.append(
                {"role": "tool", "tool_call_id": f"call_{call.id}", "content": result}
            )
        return [*prompt, *tokens]

    def say(self, role, content):
        self.messages.append({"role": role, "content": content})

    def goes_on_from(self, cached):
        return self.prompt[: len(cached)] == cached
