"""Holds a finished answer to its whole schema, of which a grammar may enforce only a part."""

import json
from collections.abc import Mapping

import jsonschema_rs

from intel_spec.errors import UsageError, summarize
from intel_spec.text.tools.calls import Json, ToolCall


class SchemaCheck:
    """A check raises UsageError for an answer or a call that breaks its schema."""

    def __init__(self, answer: Json | None, tools: Mapping[str, Json], is_needed: bool) -> None:
        """Unless it `is_needed`, it passes over a loose schema that only the grammar can read."""
        self._answer = None if answer is None else _validator(answer, is_needed)
        self._tools = {name: _validator(schema, is_needed) for name, schema in tools.items()}

    def answer(self, text: str) -> None:
        _check(self._answer, text, "The model's answer")

    def call(self, call: ToolCall) -> None:
        _check(self._tools.get(call.name), call.arguments, f"The model's call of {call.name}")


def _validator(schema: Json, is_needed: bool) -> jsonschema_rs.Validator | None:
    try:
        return jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        if not is_needed:
            return None
        raise UsageError(f"The schema is not valid ({summarize(error)}). Correct it.") from None


def _check(validator: jsonschema_rs.Validator | None, text: str, name: str) -> None:
    if validator is None:
        return
    try:
        validator.validate(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{name} breaks its schema ({summarize(error)}), by a keyword that cannot be enforced "
            "while it is written. State that rule in the prompt, or sample again."
        ) from None
