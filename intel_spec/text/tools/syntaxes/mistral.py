"""Mistral: [TOOL_CALLS]f[ARGS]{}, perhaps with [CALL_ID], or in older models a list of objects."""

import hashlib
import re
from collections.abc import Sequence
from typing import Self

from intel_spec.text.cursor import Cursor, MalformedError, Read
from intel_spec.text.tokenizer import Tokenizer
from intel_spec.text.tools.calls import CallLog, PastCall
from intel_spec.text.tools.json_calls import call_rule, list_rule, read_arguments, read_calls
from intel_spec.text.tools.literals import to_json
from intel_spec.text.tools.rules import SPACE, Rules, literal
from intel_spec.text.tools.syntax import NAME, Schemas, Syntax

_OPENER, _ARGS, _CALL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
_THINKING = "[THINK]", "[/THINK]"
_ID = "[A-Za-z0-9]{9}"


class Mistral(Syntax):
    """This syntax takes the form that the model's template shows."""

    signs = (_OPENER,)
    openers, inner_markers = (_OPENER,), (_ARGS, _CALL_ID)
    _is_list = _has_ids = False

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        if (syntax := super().of(tokenizer)) and (template := tokenizer.template):
            syntax._is_list = not template.mentions(_ARGS)
            syntax._has_ids = template.mentions(_CALL_ID)
            syntax.writes_ids = syntax._is_list or syntax._has_ids
            if not template.mentions(syntax.thinking[0]):
                syntax.thinking = _THINKING
        return syntax

    def call_id(self, given: str) -> str:
        digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()
        return given if re.fullmatch(_ID, given) else digest[:9]

    def read(self, cursor: Cursor, log: CallLog) -> Read[None]:
        yield from cursor.skip_space()
        if (yield from cursor.peek("[", "{")):
            return (yield from read_calls(cursor, log))
        name = yield from cursor.word(NAME)
        if (yield from cursor.take(_CALL_ID)):
            yield from cursor.word(NAME)
        if not (yield from cursor.take_spaced(_ARGS)) and not (yield from cursor.peek("{")):
            raise MalformedError
        log.begin(name)
        yield from read_arguments(cursor, log.write)
        return log.end()

    def write(self, calls: Sequence[PastCall]) -> str:
        if self._is_list:
            entries = [{"name": c.name, "arguments": c.arguments, "id": c.id} for c in calls]
            return _OPENER + to_json(entries)
        names = [c.name + _CALL_ID + c.id if self._has_ids else c.name for c in calls]
        pairs = zip(names, calls, strict=True)
        return "".join(f"{_OPENER}{name}{_ARGS}{to_json(c.arguments)}" for name, c in pairs)

    def calls_rule(self, rules: Rules, tools: Schemas, many: bool) -> str:
        if self._is_list:
            call = call_rule(rules, tools, more=f'(/, "id": "{_ID}"/)?')
            return f"{SPACE} {list_rule(call, many)}"
        call_id = f"({rules.text(_CALL_ID)} /{_ID}/)? " if self._has_ids else ""
        between = call_id + rules.text(_ARGS)
        return rules.one_of(
            f"{literal(name)} {between} {rules.json(schema)}" for name, schema in tools.items()
        )
