"""Replays an agent's ten turns against our server and llama.cpp's, and restarts ours.

python benchmarks/agent.py BUNDLE --llama-cpp LLAMA_SERVER TARGET.gguf DRAFT.gguf
"""

import argparse
import colorsys
import heapq
import inspect
import re
import shutil
import statistics
import string
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import openai
from common import in_turns
from engines import LlamaCpp, serving

from intel_spec.hardware.cpu import default_threads
from intel_spec.text.loading import load_tokenizer

SYSTEM_TOKENS, ANSWER_TOKENS, CONTEXT = 2000, 80, 6144
RULES = """You are a coding agent. To use a tool, answer with its call and nothing else, as in
<tool_call>{"name": "copy", "arguments": {"src": "a.py", "dst": "b.py"}}</tool_call>
When you are asked for code, answer with the code alone. These are your tools:
"""
_DRAFT = "--spec-draft-n-max 3 -md {}"
_NGRAMS = "--spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7"
_SPECULATIONS = {
    "draft": f"--spec-type draft-simple {_DRAFT}",
    "n-grams": f"--spec-type ngram-simple {_NGRAMS}",
    "both": f"--spec-type ngram-simple,draft-simple {_NGRAMS} {_DRAFT}",
}
_SETTINGS = _SPECULATIONS | {f"{k}-fa-off": f"{v} -fa off" for k, v in _SPECULATIONS.items()}


def system_prompt(bundle: Path) -> str:
    """The tools are the functions of a standard module."""
    tools = [each for name in shutil.__all__ if inspect.isfunction(each := getattr(shutil, name))]
    text = RULES + "\n\n".join(f"{f.__name__}{inspect.signature(f)}\n{f.__doc__}" for f in tools)
    text = re.sub(r" at 0x\w+", "", text)  # a default's address differs from run to run
    tokenizer = load_tokenizer(bundle)
    return tokenizer.decode(tokenizer.encode(text)[:SYSTEM_TOKENS])


def turns() -> list[str]:
    def shown(function: object, task: str) -> str:
        return f"<tool_response>\n{inspect.getsource(function)}</tool_response>\n{task}"

    return [
        "Call the tool that copies src/colors.py to backup/colors.py.",
        shown(colorsys.rgb_to_yiq, "Write this function again, with r renamed to red."),
        "Now write it again with type hints.",
        "Call the tool that moves backup/colors.py to archive/colors.py.",
        shown(string.capwords, "Say in two sentences what this function does."),
        shown(heapq._siftdown, "Write this function again, without its comments."),
        "Write it again, with newitem renamed to item.",
        shown(statistics.median_low, "Write a test for this function."),
        shown(colorsys.yiq_to_rgb, "Write this function again, using min and max."),
        "List the changes that you have made.",
    ]


@dataclass
class Agent:
    """Its history holds the server's own answers, so that each finds them in its cache."""

    client: openai.OpenAI
    messages: list[dict[str, str]]
    seconds: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)
    tokens: int = 0

    def say(self, text: str) -> str:
        self.messages.append({"role": "user", "content": text})
        options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        started, times, answer = time.perf_counter(), [], ""
        for chunk in self.client.chat.completions.create(
            model="model", messages=self.messages, max_tokens=ANSWER_TOKENS, **options
        ):
            if piece := chunk.choices and chunk.choices[0].delta.content:
                times.append(time.perf_counter() - started)
                answer += piece
        self.seconds.append(time.perf_counter() - started)
        self.first_tokens.append(times[0] if times else self.seconds[-1])
        self.tokens += chunk.usage.completion_tokens
        self.messages.append({"role": "assistant", "content": answer})
        return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--llama-cpp", nargs=3, type=Path, metavar="PATH")
    parser.add_argument("--settings", nargs="+", choices=_SETTINGS, default=list(_SETTINGS))
    arguments = parser.parse_args()
    system = {"role": "system", "content": system_prompt(arguments.bundle)}
    clients = {}
    for setting in arguments.settings if arguments.llama_cpp else ():
        server, target, draft = arguments.llama_cpp
        peer = LlamaCpp(
            server, target, default_threads(), (*_SETTINGS[setting].format(draft).split(),)
        )
        name = f"llama.cpp, {setting}"
        clients[name] = openai.OpenAI(base_url=f"{peer.listen(CONTEXT)}/v1", api_key="none")
    with tempfile.TemporaryDirectory() as folder:
        with serving(arguments.bundle, "--prefix-dir", folder) as ours:
            clients["intel-spec"] = ours
            agents = {name: Agent(client, [system]) for name, client in clients.items()}
            for number, text in enumerate(turns()):
                for _, agent in in_turns(agents, number):
                    agent.say(text)
        for name, agent in agents.items():
            print(
                f"{name}: {sum(agent.seconds):.1f} s for {agent.tokens} tokens, of which "
                f"{sum(agent.first_tokens):.1f} s before first tokens",
                flush=True,
            )
        with serving(arguments.bundle, "--prefix-dir", folder) as ours:
            cold, warm = agents["intel-spec"], Agent(ours, [system])
            is_same = warm.say(turns()[0]) == cold.messages[2]["content"]
    print(
        f"First token: {cold.first_tokens[0]:.2f} s cold, {warm.first_tokens[0]:.2f} s after a "
        f"restart. The text is {'the same' if is_same else 'NOT the same'}."
    )


if __name__ == "__main__":
    main()
