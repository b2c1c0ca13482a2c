"""What a reused prefix saves, and what a batch of 8 costs."""

import functools
import statistics
from collections.abc import Callable

from common import BATCH, in_turns, parse_batch_arguments, seconds_of, shortest_first

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.bench.runs import WARM_UP_TOKENS, decode
from intel_spec.modeling.base import pair_of
from intel_spec.text.tokenizer import encode_chat, load_tokenizer

SYSTEM_TOKENS = 1000


def print_turns(model: SpeculativeModelForCausalLM, text: list[int], repeats: int) -> None:
    tokenizer, times = load_tokenizer(model.model_save_dir), []
    system = tokenizer.decode(text, skip_special_tokens=True)
    system = tokenizer.decode(tokenizer.encode(system, verbose=False)[:SYSTEM_TOKENS])
    for _ in range(repeats):
        pair_of(model).forget_prefixes()
        chat, runs = [{"role": "system", "content": system}], []
        for question in "What is this text about?", "Now say that in fewer words, please.":
            chat.append({"role": "user", "content": question})
            runs.append(run := decode(model, encode_chat(tokenizer, chat), 48, use_cache=True))
            answer = tokenizer.decode(run.tokens, skip_special_tokens=True)
            chat.append({"role": "assistant", "content": answer})
        times.append([run.stats.first_token_seconds for run in runs])
    first, second = map(statistics.median, zip(*times, strict=True))
    print(f"First token: {first:.2f} s in turn 1, {second:.2f} s in turn 2 ({first / second:.0f}x)")


def print_batches(
    model: SpeculativeModelForCausalLM, prompts: list[list[int]], new_tokens: int, repeats: int
) -> None:
    width = max(map(len, prompts))
    generate = functools.partial(
        model.generate, max_new_tokens=new_tokens, do_sample=False, use_cache=False
    )
    batch = {
        "input_ids": [[0] * (width - len(each)) + each for each in prompts],
        "attention_mask": [[0] * (width - len(each)) + [1] * len(each) for each in prompts],
    }
    modes: dict[str, Callable[[], object]] = {
        "A batch": lambda: generate(**batch),
        "A batch without speculation": lambda: generate(**batch, speculate=False),
        "One after another": lambda: [generate([each]) for each in prompts],
    }
    seconds = dict.fromkeys(modes, 0.0)
    for repeat in range(repeats):
        for name, mode in in_turns(modes, repeat):
            seconds[name] += seconds_of(mode) / repeats
    for name, taken in seconds.items():
        print(f"{name}: {taken:.1f} s ({taken / seconds['A batch']:.2f}x)")


def main() -> None:
    arguments = parse_batch_arguments(__doc__)
    texts, warm_up = shortest_first(arguments)
    model = SpeculativeModelForCausalLM.from_pretrained(arguments.bundle)
    decode(model, warm_up, WARM_UP_TOKENS)
    print_turns(model, [token for text in texts[::-1] for token in text], arguments.repeats)
    print_batches(model, texts[:BATCH], arguments.max_new_tokens, arguments.repeats)


if __name__ == "__main__":
    main()
