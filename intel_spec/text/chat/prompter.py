"""Makes the prompt of a conversation, in the most faithful form that the model's template takes.

A template may refuse what it does not know, or drop it without a word. So each form is first tried
with a tag in the place of every text, and counts only if all tags come out, in their order.
"""

import functools
import itertools
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

from intel_spec.errors import UsageError
from intel_spec.text.chat import rewrites
from intel_spec.text.chat.messages import completed, for_template, in_parts
from intel_spec.text.chat.rewrites import Conversation, Rewrite
from intel_spec.text.template import Message
from intel_spec.text.tokenizer import Tokenizer
from intel_spec.text.tools.calls import Json
from intel_spec.text.tools.finder import CallFinder
from intel_spec.text.tools.syntaxes import find_syntax
from intel_spec.text.tools.syntaxes.hermes import Hermes

_STEM = str(uuid.uuid4().int)[:16]  # no one can type it, and no filter changes it
_TAG, _END = re.compile(rf"{_STEM}\d{{7}}"), f"{_STEM}9999999"
_OLD, _NEW, _THOUGHT = f"{_STEM}old", f"{_STEM}new", f"{_STEM}thought"

# For each part of a conversation, its forms from the most faithful to the simplest.
_FORMS: dict[str, Sequence[Sequence[Rewrite]]] = {
    "names": [(), [rewrites.name_users]],
    "calls": [
        (),
        [rewrites.part_words_from_calls],
        [rewrites.part_words_from_calls, rewrites.call_in_turns],
        [rewrites.speak_once_a_turn],
        [rewrites.write_calls],
        [rewrites.write_calls, rewrites.write_results],
    ],
    "instructions": [(), [rewrites.gather_instructions]],
    "tools": [(), [rewrites.attach_tools], [rewrites.write_tools]],
    "system": [(), [rewrites.instruct_as_user]],
    "turns": [(), [rewrites.alternate]],
}
# Tools come twice: they can select another template, and they can need a system message.
_PRIORITIES = "tools", "calls", "system", "tools", "instructions", "names", "turns"
_FOR_FOREIGN_CALLS = {"calls": 4, "tools": 2}

Form = Mapping[str, int]


class Prompter:
    """A prompter turns conversations into tokens for one tokenizer and its template."""

    def __init__(self, tokenizer: Tokenizer, sees: bool = False) -> None:
        self.syntax = find_syntax(tokenizer)
        self._tokenizer, self._sees = tokenizer, sees

    def encode(
        self, messages: Sequence[Message], tools: Sequence[Json], variables: Json, continues: bool
    ) -> list[int]:
        """Takes the messages of `for_template`. If it `continues`, it ends within the last."""
        chat, variables = self._prepared(messages, tools, variables, continues)
        return self._tokenizer.encode_marked(self._write(chat, variables))

    def encode_after(
        self, place: int, messages: Sequence[Message], tools: Sequence[Json], variables: Json
    ) -> list[int] | None:
        """Gives what the template writes after the calls at this place, from their turn's end on.

        That fails if the template mixes the two, as one does that moves the tools to the end.
        """
        flagged = [_flagged(each, _OLD if n <= place else _NEW) for n, each in enumerate(messages)]
        tools = [_renamed(tool, _OLD) for tool in tools]
        text = self._write(*self._prepared(flagged, tools, variables, continues=False))
        gap = text.rfind(_OLD), text.find(_NEW)
        places = [at for name in self.ends.values() if (at := text.find(name, *gap)) >= 0]
        if min(gap) < 0 or not places:
            return None
        return self._tokenizer.encode_marked(text[min(places) :].replace(_NEW, ""))

    def stops(self, strings: Sequence[str] = ()) -> list[int]:
        """Lists the tokens that end an answer: those that end its turn, or open the next.

        An opener that one of the caller's stop `strings` names is left to that string.
        """
        tokenizer, kept = self._tokenizer, [*self.syntax.markers, *strings]
        names = {token: tokenizer.name_of(token) for token in tokenizer.between_turns}
        openers = (token for token, name in names.items() if not any(name in s for s in kept))
        return list(dict.fromkeys([*self.ends, *openers]))

    @functools.cached_property
    def thinks(self) -> bool:
        (opener, closer), tokenizer = self.syntax.thinking, self._tokenizer
        return closer in tokenizer.added or tokenizer.require_template().mentions(opener)

    @functools.cached_property
    def ends(self) -> dict[int, str]:
        """Names the tokens with which the model ends its turn."""
        tokenizer = self._tokenizer
        waits = (tokenizer.added[name] for name in self.syntax.ends if name in tokenizer.added)
        return {token: tokenizer.name_of(token) for token in (*tokenizer.turn_ends, *waits)}

    def _prepared(
        self, messages: Sequence[Message], tools: Sequence[Json], variables: Json, continues: bool
    ) -> tuple[Conversation, Json]:
        messages = self._tokenizer.require_template().opened(messages)
        if continues:
            if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
                raise UsageError(
                    "Only a last message of the assistant, without calls, can be continued. "
                    "End the messages with one."
                )
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _END}]
        messages, tools, variables = self._tokenizer.marked([messages, tools, variables])
        variables["add_generation_prompt"] = not continues
        chat = Conversation(messages, tools, self.syntax)
        is_unshown = self.thinks and _THOUGHT not in self._sample
        return rewrites.write_thoughts(chat) if is_unshown else chat, variables

    def _write(self, chat: Conversation, variables: Json) -> str:
        text = self._render(_rewritten(chat, self._choose(chat, variables)), variables)
        return self.syntax.mend(text.partition(_END)[0])

    def _choose(self, chat: Conversation, variables: Json) -> Form:
        tagged, tags = _tagged(chat)
        least = dict.fromkeys(_FORMS, 0) | (_FOR_FOREIGN_CALLS if self._is_foreign else {})

        def fault(form: Form) -> UsageError | None:
            try:
                rewritten = _rewritten(tagged, form)
                tags.check(rewritten, self._render(rewritten, variables))
            except UsageError as error:
                return error
            return None

        if not fault(least):
            return least
        form = {part: len(forms) - 1 for part, forms in _FORMS.items()}
        # Some templates cannot do without their tools.
        if (error := fault(form)) and fault(form := form | {"tools": 0}):
            raise error
        for part in _PRIORITIES:
            better = (form | {part: level} for level in range(least[part], form[part]))
            form = next(itertools.filterfalse(fault, better), form)
        return form

    def _render(self, chat: Conversation, variables: Json) -> str:
        messages = list(map(in_parts, chat.messages)) if self._sees else chat.messages
        template = self._tokenizer.require_template()
        return template.render(messages, **variables, tools=[*map(completed, chat.tools)] or None)

    @functools.cached_property
    def _is_foreign(self) -> bool:
        """Whether its calls have a syntax that we cannot read, so that it must be taught one."""
        if not isinstance(self.syntax, Hermes) or _END not in self._sample:
            return False
        *_, calls = CallFinder(self.syntax, {}).add(self._sample, is_last=True)
        return not any(_END in each.arguments for each in calls)

    @functools.cached_property
    def _sample(self) -> str:
        """Shows what the template makes of a call and its reasoning, unless it refuses them."""
        call = {"function": {"name": "f", "arguments": {"key": _END}}}
        turns: list[Message] = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "reasoning_content": _THOUGHT, "tool_calls": [call]},
            {"role": "tool", "content": "Done"},
        ]
        tools = [{"type": "function", "function": {"name": "f"}}]
        try:
            chat = Conversation(for_template(turns, self.syntax), tools, self.syntax)
            return self._render(chat, {})
        except UsageError:
            return ""


class _Tags:
    def __init__(self) -> None:
        self._meanings: dict[str, str] = {}
        self._movable: set[str] = set()

    def add(self, meaning: str, is_movable: bool = False) -> str:
        self._meanings[tag := f"{_STEM}{len(self._meanings):07}"] = meaning
        if is_movable:
            self._movable.add(tag)
        return tag

    def check(self, chat: Conversation, text: str) -> None:
        found = dict.fromkeys(_TAG.findall(text))
        if lost := self._meanings.keys() - found:
            raise UsageError(
                f"The model's chat template leaves out {self._meanings[min(lost)]}. "
                "Drop that, or give the model another template."
            )
        given = _TAG.findall(str([(m["content"], m.get("tool_calls")) for m in chat.messages]))
        due, shown = ([t for t in each if t not in self._movable] for each in (given, found))
        if due != shown:
            raise UsageError("The model's chat template reorders the messages. Send fewer.")


def _tagged(chat: Conversation) -> tuple[Conversation, _Tags]:
    tags = _Tags()

    def tag_call(call: Json, meaning: str) -> Json:
        tag, given = tags.add(meaning), call["function"]["arguments"]
        arguments = given | {"tag": tag} if isinstance(given, dict) else tag
        return call | {"function": call["function"] | {"arguments": arguments}}

    def tag_message(number: int, message: Message) -> Message:
        entry, role = dict(message), message["role"]
        place = f"message {number} ({role[:40]})"
        if message["content"] or role == "tool":
            entry["content"] = tags.add(place, is_movable=role == "system")
        if role == "user" and message.get("name"):
            entry["name"] = tags.add(f"the name in {place}", is_movable=True)
        if calls := message.get("tool_calls"):
            entry["tool_calls"] = [tag_call(call, f"a call in {place}") for call in calls]
        return entry

    messages = list(itertools.starmap(tag_message, enumerate(chat.messages)))
    tools = [_renamed(tool, tags.add("the tools", is_movable=True)) for tool in chat.tools]
    return replace(chat, messages=messages, tools=tools), tags


def _renamed(tool: Json, name: str) -> Json:
    return tool | {"function": tool["function"] | {"name": name}}


def _flagged(message: Message, flag: str) -> Message:
    """The flag goes after any space at the text's start, which a template may trim."""
    entry, words = dict(message), message["content"].lstrip()
    if words or message["role"] == "tool":
        entry["content"] = message["content"].removesuffix(words) + flag + words
    if flag == _OLD and "tool_calls" in message:
        entry["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"flag": flag}}}
            for call in message["tool_calls"]
        ]
    return entry


def _rewritten(chat: Conversation, form: Form) -> Conversation:
    for part, forms in _FORMS.items():
        for rewrite in forms[form[part]]:
            chat = rewrite(chat)
    return chat
