"""What reading and rule-making both need to know of a JSON schema."""

import json
import re
from collections.abc import Iterator
from typing import Any

from intel_spec.text.tools.calls import Json

_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_LARGEST_BOUND = 2**53  # llguidance computes with doubles
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")  # as in the pattern of a Decimal
_DATA = "const", "enum", "default", "examples"
_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_ALTERNATIVES = 1024
_MOST_COPIED_BYTES = 8 << 10


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def resolve(reference: Any, root: Json) -> Any:
    """Gives None for a reference that leads nowhere within the schema."""
    first, *path = str(reference).split("/")
    found: Any = root if first == "#" else None
    for name in path:
        name = name.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found


def alternatives(schema: Any, root: Json) -> Iterator[Json]:
    """Yields the plain schemas of a union, however it is nested. Each has at most one type."""
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES):  # references may form a circle
        del waiting[_MOST_ALTERNATIVES:]
        if not waiting:
            return
        each = first if isinstance(first := waiting.pop(0), dict) else {}
        if "$ref" in each and (found := resolve(each["$ref"], root)) is not None:
            waiting.append(found)
        elif members := _members(each):
            waiting += members
        elif isinstance(each.get("type"), list):
            waiting += (each | {"type": kind} for kind in each["type"])
        else:
            yield each


def choices_of(schema: Json) -> list[Any] | None:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else None


def types_of(schema: Any, root: Json) -> set[str]:
    """An empty string stands for any type."""
    return {
        kind
        for each in alternatives(schema, root)
        for kind in list(map(type_of, choices_of(each) or ())) or [str(each.get("type", ""))]
    }


def relaxed(schema: Any, root: Json, dropped: set[str]) -> Any:
    """Rewrites what pydantic says every day into what llguidance can follow."""
    if isinstance(schema, list):
        return [relaxed(each, root, dropped) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result: Json = {}
    for keyword, value in schema.items():
        if _is_beyond_reach(keyword, value):
            dropped.add(keyword)
        elif keyword in _BY_NAME and isinstance(value, dict):
            result[keyword] = {name: relaxed(each, root, dropped) for name, each in value.items()}
        else:
            result[keyword] = value if keyword in _DATA else relaxed(value, root, dropped)
    return _with_named_keys(result, root)


def _is_beyond_reach(keyword: str, value: Any) -> bool:
    if keyword == "pattern":
        return isinstance(value, str) and bool(_LOOK_AROUND.search(value))
    return keyword in _BOUNDS and isinstance(value, int | float) and abs(value) >= _LARGEST_BOUND


def _with_named_keys(schema: Json, root: Json) -> Json:
    """A dict with literal keys becomes an object whose properties are all optional."""
    if "properties" in schema or "propertyNames" not in schema:
        return schema
    lists = list(map(choices_of, alternatives(schema["propertyNames"], root)))
    if not (lists and all(lists)):
        return schema
    names = [str(name) for each in lists for name in each or ()]
    values = schema.get("additionalProperties", True)
    if len(names) * len(json.dumps(values)) > _MOST_COPIED_BYTES:  # nested ones would multiply
        return schema
    properties = dict.fromkeys(names, values)
    others = {keyword: value for keyword, value in schema.items() if keyword != "propertyNames"}
    return others | {"properties": properties, "additionalProperties": False}


def _members(schema: Json) -> list[Any]:
    """Older pydantic wraps a reference in an allOf of one."""
    lists = {name: each for name, each in schema.items() if isinstance(each, list)}
    wrapped = lists.get("allOf", [])
    return lists.get("anyOf") or lists.get("oneOf") or (wrapped if len(wrapped) == 1 else [])
