"""Writes a grammar in llguidance's form of Lark. Each method returns an expression."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from intel_spec.errors import UsageError, summarize
from intel_spec.text.tools.calls import Json
from intel_spec.text.tools.schemas import relaxed

MAX_SCHEMA_BYTES = 64 << 10
_MOST_RULE_BYTES = 64 * MAX_SCHEMA_BYTES
ANY_TEXT, SPACE = r"/(.|\n)*/", "SPACE?"
# With free spacing, a model can fill its whole answer with it.
_GUIDANCE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_DEFINITIONS = "$defs", "definitions"
BINDING = frozenset(
    {"allOf", "oneOf", "not", "if", "format", "pattern", "minLength", "maxLength", "prefixItems"}
    | {"minItems", "maxItems", "uniqueItems", "contains", "minProperties", "maxProperties"}
    | {"patternProperties", "propertyNames", "dependentRequired", "dependentSchemas"}
)
_TOO_LARGE = f"The schemas are over the limit of {MAX_SCHEMA_BYTES >> 10} KiB. Shorten them."


class Rules:
    """This collects the rules of one grammar."""

    def __init__(self, added: Mapping[str, int], markers: Iterable[str]) -> None:
        """Of the `markers`, those that are `added` tokens must be written as those tokens."""
        self.unenforced: set[str] = set()  # keywords
        self._tokens = {marker: added[marker] for marker in markers if marker in added}
        self._marker = re.compile(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})")
        self._lines, self._names = [r"SPACE: /[ \n]{1,2}/"], 0
        self._schema_bytes = self._rule_bytes = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def admit(self, schema: Json) -> Json:
        """Every schema passes through here, before any rule is made of it."""
        try:
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
            self._schema_bytes += len(text.encode())
            if self._schema_bytes > MAX_SCHEMA_BYTES:
                raise UsageError(_TOO_LARGE)
            root = json.loads(text)
        except UsageError:
            raise
        except (TypeError, ValueError) as error:
            raise UsageError(f"The schema is not JSON ({summarize(error)}). Correct it.") from None
        return dict(relaxed(root, root, self.unenforced))

    def name(self) -> str:
        self._names += 1
        return f"rule{self._names}"

    def rule(self, expression: str, name: str | None = None, is_lazy: bool = False) -> str:
        name = name or self.name()
        self._lines.append(f"{name}{'[lazy]' if is_lazy else ''}: {expression}")
        self._rule_bytes += len(expression)
        if self._rule_bytes > _MOST_RULE_BYTES:
            raise UsageError(_TOO_LARGE)
        return name

    def text(self, text: str) -> str:
        parts = enumerate(self._marker.split(text))
        return " ".join(
            f"<[{self._tokens[part]}]>" if n % 2 else literal(part) for n, part in parts if part
        )

    def up_to(self, pattern: str, marker: str) -> str:
        """Text that matches the pattern, and the first such marker after it."""
        return self.rule(f"{pattern} {self.text(marker)}", is_lazy=marker not in self._tokens)

    def one_of(self, expressions: Iterable[str]) -> str:
        if not (joined := " | ".join(expressions)):
            raise UsageError("The schema allows no value at all. Correct it.")
        return self.rule(joined)

    def json(self, schema: Json, root: Json | None = None) -> str:
        if root and "$ref" in json.dumps(schema):
            schema = {name: root[name] for name in _DEFINITIONS if name in root} | schema
        guidance = _GUIDANCE | {"lenient": True}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': guidance})}")

    def members(self, schema: Json, entry: Callable[[str, Any], str], separator: str) -> str:
        """An object's properties in their order, of which only the required ones must come."""
        required, properties = schema.get("required", []), schema.get("properties", {})
        if not (isinstance(required, list) and isinstance(properties, dict)):
            raise UsageError("The schema's properties or required are malformed. Correct them.")
        properties = properties | {str(n): {} for n in required if str(n) not in properties}
        first = later = '""'
        for name, value in reversed(properties.items()):
            own, is_optional = self.rule(entry(name, value)), name not in required
            first = self.rule(f"{own} {later} | {first}" if is_optional else f"{own} {later}")
            later = self.rule(f"({self.text(separator)} {own}){'?' if is_optional else ''} {later}")
        return first

    def leave(self, schema: Json, followed: Sequence[str]) -> None:
        """Notes the keywords of a schema that bind, and that its rule does not follow."""
        self.unenforced |= BINDING.intersection(schema).difference(followed)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
