"""Makes a prompt of one record of a file, and says what of the record that leaves out."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from intel_spec.errors import UsageError
from intel_spec.options import check_depth
from intel_spec.text.chat.messages import joined_parts, usual_role

if TYPE_CHECKING:
    from intel_spec.text.tokenizer import Tokenizer

_PROMPT_KEYS = ("messages", "turns", "prompt", "text")
_OTHER_KEYS = ("system", "category", "tools")
_DATASETS_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Entry:
    """A chat for the target to answer, or a text for it to continue."""

    messages: tuple[tuple[str, str], ...]  # (role, content), ending with the user
    is_text: bool = False
    place: str = field(default="", compare=False)  # for error messages
    kind: str = field(default="", compare=False)  # its category, by which benchmarks group it
    # What the record had besides: that which an answer depends on, and anything else.
    lost: tuple[str, ...] = field(default=(), compare=False)
    unread: tuple[str, ...] = field(default=(), compare=False)

    def as_prompt(self, has_template: bool) -> str | list[dict[str, str]]:
        if self.is_text or not has_template:
            return "\n".join(content for _, content in self.messages)
        return [{"role": role, "content": content} for role, content in self.messages]

    def encode(self, tokenizer: "Tokenizer") -> list[int]:
        given = self.as_prompt(bool(tokenizer.template))
        try:
            return (
                tokenizer.encode(given) if isinstance(given, str) else tokenizer.encode_chat(given)
            )
        except UsageError as error:
            raise UsageError(f"{self.place}: {error}") from None


def entry_of(place: str, record: Any, strips: bool) -> Entry | None:
    """Gives None for a blank one."""
    record = {"prompt": record} if isinstance(record, str) else record
    check_depth(record, f"{place}: the entry")
    keys = [key for key in _PROMPT_KEYS if isinstance(record, dict) and record.get(key) is not None]
    if not keys:
        names = ", ".join(_PROMPT_KEYS)
        raise UsageError(f"{place}: no prompt here. Give it one of the keys {names}.")
    key, value = keys[0], record[keys[0]]
    lost = ["tools"] if record.get("tools") else []
    unread = [repr(n[:30]) for n, v in record.items() if v and n and n not in (key, *_OTHER_KEYS)]
    if key == "turns" and isinstance(value, list) and value:
        value, *later = value
        unread += ["the turns after the first"] if later else []
    is_chat = key in ("messages", "prompt") and isinstance(value, list)
    messages = _chat(place, value, lost, unread) if is_chat else [("user", value)]
    if (system := record.get("system")) and ("system", system) not in messages:
        messages.insert(0, ("system", system))
    for role, content in messages:
        if not isinstance(content, str) or re.search(r"[\ud800-\udfff]", content):
            name = "system" if role == "system" else key
            raise UsageError(f"{place}: {name} does not hold text. Correct or remove it.")
    cleaned = tuple((role, content.strip() if strips else content) for role, content in messages)
    if not cleaned[-1][1].strip():
        return None
    kind = " ".join(str(record.get("category") or "").split())
    return Entry(cleaned, key == "text", place, kind, tuple(lost), tuple(unread))


def _chat(
    place: str, messages: list[Any], lost: list[str], unread: list[str]
) -> list[tuple[str, Any]]:
    """Goes up to the user's last turn, since the target writes the answer."""
    if not all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in messages):
        raise UsageError(f"{place}: a message has no role. Give each a role and a content.")
    roles = [
        _DATASETS_ROLES.get(each["role"].strip().lower()) or usual_role(each["role"])
        for each in messages
    ]
    if "user" not in roles:
        raise UsageError(f"{place}: no message is from the user. Add one, or remove the entry.")
    end = len(roles) - roles[::-1].index("user")
    if others := [role for role in roles[end:] if role != "assistant"]:
        lost.append(f"a last turn of {others[0][:30]!r}")
    elif roles[end:]:
        unread.append("the answer after the user's last turn")
    if any(each.get("name") for each in messages[:end]):
        unread.append("a speaker's name")
    return [(role, _content(each, lost)) for role, each in zip(roles[:end], messages, strict=False)]


def _content(message: dict[str, Any], lost: list[str]) -> Any:
    content = message.get("content")
    if message.get("tool_calls"):
        lost.append("tool calls")
    elif content is None:
        lost.append("a message with no content")
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return "" if content is None else content
    texts = [part["text"] for part in content if isinstance(part.get("text"), str)]
    if len(texts) < len(content):
        lost.append("a part that is not text")
    return joined_parts(texts)
