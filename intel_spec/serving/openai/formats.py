"""Answers as OpenAI's JSON, whole or in chunks."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence

from intel_spec.decoding.stats import Stats
from intel_spec.serving.choice import Choice, Delta, Logprob
from intel_spec.serving.openai.protocol import Json
from intel_spec.text.byte_tokens import ByteVocabulary


class CompletionFormat:
    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, vocabulary: ByteVocabulary, has_logprobs: bool) -> None:
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._vocabulary, self._has_logprobs = vocabulary, has_logprobs
        self._sent: Counter[int] = Counter()  # by choice: characters here, and calls in a chat

    def whole(self, deltas: Sequence[Delta], usage: Json) -> Json:
        choices = [self._choice(delta, is_chunk=False) for delta in deltas]
        return self._head | {"object": self._WHOLE, "choices": choices, "usage": usage}

    def chunk(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(delta, is_chunk=True) for delta in deltas]
        return self._head | {"object": self._CHUNK, "choices": choices}

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        logprobs = self._logprobs(delta) if self._has_logprobs else None
        ending = {"logprobs": logprobs, "finish_reason": delta.finish_reason}
        return {"index": delta.index, **self._text(delta, is_chunk), **ending}

    def _text(self, delta: Delta, is_chunk: bool) -> Json:
        return {"text": delta.content}

    def _logprobs(self, delta: Delta) -> Json:
        tokens, offsets = [self._spell(each.token) for each in delta.logprobs], []
        for token in tokens:
            offsets.append(self._sent[delta.index])
            self._sent[delta.index] += len(token)
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [each.value for each in delta.logprobs],
            "top_logprobs": [{self._spell(n): v for n, v in each.top} for each in delta.logprobs],
        }

    def _spell(self, token: int) -> str:
        return self._vocabulary.piece(token).decode(errors="backslashreplace")


class ChatFormat(CompletionFormat):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, delta: Delta, is_chunk: bool) -> Json:
        message: Json = {} if delta.index in self._sent else {"role": "assistant"}
        message["content"] = delta.content or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        for index, call in enumerate(delta.calls, self._sent[delta.index]):
            entry = {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": vars(call),
            }
            message.setdefault("tool_calls", []).append(
                entry | ({"index": index} if is_chunk else {})
            )
        self._sent[delta.index] += len(delta.calls)
        return {"delta" if is_chunk else "message": message}

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": list(map(self._entry, delta.logprobs))}

    def _entry(self, logprob: Logprob) -> Json:
        def entry(token: int, value: float) -> Json:
            return {
                "token": self._spell(token),
                "logprob": value,
                "bytes": list(self._vocabulary.piece(token)),
            }

        return entry(logprob.token, logprob.value) | {
            "top_logprobs": [entry(*each) for each in logprob.top]
        }


def usage_of(choices: Sequence[Choice], per_prompt: int) -> Json:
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
