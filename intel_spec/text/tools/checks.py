"""Holds a finished answer to those keywords of its schema that a grammar cannot enforce."""

import json
from collections.abc import Mapping

import jsonschema_rs

from intel_spec.errors import UsageError, summarize
from intel_spec.text.tools.calls import Json, ToolCall


class SchemaCheck:
    """A check raises UsageError for an answer or a call that breaks its schema."""

    def __init__(self, answer: Json | None, tools: Mapping[str, Json]) -> None:
        self._answer = None if answer is None else _validator(answer)
        self._tools = {name: _validator(schema) for name, schema in tools.items()}

    def answer(self, text: str) -> None:
        if self._answer is not None:
            _check(self._answer, text, "The model's answer")

    def call(self, call: ToolCall) -> None:
        if call.name in self._tools:
            _check(self._tools[call.name], call.arguments, f"The model's call of {call.name}")


def _validator(schema: Json) -> jsonschema_rs.Validator:
    try:
        return jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise UsageError(f"The schema is not valid ({summarize(error)}). Correct it.") from None


def _check(validator: jsonschema_rs.Validator, text: str, name: str) -> None:
    try:
        validator.validate(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{name} breaks its schema ({summarize(error)}), by a keyword that cannot be enforced "
            "while it is written. State that rule in the prompt, or sample again."
        ) from None
