"""Values in a notation that is not JSON: how one is written, and the rules for a schema."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from intel_spec.text.tools.calls import Json
from intel_spec.text.tools.literals import to_json
from intel_spec.text.tools.rules import ANY_TEXT, Rules, literal
from intel_spec.text.tools.schemas import alternatives, choices_of

_ANY_TYPE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_IMPLIED = {"properties": "object", "items": "array"}
_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_LONGEST_COUNTED = 4096


@dataclass(frozen=True)
class Notation:
    """A notation says how a family spells values, such as Python's True for true."""

    constants: Mapping[bool | None, str]
    comma: str
    colon: str
    quote: str | None = None  # around strings that have no escapes. Keys then have no quotes

    def write(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return self.constants[value]
        if isinstance(value, Mapping):
            entries = (self.key(str(name)) + self.write(each) for name, each in value.items())
            return "{" + self.comma.join(entries) + "}"
        if isinstance(value, list):
            return "[" + self.comma.join(map(self.write, value)) + "]"
        is_raw = self.quote and isinstance(value, str)
        return f"{self.quote}{value}{self.quote}" if is_raw else to_json(value)

    def key(self, name: str) -> str:
        return (name if self.quote else to_json(name)) + self.colon


class ValueRules:
    """Makes the rules for the parts of one schema."""

    def __init__(self, rules: Rules, notation: Notation, root: Json) -> None:
        self._rules, self._notation, self._root = rules, notation, root
        self._known: dict[str, str] = {}  # so that a schema may refer to itself

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._known:
            self._known[key] = name = self._rules.name()
            plain = map(self._plain, alternatives(schema, self._root))
            self._rules.rule(self._rules.one_of(plain), name)
        return self._known[key]

    def _plain(self, schema: Json) -> str:
        rules, notation = self._rules, self._notation
        implied = next((kind for keyword, kind in _IMPLIED.items() if keyword in schema), None)
        kind = schema.get("type", implied)
        choices = choices_of(schema)
        if choices is None and kind in ("boolean", "null"):
            choices = [None] if kind == "null" else [True, False]
        if choices is not None:
            return rules.one_of(rules.text(notation.write(each)) for each in choices)
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "string" and notation.quote:
            return f"{rules.text(notation.quote)} {raw_string(rules, schema, notation.quote)}"
        if kind or "$ref" in schema:
            return rules.json(schema, self._root)
        rules.leave(schema, ())
        return self.value(_ANY_TYPE)

    def _object(self, schema: Json) -> str:
        rules, notation = self._rules, self._notation
        rules.leave(schema, ())
        others = schema.get("additionalProperties", True)
        if others is False or schema.get("properties") or schema.get("required"):
            inside = rules.members(
                schema, lambda k, v: f"{literal(notation.key(k))} {self.value(v)}", notation.comma
            )
        else:
            key = _FREE_KEY if notation.quote else rules.json({"type": "string"})
            inside = self._list(f"{key} {literal(notation.colon)} {self.value(others)}", 0, None)
        return f'"{{" {inside} "}}"'

    def _array(self, schema: Json) -> str:
        comma = literal(self._notation.comma)
        if isinstance(fixed := schema.get("prefixItems"), list) and fixed:
            self._rules.leave(schema, ["prefixItems", "minItems", "maxItems"])
            return f'"[" {f" {comma} ".join(map(self.value, fixed))} "]"'
        least, most, followed = _counts(schema, "minItems", "maxItems")
        self._rules.leave(schema, followed)
        return f'"[" {self._list(self.value(schema.get("items")), least, most)} "]"'

    def _list(self, item: str, least: int, most: int | None) -> str:
        if most == 0:
            return ""
        more = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        rest = "" if most == 1 else f"({literal(self._notation.comma)} {item}){more}"
        return f"({item} {rest}){'' if least else '?'}"


def raw_string(rules: Rules, schema: Json, closer: str) -> str:
    """A string without escapes, and its closer."""
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and (whole := re.fullmatch(r"\^([^\n|]+)\$", pattern)):
        rules.leave(schema, ["pattern"])
        inside = re.sub(r"\\.|/", lambda m: r"\/" if m[0] == "/" else m[0], whole[1])
        return rules.up_to(f"/{inside}/", closer)
    least, most, followed = _counts(schema, "minLength", "maxLength")
    rules.leave(schema, followed)
    counted = rf"/(.|\n){{{least},{'' if most is None else most}}}/"
    return rules.up_to(counted if followed else ANY_TEXT, closer)


def _counts(schema: Json, *keywords: str) -> tuple[int, int | None, list[str]]:
    """Gives the least and the most, and those of the two keywords that they stand for."""
    usable = {
        name: count
        for name in keywords
        if type(count := schema.get(name)) is int and 0 <= count <= _LONGEST_COUNTED
    }
    return usable.get(keywords[0], 0), usable.get(keywords[1]), list(usable)
