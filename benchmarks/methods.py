"""Ways of drafting, side by side on one bundle. It fails if any of them changes the text."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

from common import private_bytes, read_prompts, require_equal_texts

from intel_spec import Session, SpeculativeModelForSeq2SeqLM
from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import PLAIN, Run, decode, interleave
from intel_spec.bench.summary import summarize_runs
from intel_spec.models.storage.bundle import ModelFolder
from intel_spec.text.loading import load_tokenizer

SCRIPTS = {
    "prose": "Tell a story about a lighthouse keeper who repairs clocks. It was a cold night, and",
    "code": "Complete this.\n\ndef merge(left, right):\n    result = []\n    while left:\n",
    "japanese": "日本語で続けてください。東京の夜は静かで、時計の音だけが聞こえる。明日は",
    "emoji": "Go on, with an emoji on each line.\nnaïve 東京 🙂\ncafé 🙂\nsun 🌞\nrain 🌧\nsnow",
}


def decode_seq2seq(model: Any, prompt: list[int], max_new_tokens: int, **keywords: Any) -> Run:
    output = model.generate(
        [prompt], max_new_tokens=max_new_tokens, return_dict_in_generate=True, **keywords
    )
    return Run(output.sequences[0, 1:].tolist(), output.stats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("modes", nargs="+", help="keywords of generate, as JSON; {} is the default")
    parser.add_argument("--prompts", help="JSON Lines (default: prose, code, Japanese and emoji)")
    parser.add_argument("--per-kind", type=int, default=3)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--always", type=json.loads, default={}, help="keywords for plain too")
    arguments = parser.parse_args()
    prompts, warm_up = read_prompts(arguments.bundle, arguments.prompts, arguments.per_kind)
    if not arguments.prompts:
        tokenizer = load_tokenizer(arguments.bundle)
        prompts = [Prompt(kind, tokenizer.encode_turn(text)) for kind, text in SCRIPTS.items()]
    if ModelFolder(arguments.bundle).is_encoder_decoder:
        model, run = SpeculativeModelForSeq2SeqLM.from_pretrained(arguments.bundle), decode_seq2seq
    else:
        model, run = Session(arguments.bundle), decode
    keywords = {PLAIN: {"speculate": False}} | {mode: json.loads(mode) for mode in arguments.modes}
    modes = {
        name: functools.partial(run, model, **arguments.always, **each)
        for name, each in keywords.items()
    }
    modes[PLAIN](warm_up, 8)
    for name, mode in modes.items():
        before = private_bytes()
        mode(warm_up, 8)
        print(f"{name} adds {private_bytes() / before - 1:.1%} to {before / 1e9:.2f} GB")
    runs = interleave(modes, prompts, arguments.max_new_tokens, warm_up)
    summary = summarize_runs(prompts, runs, PLAIN)
    for kind, rows in summary.items():
        for name, row in rows.items():
            print(
                f"{kind}, {name}: {row.tokens_per_second:.1f} tokens/s, {row.speedup or 0:.2f}x, "
                f"{row.tokens_per_pass:.2f} a pass, {row.acceptance or 0:.0%} accepted"
            )
    require_equal_texts(summary)


if __name__ == "__main__":
    main()
