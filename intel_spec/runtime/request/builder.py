"""From a prompt and keywords to a Request."""

import functools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from intel_spec.decoding.scopes import Scope, salt_of
from intel_spec.errors import ContextError, UsageError, spelling_cure
from intel_spec.models.storage.bundle import Json
from intel_spec.options import (
    SWITCH,
    TEXT,
    Keywords,
    OptionGroup,
    ValueRule,
    as_builtin,
    as_list,
    check_depth,
    option,
    whole,
)
from intel_spec.runtime.opening.models import Models
from intel_spec.runtime.request.chat import Chat
from intel_spec.runtime.request.defaults import layered, mention_idle, read_defaults
from intel_spec.runtime.request.grammar import Grammars
from intel_spec.runtime.request.options import TOKEN_LIST
from intel_spec.runtime.request.request import DECLARED, Reading, Request
from intel_spec.runtime.request.sampling import FILTERS
from intel_spec.runtime.request.speculation import check_drafting
from intel_spec.runtime.request.stopping import Stopping
from intel_spec.text.chat.messages import for_template, image_parts
from intel_spec.text.chat.prompter import Prompter
from intel_spec.text.chat.turns import Turns, Written
from intel_spec.text.infill import encode_infill
from intel_spec.text.reply import Phase
from intel_spec.text.template import Message

if TYPE_CHECKING:
    from intel_spec.runtime.request.images import Images

logger = logging.getLogger(__name__)

Prompt = str | Sequence[int] | Sequence[Message]

_MOST_CHARACTERS_PER_TOKEN = 32  # on average; longer text is refused before it is tokenized
_ENDING_TOKENS = 32  # enough to spell a tag and the blank lines after it


@dataclass(frozen=True)
class _Others(OptionGroup):
    json_schema: Json | None = option(
        None, ValueRule("a dict", lambda value: isinstance(value, dict))
    )
    logprobs: int | None = option(None, whole("from 0 to 20", lambda value: 0 <= value <= 20))
    suffix: str | None = option(None, TEXT)
    use_cache: bool = option(True, SWITCH)


_NAMES = frozenset({*DECLARED, *Chat.declared(), *_Others.declared()})


class RequestBuilder:
    """The maker of one session's requests, which tokenizes prompts and applies defaults."""

    def __init__(self, models: Models) -> None:
        self._models, self._turns = models, Turns()

    @functools.cached_property
    def defaults(self) -> Json:
        return read_defaults(self._models.folder, self._models.route.info.writes != "blocks")

    def build(self, prompt: Prompt, keywords: Keywords, scope: Scope | None = None) -> Request:
        for name, value in {"The prompt": prompt, **keywords}.items():
            check_depth(value, name)
        prompt = as_builtin(prompt)
        is_chat = _is_chat(prompt)
        given = self._given(keywords, is_chat)
        chat, others, tokenizer = Chat.among(given), _Others.among(given), self._models.tokenizer
        options = layered(self.defaults, given)
        reading = Reading(logprobs=others.logprobs)
        if others.logprobs is not None and self._models.options.via_sd:
            raise UsageError("With lossy VIA-SD, logprobs would not be the model's own. Drop one.")
        salt = salt_of(scope)
        if not (others.use_cache and self._models.options.prefix_cache):
            scope = Scope()
        if is_chat:
            tokens, remember = self._encode_chat(prompt, chat, scope, salt)
            reading = self._reading_of(tokens, prompt, chat)
            reading = replace(reading, logprobs=others.logprobs, remember=remember)
        else:
            tokens, ends = self._encode_text(prompt, others.suffix)
            options["stop_token_ids"] = [*as_list(options.get("stop_token_ids")), *ends]
        eos = as_list(options.get("eos_token_id"))
        is_strict = any(each.get("strict") for each in chat.functions)
        has_grammar = others.json_schema is not None or chat.must_call or is_strict
        if has_grammar or (is_chat and "eos_token_id" not in given):
            strings = as_list(Stopping.among(options).stop_strings)
            stops = self._prompter.stops(strings) if is_chat else tokenizer.turn_ends
            options["eos_token_id"] = eos = [*eos, *stops]

        limits = self._models.pair().limits
        request = Request.of(tokens, options, limits, reading=reading, scope=scope)
        request.manner.check(self._models.pair(), given)
        check_drafting(self._models.pair(request.speculation.assistant_early_exit), given)
        mention_idle(options, given)
        if not has_grammar:
            return request
        if chat.continue_final_message:
            raise UsageError(
                "A message cannot be continued under a schema, a strict tool or a forced call. "
                "Drop the one or the other."
            )
        grammars = Grammars(tokenizer, reading.syntax, limits.vocabulary)
        grammar = grammars.compile(others.json_schema, chat, eos, reading.phase != "answer")
        if grammar.unenforced:
            names = ", ".join(grammar.unenforced)
            logger.warning("These keywords of a schema are only checked at the end: %s.", names)
        return replace(request, grammar=grammar)

    def _given(self, keywords: Keywords, is_chat: bool) -> Json:
        """A keyword that is no option may be a variable of the chat template."""
        given = {name: as_builtin(value) for name, value in keywords.items() if value is not None}
        if misplaced := given.keys() & ({"suffix"} if is_chat else Chat.declared()):
            wanted = "text" if is_chat else "messages"
            raise UsageError(f"{min(misplaced)} goes with a prompt of {wanted}. Drop it.")
        if unknown := keywords.keys() - _NAMES:
            template = self._models.tokenizer.template
            variables = template.variables if template and is_chat else set()
            for name in unknown - variables:
                cure = spelling_cure(name, _NAMES | variables)
                raise UsageError(f"generate does not take {name}. {cure}")
            named = {name: given.pop(name) for name in unknown & given.keys()}
            given["chat_template_kwargs"] = (Chat.among(given).chat_template_kwargs or {}) | named
        if given.keys() & FILTERS:
            given.setdefault("do_sample", True)
        if isinstance(text := given.get("prediction"), str):
            self.check_size(text, "prediction")
            given["prediction"] = self._models.tokenizer.encode(text, starts_text=False)
        return given

    def encode_chat(self, messages: Any, chat: Chat, scope: Scope | None) -> list[int]:
        return self._encode_chat(messages, chat, scope, salt_of(scope))[0]

    def _encode_chat(
        self, messages: Any, chat: Chat, scope: Scope | None, salt: str | None
    ) -> tuple[list[int], Callable[[Written], None] | None]:
        """Also gives what remembers the answer, for the prompt that follows it."""
        given = messages
        parts, variables = image_parts(messages), dict(chat.chat_template_kwargs or {})
        images = self._images if parts else None
        messages, tools = for_template(messages, self._prompter.syntax), chat.offered
        spelled = json.dumps([messages, tools, variables], ensure_ascii=False, default=str)
        self.check_size(spelled, "messages")
        if chat.continue_final_message or not tools or self._prompter.syntax.writes_ids:
            tokens = self._prompter.encode(messages, tools, variables, chat.continue_final_message)
            remember = None
        else:
            tokens, remember = self._turns.encode(
                self._prompter, given, messages, tools, variables, salt
            )
        return images.insert(tokens, parts, scope) if images else tokens, remember

    @functools.cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self._models.tokenizer, self._models.folder.sees)

    @functools.cached_property
    def _images(self) -> "Images":
        from intel_spec.runtime.request.images import Images  # text must not wait for OpenVINO

        return Images(self._models)

    def _encode_text(self, prompt: Any, suffix: str | None) -> tuple[list[int], list[int]]:
        """Returns the tokens, and any more that end the answer."""
        tokenizer = self._models.tokenizer
        if isinstance(prompt, str):
            self.check_size(prompt, "prompt")
            prompt = tokenizer.encode(prompt, starts_text=not suffix)
        if not suffix:
            return prompt, []
        self.check_size(suffix, "suffix")
        return encode_infill(tokenizer, prompt, suffix)

    def _reading_of(self, prompt: list[int], messages: Any, chat: Chat) -> Reading:
        syntax, continues = self._prompter.syntax, chat.continue_final_message
        said = str(messages[-1].get("content")) if continues else None
        phase = self._phase_after(prompt, said, *syntax.thinking)
        return Reading(
            continues, phase, chat.most_calls, chat.must_call, syntax=syntax, schemas=chat.schemas
        )

    def _phase_after(self, prompt: list[int], said: str | None, opener: str, closer: str) -> Phase:
        """A template may open the thinking itself, or open and close it. So may what was `said`."""
        tokenizer = self._models.tokenizer
        if not self._prompter.thinks:
            return "answer"
        if said is not None:
            return "thinking" if opener in said and closer not in said else "answer"
        ending = tokenizer.decode(prompt[-_ENDING_TOKENS:], shows_controls=True).rstrip()
        if ending.endswith(opener):
            return "thinking"
        return "answer" if ending.endswith(closer) else "unknown"

    def check_size(self, text: str, name: str) -> None:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * (context := self._models.pair().limits.context):
            raise ContextError(
                f"The {name} has {len(text)} characters, too many for the context of {context} "
                "tokens. Shorten it.",
                name,
            )


def _is_chat(prompt: Any) -> bool:
    if isinstance(prompt, str) or TOKEN_LIST.allows(prompt):
        return False
    if isinstance(prompt, list | tuple) and all(isinstance(each, Mapping) for each in prompt):
        return True
    raise UsageError(
        "A prompt is a string, a list of token ids or a list of messages. Pass one of those, and "
        "make a call for each prompt."
    )
