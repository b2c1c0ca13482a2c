"""Answer a prompt."""

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from intel_spec.cli.model_arguments import add_model_arguments, load_model
from intel_spec.errors import UsageError

if TYPE_CHECKING:
    from intel_spec.decoding.stats import Stats
    from intel_spec.text.detokenizer import Detokenizer

_FILTERS = ("temperature", "top_k", "top_p")
_SAMPLING = (*_FILTERS, "seed", "verification")
_LOOKAHEAD = (
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "prompt_lookup_num_tokens",
    "prediction",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("prompt and answer").add_argument
    add("-p", "--prompt", required=True)
    add("--raw", action="store_true", help="do not apply the chat template")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--json", action="store_true", help="print one JSON object in place of the stream")

    text = "Any of these turns sampling on. With none, the checkpoint's own defaults hold."
    add = parser.add_argument_group("sampling", text).add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="0 keeps every token")
    add("--top-p", type=float, metavar="P")
    add("--seed", type=int)
    add("--verification", choices=("shared_noise", "rejection"), help="default: shared_noise")

    add = parser.add_argument_group(
        "speculation", "By default, measured costs decide."
    ).add_argument
    add("--no-speculate", action="store_true", help="decode one token at a time")
    add("--num-assistant-tokens", type=int, metavar="N", help="tokens to draft in a round")
    add("--num-assistant-tokens-schedule", choices=("constant", "heuristic"))
    add("--assistant-confidence-threshold", type=float, metavar="P", help="stop a draft below this")
    add("--prompt-lookup-num-tokens", type=int, metavar="N", help="draft from the text alone")
    add("--prediction", metavar="TEXT", help="what the answer will resemble, as in an edit")


def run(arguments: argparse.Namespace) -> None:
    _check_prompt(arguments.prompt)
    keywords = _keywords(arguments)
    from intel_spec.text.detokenizer import Detokenizer
    from intel_spec.text.tokenizer import encode_prompt, load_tokenizer

    model = load_model(arguments)
    tokenizer = load_tokenizer(model.model_save_dir, arguments.trust_remote_code)
    prompt = encode_prompt(tokenizer, arguments.prompt, arguments.raw)
    answer = _Answer(Detokenizer(tokenizer, prompt), echo=not arguments.json)
    try:
        output: Any = model.generate(
            [prompt], streamer=answer, return_dict_in_generate=True, **keywords
        )
    except KeyboardInterrupt:
        if arguments.json:
            print(answer.to_json("cancelled", None))
        raise
    if arguments.json:
        print(answer.to_json(output.finish_reasons[0], output.stats))
    print(f"Ran on {model.engine}.\n{_summary(output.stats)}", file=sys.stderr)


def _check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise UsageError("The prompt is empty. Give some text with -p.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UsageError("The prompt is not valid text. Pass it as UTF-8.") from None


def _keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    from intel_spec.modeling.settings import check_setting

    names = ("max_new_tokens", *_SAMPLING, *_LOOKAHEAD)
    keywords = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    for name, value in keywords.items():
        if name != "prediction":
            check_setting(name, value)
    if arguments.no_speculate and keywords.keys() & _LOOKAHEAD:
        raise UsageError("--no-speculate drafts nothing. Drop it, or drop the lookahead flags.")
    if keywords.keys() & _SAMPLING:
        keywords["do_sample"] = True
    return keywords | {"speculate": not arguments.no_speculate}


class _Answer:
    """A streamer that collects the answer, and may print it as it comes."""

    def __init__(self, detokenizer: "Detokenizer", echo: bool) -> None:
        self._detokenizer = detokenizer
        self._echo = echo
        self._token_ids: list[int] = []
        self._text = ""

    def put(self, ids: Any) -> None:
        if ids.ndim == 1:  # the prompt comes as a matrix
            self._token_ids += ids.tolist()
            self._write(self._detokenizer.add(ids.tolist()))

    def end(self) -> None:
        self._write(self._detokenizer.finish())
        if self._echo and self._token_ids:
            print(flush=True)

    def to_json(self, finish_reason: str, stats: "Stats | None") -> str:
        answer = {"text": self._text, "token_ids": self._token_ids, "finish_reason": finish_reason}
        return json.dumps(answer | {"stats": stats and stats.to_dict()}, ensure_ascii=False)

    def _write(self, text: str) -> None:
        self._text += text
        if self._echo:
            print(text, end="", flush=True)


def _summary(stats: "Stats") -> str:
    speed = (
        f"{stats.new_tokens} tokens at {stats.tokens_per_second:.1f} tokens/s, "
        f"the first after {stats.first_token_seconds:.2f} s"
    )
    if not stats.drafted_tokens:
        return f"{speed}; nothing drafted"
    return (
        f"{speed}; accepted {stats.accepted_tokens} of {stats.drafted_tokens} drafted "
        f"({stats.acceptance:.0%}), {stats.new_tokens / stats.target_passes:.1f} tokens a pass"
    )
