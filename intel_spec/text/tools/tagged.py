"""Arguments that stand between tags. A value has no quotes, so its type comes from the schema."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from intel_spec.text.cursor import Cursor, CutOffError, Emit, Read
from intel_spec.text.tools.calls import CallLog, Json, PastCall
from intel_spec.text.tools.literals import as_value, in_string, to_json
from intel_spec.text.tools.notation import raw_string
from intel_spec.text.tools.rules import Rules, literal
from intel_spec.text.tools.schemas import alternatives, choices_of, type_of, types_of
from intel_spec.text.tools.syntax import keywords_of

_PLAIN_LIST = re.compile(r"""\[([^][{}"']+)\]""")


class Arguments:
    """Writes one call's arguments to the log as JSON, while they are read."""

    def __init__(self, cursor: Cursor, log: CallLog, name: str) -> None:
        log.begin(name)
        self._cursor, self._log, self._separator = cursor, log, "{"
        self._root = log.schemas.get(name, {})
        self.properties = found if isinstance(found := self._root.get("properties"), dict) else {}

    def read(
        self, key: str, ends: Sequence[str], read_text: Callable[[Emit], Read[None]]
    ) -> Read[None]:
        """`read_text` reads the value, which one of the `ends` follows."""
        cursor, log = self._cursor, self._log
        types = types_of(self.properties.get(key), self._root)
        head = f"{self._separator}{to_json(key)}: "
        nothing = [word + end for word in ("null", "None") for end in ends]
        is_null = "null" in types and (yield from cursor.peek(*nothing))
        if types <= {"string", "null"} and not is_null:
            log.write(f'{head}"')
            yield from read_text(in_string(log.write))
            log.write('"')
        else:
            start, parts = cursor.at, list[str]()
            try:
                yield from read_text(parts.append)
            except CutOffError:
                cursor.at = start
                log.write(head)
                raise
            if not "".join(parts).strip() and types.isdisjoint({"string", ""}):
                return  # models leave a tag empty to say that they give no value
            log.write(head + _typed("".join(parts), types))
        self._separator = ", "

    def end(self) -> None:
        self._log.write("{}" if self._separator == "{" else "}")
        self._log.end()


@dataclass(frozen=True)
class Tags:
    """An argument is the opener, its key, what is between, its value, the closer and the gap."""

    opener: str
    between: str
    closer: str
    gap: str = ""

    def write(self, call: PastCall) -> str:
        each = (f"{k}{self.between}{spell(v)}" for k, v in keywords_of(call).items())
        return "".join(f"{self.opener}{text}{self.closer}{self.gap}" for text in each)

    def read(self, cursor: Cursor, log: CallLog, name: str, end: str) -> Read[None]:
        """Reads a call's arguments, and the tag that ends them."""
        arguments = Arguments(cursor, log, name)
        while (yield from cursor.expect(self.opener, end)) != end:
            key, (first, *others) = list[str](), re.findall(r"[^>]*>", self.between)
            yield from cursor.through([first], key.append)
            for tag in others:
                yield from cursor.expect(tag)
            read_text = partial(self._read_text, cursor, end)
            yield from arguments.read("".join(key).strip(), [self.closer], read_text)
        arguments.end()

    def _read_text(self, cursor: Cursor, end: str, emit: Emit) -> Read[None]:
        """A value has no escapes, so a closer ends it only if markup follows."""
        while True:
            yield from cursor.through([self.closer], emit)
            space = yield from cursor.skip_space()
            if (yield from cursor.peek(self.opener, end)) or not cursor.rest:
                return
            emit(self.closer + space)

    def rule(self, rules: Rules, root: Json) -> str:
        closer = rules.text(self.closer)

        def value(schema: Json) -> str:
            choices = choices_of(schema)
            if choices is None and schema.get("type") == "boolean":
                choices = [True, False, "True", "False"]  # some templates write Python's
            if choices is not None:
                return rules.one_of(rules.text(spell(each) + self.closer) for each in choices)
            if schema.get("type") == "string":
                return raw_string(rules, schema, self.closer)
            return f"{rules.json(schema, root)} {closer}"

        def argument(key: str, schema: Any) -> str:
            plain = list(alternatives(schema, root))
            # Free text takes in every other spelling, and the lexer could not tell them apart.
            texts = [one for one in plain if one.get("type") == "string" and not choices_of(one)]
            is_free = len(texts) == 1 and texts[0].keys().isdisjoint({"pattern", "minLength"})
            values = rules.one_of(map(value, texts if is_free else plain))
            return f"{rules.text(self.opener + key + self.between)} {values} {literal(self.gap)}"

        return rules.members(root, argument, "")


def _typed(text: str, types: set[str]) -> str:
    is_nested = types <= {"array", "object", "null"}
    if (value := as_value(text, is_loose=is_nested)) is None:
        plain = _PLAIN_LIST.fullmatch(text.strip()) if is_nested else None
        return to_json([item.strip() for item in plain[1].split(",")] if plain else text)
    kind = type_of(json.loads(value, parse_int=lambda _: 0))
    fits = types & {"", kind, kind.replace("integer", "number")} or "string" not in types
    return value if fits and kind != "string" else to_json(text)


def spell(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)
