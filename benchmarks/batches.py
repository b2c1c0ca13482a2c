"""What a reused prefix saves, and what a batch of 8 costs."""

import functools
import statistics
from collections.abc import Callable

from common import BATCH, batch_parser, in_turns, shortest_first

from intel_spec import Session
from intel_spec.bench.runs import WARM_UP_TOKENS, decode
from intel_spec.decoding.policy.costs import seconds_of

SYSTEM_TOKENS = 1000


def print_turns(session: Session, text: list[int], repeats: int) -> None:
    tokenizer, times = session.models.tokenizer, []
    system = tokenizer.decode(text)
    system = tokenizer.decode(tokenizer.encode(system)[:SYSTEM_TOKENS])
    for _ in range(repeats):
        session.models.pair().forget_prefixes()
        chat, runs = [{"role": "system", "content": system}], []
        for question in "What is this text about?", "Now say that in fewer words, please.":
            chat.append({"role": "user", "content": question})
            runs.append(run := decode(session, tokenizer.encode_chat(chat), 48, use_cache=True))
            answer = tokenizer.decode(run.tokens)
            chat.append({"role": "assistant", "content": answer})
        times.append([run.stats.first_token_seconds for run in runs])
    first, second = map(statistics.median, zip(*times, strict=True))
    print(f"First token: {first:.2f} s in turn 1, {second:.2f} s in turn 2 ({first / second:.0f}x)")


def print_batches(
    session: Session, prompts: list[list[int]], new_tokens: int, repeats: int
) -> None:
    start = functools.partial(
        session.stream, max_new_tokens=new_tokens, do_sample=False, use_cache=False
    )

    def as_a_batch(**options: bool) -> None:
        streams = [start(each, **options) for each in prompts]
        for stream in streams:
            stream.complete()

    modes: dict[str, Callable[[], object]] = {
        "A batch": as_a_batch,
        "A batch without speculation": lambda: as_a_batch(speculate=False),
        "One after another": lambda: [start(each).complete() for each in prompts],
    }
    seconds = dict.fromkeys(modes, 0.0)
    for repeat in range(repeats):
        for name, mode in in_turns(modes, repeat):
            seconds[name] += seconds_of(mode) / repeats
    for name, taken in seconds.items():
        print(f"{name}: {taken:.1f} s ({taken / seconds['A batch']:.2f}x)")


def main() -> None:
    arguments = batch_parser(__doc__).parse_args()
    texts, warm_up = shortest_first(arguments)
    session = Session(arguments.bundle)
    decode(session, warm_up, WARM_UP_TOKENS)
    print_turns(session, [token for text in texts[::-1] for token in text], arguments.repeats)
    print_batches(session, texts[:BATCH], arguments.max_new_tokens, arguments.repeats)


if __name__ == "__main__":
    main()
