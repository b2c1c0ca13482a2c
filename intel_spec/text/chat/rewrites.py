"""Says a conversation in a simpler form, for a chat template that cannot take it as it is."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from intel_spec.text.chat.messages import loop_start
from intel_spec.text.template import Message
from intel_spec.text.tools.calls import Json, PastCall
from intel_spec.text.tools.literals import to_json
from intel_spec.text.tools.syntax import Syntax

_EXAMPLE = PastCall("a1b2c3d4e", "function_name", {"argument": "value"})
_INSTRUCTIONS = """You can call functions. These are available:
<tools>{tools}</tools>

To call some, answer in exactly this form, and with nothing else:
{example}
Their results will follow in <tool_response> tags. If no function helps, answer in plain words."""


@dataclass(frozen=True)
class Conversation:
    """A conversation is messages, the tools on offer, and the syntax of their calls."""

    messages: Sequence[Message]
    tools: Sequence[Json]
    syntax: Syntax


Rewrite = Callable[[Conversation], Conversation]


def _each(rewrite: Callable[[Message, Syntax], Iterator[Message]]) -> Rewrite:
    def apply(chat: Conversation) -> Conversation:
        return replace(
            chat, messages=[new for m in chat.messages for new in rewrite(m, chat.syntax)]
        )

    return apply


@_each
def name_users(message: Message, _: Syntax) -> Iterator[Message]:
    name = message["role"] == "user" and message.get("name")
    yield {**message, "content": f"{name}: {message['content']}"} if name else message


@_each
def part_words_from_calls(message: Message, _: Syntax) -> Iterator[Message]:
    if message["content"] and "tool_calls" in message:
        yield {"role": message["role"], "content": message["content"]}
        message = {**message, "content": ""}
    yield message


def write_thoughts(chat: Conversation) -> Conversation:
    """Puts the reasoning behind the present loop's calls into the text of their messages."""
    messages = list(chat.messages)
    for place in range(loop_start(messages), len(messages)):
        message = messages[place]
        if "tool_calls" in message and (reasoning := message.get("reasoning_content")):
            thought = chat.syntax.write_thought(str(reasoning))
            messages[place] = {**message, "content": thought + message["content"]}
    return replace(chat, messages=messages)


def speak_once_a_turn(chat: Conversation) -> Conversation:
    """Mistral's templates take no words beside a call, and one answer between a user's turns."""
    messages: list[Message] = []
    for _, run in itertools.groupby(chat.messages, lambda m: m["role"] in ("assistant", "tool")):
        turn = list(run)
        said = [m for m in turn if m["role"] == "assistant" and m["content"]]
        if said:
            words = [{"role": "assistant", "content": _joined(said)["content"]}]
            is_over = turn[-1] is said[-1] and "tool_calls" not in turn[-1]
            rest = [
                m if m["role"] == "tool" else {**m, "content": ""}
                for m in turn
                if m["role"] == "tool" or "tool_calls" in m
            ]
            turn = rest + words if is_over else words + rest
        messages += turn
    return replace(chat, messages=messages)


def call_in_turns(chat: Conversation) -> Conversation:
    """Gives each call a message of its own, which its result follows."""
    messages: list[Message] = []
    waiting: list[Message] = []
    for message in chat.messages:
        if message["role"] == "tool":
            messages += [message, *waiting[:1]]
            del waiting[:1]
            continue
        calls = message.get("tool_calls", ())
        messages += [*waiting, {**message, "tool_calls": calls[:1]} if calls else message]
        waiting = [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:]]
    return replace(chat, messages=messages + waiting)


@_each
def write_calls(message: Message, syntax: Syntax) -> Iterator[Message]:
    entry = dict(message)
    if calls := entry.pop("tool_calls", None):
        entry["content"] += syntax.write([PastCall(c["id"], **c["function"]) for c in calls])
    yield entry


@_each
def write_results(message: Message, _: Syntax) -> Iterator[Message]:
    content = f"<tool_response>\n{message['content']}\n</tool_response>"
    yield {"role": "user", "content": content} if message["role"] == "tool" else message


def gather_instructions(chat: Conversation) -> Conversation:
    """Leaves one system message, at the start. A later one stays in its place, as the user's."""
    first = list(itertools.takewhile(lambda each: each["role"] == "system", chat.messages))
    rest = [
        {**each, "role": "user"} if each["role"] == "system" else each
        for each in chat.messages[len(first) :]
    ]
    return replace(chat, messages=[_joined(first), *rest] if first else rest)


def attach_tools(chat: Conversation) -> Conversation:
    """Phi-4-mini's template reads them from the system message, as a string."""
    if not chat.tools:
        return chat
    system, rest = _parted(chat.messages)
    tools = to_json([tool["function"] for tool in chat.tools])
    first = {"role": "system", "content": system or "You are a helpful assistant.", "tools": tools}
    return replace(chat, messages=[first, *rest], tools=())


def write_tools(chat: Conversation) -> Conversation:
    if not chat.tools:
        return chat
    system, rest = _parted(chat.messages)
    text = _INSTRUCTIONS.format(tools=to_json(chat.tools), example=chat.syntax.write([_EXAMPLE]))
    first = {"role": "system", "content": f"{system}\n\n{text}" if system else text}
    return replace(chat, messages=[first, *rest], tools=())


def instruct_as_user(chat: Conversation) -> Conversation:
    system, rest = _parted(chat.messages)
    if not system:
        return replace(chat, messages=rest)
    first: list[Message] = [{"role": "user", "content": system}]
    first += itertools.takewhile(lambda each: each["role"] == "user", rest[:1])
    return replace(chat, messages=[_joined(first), *rest[len(first) - 1 :]])


def alternate(chat: Conversation) -> Conversation:
    """Joins the neighbours of one speaker, and lets the user begin."""

    def speaker(numbered: tuple[int, Message]) -> object:
        number, message = numbered
        return number if message["role"] == "tool" or "tool_calls" in message else message["role"]

    runs = itertools.groupby(enumerate(chat.messages), speaker)
    messages = [_joined([message for _, message in run]) for _, run in runs]
    first = next((n for n, each in enumerate(messages) if each["role"] != "system"), len(messages))
    if [each["role"] for each in messages[first : first + 1]] != ["user"]:
        messages.insert(first, {"role": "user", "content": ""})
    return replace(chat, messages=messages)


def _parted(messages: Sequence[Message]) -> tuple[str, Sequence[Message]]:
    """Gives the text of a first message that is the system's, and the other messages."""
    has_system = bool(messages) and messages[0]["role"] == "system"
    return messages[0]["content"] if has_system else "", messages[has_system:]


def _joined(messages: Sequence[Message]) -> Message:
    texts = filter(None, (each["content"] for each in messages))
    return {**messages[-1], "content": "\n\n".join(texts)}
