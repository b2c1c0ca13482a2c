"""Chat templates, with all that transformers offers them."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.meta
from jinja2 import Template, TemplateError, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from intel_spec.errors import UsageError, summarize

Message = Mapping[str, Any]

# What rendering sets itself, and the arguments of apply_chat_template that are no variables.
RESERVED_VARIABLES = frozenset(
    {"messages", "conversation", "tools", "add_generation_prompt", "continue_final_message"}
    | {"chat_template", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask"}
)


@dataclass(frozen=True)
class ChatTemplate:
    """This is a model's Jinja template, which makes a prompt of messages."""

    sources: Mapping[str, str]  # by name: "default", and perhaps "tool_use" and others
    tokens: Mapping[str, str]  # such as bos_token
    default_messages: Sequence[Message] = ()  # which open every conversation

    def opened(self, messages: Sequence[Message]) -> list[Message]:
        """A system message at the conversation's start takes the place of the default one."""
        if not messages or messages[0]["role"] != "system":
            return [*self.default_messages, *messages]
        examples = (each for each in self.default_messages if each["role"] != "system")
        return [messages[0], *examples, *messages[1:]]

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self.sources.values())

    @functools.cached_property
    def variables(self) -> set[str]:
        """Names the variables that the template reads and a caller may set."""
        trees = [_environment().parse(source) for source in self.sources.values()]
        return set().union(*map(jinja2.meta.find_undeclared_variables, trees)) - RESERVED_VARIABLES

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        has_own = variables.get("tools") is not None and "tool_use" in self.sources
        if (source := self.sources.get("tool_use" if has_own else "default")) is None:
            raise UsageError(
                f"The model's chat templates are {', '.join(self.sources)}, and none is the "
                "default. Save one as chat_template.jinja."
            )
        usual = {**self.tokens, "tools": None, "documents": None, "add_generation_prompt": False}
        try:
            return _compile(source).render(usual | variables, messages=messages)
        except (TemplateError, TypeError, ValueError) as error:
            raise UsageError(
                f"The model's chat template refuses it ({summarize(error)}). Correct the messages."
            ) from None


def template_of(given: Any, tokens: Mapping[str, str], messages: Any = ()) -> ChatTemplate | None:
    """Takes one template, or several by name in a mapping or in a list, as configs hold them."""
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    if not given:
        return None
    opening = [{"role": str(each["role"]), "content": str(each["content"])} for each in messages]
    return ChatTemplate({"default": given} if isinstance(given, str) else given, tokens, opening)


class _GenerationBlock(jinja2.ext.Extension):
    """It marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.cache
def _environment() -> ImmutableSandboxedEnvironment:
    """A template is code that came with a model, so it gets a sandbox."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment


@functools.lru_cache(16)
def _compile(source: str) -> Template:
    return _environment().from_string(source)
