"""Answers as OpenAI's JSON, whole or in chunks."""

import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence

from intel_spec.decoding.stats import Stats
from intel_spec.runtime.answer import Answer, Logprob
from intel_spec.serving.openai.protocol import Json
from intel_spec.text.tokenizer import Tokenizer


class CompletionFormat:
    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Tokenizer, has_logprobs: bool) -> None:
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._tokenizer, self._has_logprobs = tokenizer, has_logprobs
        self._sent: Counter[int] = Counter()  # by choice: characters here, and calls in a chat

    def whole(self, answers: Sequence[Answer], usage: Json) -> Json:
        choices = [self._choice(*each, is_chunk=False) for each in enumerate(answers)]
        return self._head | {"object": self._WHOLE, "choices": choices, "usage": usage}

    def chunk(self, gains: Mapping[int, Answer]) -> Json:
        choices = [self._choice(*each, is_chunk=True) for each in gains.items()]
        return self._head | {"object": self._CHUNK, "choices": choices}

    def _choice(self, index: int, answer: Answer, is_chunk: bool) -> Json:
        logprobs = self._logprobs(index, answer) if self._has_logprobs else None
        ending = {"logprobs": logprobs, "finish_reason": answer.finish_reason}
        return {"index": index, **self._text(index, answer, is_chunk), **ending}

    def _text(self, index: int, answer: Answer, is_chunk: bool) -> Json:
        return {"text": answer.text}

    def _logprobs(self, index: int, answer: Answer) -> Json:
        tokens, offsets = [self._spell(each.token) for each in answer.logprobs], []
        for token in tokens:
            offsets.append(self._sent[index])
            self._sent[index] += len(token)
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [each.value for each in answer.logprobs],
            "top_logprobs": [{self._spell(n): v for n, v in each.top} for each in answer.logprobs],
        }

    def _spell(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="backslashreplace")


class ChatFormat(CompletionFormat):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, index: int, answer: Answer, is_chunk: bool) -> Json:
        message: Json = {} if index in self._sent else {"role": "assistant"}
        message["content"] = answer.text or (None if answer.tool_calls else "")
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        for number, call in enumerate(answer.tool_calls, self._sent[index]):
            entry = {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": vars(call),
            }
            message.setdefault("tool_calls", []).append(
                entry | ({"index": number} if is_chunk else {})
            )
        self._sent[index] += len(answer.tool_calls)
        return {"delta" if is_chunk else "message": message}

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


def usage_of(choices: Sequence[Answer], per_prompt: int) -> Json:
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
