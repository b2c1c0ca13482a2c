"""Answers as OpenAI's JSON, whole or in chunks."""

import math
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, starmap

from intel_spec.decoding.stats import Stats
from intel_spec.runtime.answer import Answer, Delta, Logprob
from intel_spec.serving.openai.protocol import Json, TextRequest
from intel_spec.serving.transport.outlet import STREAM_COMMENT, STREAM_END, event
from intel_spec.text.tokenizer import Tokenizer


class CompletionFormat:
    """The writer of a text completion's choices."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, tokenizer: Tokenizer, body: TextRequest, has_logprobs: bool
    ) -> None:
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._tokenizer, self._body, self._has_logprobs = tokenizer, body, has_logprobs
        self._sent: dict[int, int] = {}  # characters of logprobs, for each choice that has begun

    def opening(self) -> Iterable[str]:
        return ()

    def keep_alive(self) -> str:
        return STREAM_COMMENT

    def progress(self, index: int, deltas: Sequence[Delta]) -> Iterator[str]:
        if (options := self._body.stream_options) and options.include_guesses:
            for _, group in groupby(deltas, lambda delta: delta.origin):
                run = list(group)
                yield from self._chunk(index, run, guesses=_guesses_of(run[-1]))
        else:
            yield from self._chunk(index, deltas)

    def _chunk(self, index: int, deltas: Sequence[Delta], **extras: Json) -> Iterator[str]:
        gain = Delta(call_pieces=[piece for delta in deltas for piece in delta.call_pieces])
        for delta in deltas:
            gain.extend(delta)
        news = gain.text, gain.reasoning, gain.call_pieces, gain.logprobs, gain.finish_reason
        if self._body.stream and any(news):
            choices = [self._choice(index, gain)]
            yield event(self._head | {"object": self._CHUNK, "choices": choices} | extras)

    def closing(self, answers: Sequence[Answer]) -> Iterator[str]:
        if (options := self._body.stream_options) and options.include_usage:
            usage = _usage_of(answers, self._body.n)
            yield event(self._head | {"object": self._CHUNK, "choices": [], "usage": usage})
        yield STREAM_END

    def whole(self, answers: Sequence[Answer]) -> Json:
        choices, usage = (
            list(starmap(self._choice, enumerate(answers))),
            _usage_of(answers, self._body.n),
        )
        return self._head | {"object": self._WHOLE, "choices": choices, "usage": usage}

    def _choice(self, index: int, answer: Answer) -> Json:
        text = self._text(index, answer)
        self._sent.setdefault(index, 0)
        logprobs = self._logprobs(index, answer) if self._has_logprobs else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": answer.finish_reason}

    def _text(self, index: int, answer: Answer) -> Json:
        return {"text": answer.text}

    def _logprobs(self, index: int, answer: Answer) -> Json:
        lists: Json = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        for each in answer.logprobs:
            # Tokens can share a spelling, which then stands for the likeliest.
            top = {self._spell(token): value for token, value in reversed(each.top)}
            scores = (
                (None, None)
                if math.isnan(each.value)
                else (each.value, dict(reversed(top.items())))
            )
            row = (token := self._spell(each.token)), self._sent[index], *scores
            self._sent[index] += len(token)
            for column, value in zip(lists.values(), row, strict=True):
                column.append(value)
        return lists

    def _spell(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="backslashreplace")


class ChatFormat(CompletionFormat):
    """The writer of a chat completion's choices."""

    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, index: int, answer: Answer) -> Json:
        if isinstance(answer, Delta):
            key, calls = "delta", _pieces_of(answer)
        else:
            key, calls = "message", [_call(c.id, c.name, c.arguments) for c in answer.tool_calls]
        message: Json = {} if index in self._sent else {"role": "assistant"}
        message["content"] = answer.text or (None if calls else "")
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        return {key: message | ({"tool_calls": calls} if calls else {})}

    def _logprobs(self, index: int, answer: Answer) -> Json:
        return {"content": list(map(self._entry, answer.logprobs))}

    def _entry(self, logprob: Logprob) -> Json:
        def entry(token: int, value: float) -> Json:
            return {
                "token": self._spell(token),
                "logprob": value,
                "bytes": list(self._tokenizer.piece(token)),
            }

        return entry(logprob.token, logprob.value) | {
            "top_logprobs": [entry(*each) for each in logprob.top]
        }


def _call(call_id: str, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{call_id}", "type": "function", "function": function}


def _pieces_of(delta: Delta) -> list[Json]:
    """A chunk has one entry for each call, and only a call's first has its id and its name."""
    entries = []
    for index, run in groupby(delta.call_pieces, lambda piece: piece.index):
        pieces = list(run)
        first, arguments = pieces[0], "".join(each.arguments for each in pieces)
        entry: Json = {"function": {"arguments": arguments}}
        if first.name is not None:
            entry = _call(first.id, first.name, arguments)
        entries.append({"index": index} | entry)
    return entries


def _guesses_of(delta: Delta) -> Json:
    """Who guessed a chunk's tokens, and the figures of its answer so far."""
    names = "new_tokens", "accepted_tokens", "tokens_per_second", "first_token_seconds"
    return {"origin": delta.origin} | {name: getattr(delta.stats, name) for name in names}


def _usage_of(choices: Sequence[Answer], per_prompt: int) -> Json:
    stats = [choice.stats for choice in choices]
    prompts, answers = Stats.of_batch(stats[::per_prompt]), Stats.of_batch(stats)
    return {
        "prompt_tokens": prompts.prompt_tokens,
        "completion_tokens": answers.new_tokens,
        "total_tokens": prompts.prompt_tokens + answers.new_tokens,
        "prompt_tokens_details": {"cached_tokens": prompts.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": answers.accepted_tokens,
            "rejected_prediction_tokens": answers.drafted_tokens - answers.accepted_tokens,
            "reasoning_tokens": sum(choice.reasoning_tokens for choice in choices),
        },
    }
