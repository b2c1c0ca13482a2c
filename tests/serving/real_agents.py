"""Claude Code, the Codex CLI and opencode themselves, against a scripted model: `make test-agents`.

The model is tiny, and has SmolLM3's tokenizer and chat template. The rest of the server is real.
"""

import json
import logging
import os
import re
import shutil
import subprocess
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import transformers

from intel_spec import Session
from intel_spec.runtime.request.request import Request
from intel_spec.serving.app import create_app
from intel_spec.serving.transport.options import ServerOptions
from support.server import listening
from support.tiny import tiny_model

BUILD = Path(__file__).parents[2] / "build" / "agents"
CONTEXT, KEY, PATIENCE = 24_000, "made-up", 150
TASK = "Find the password. Start with start.txt."


def program(pattern):
    return str(min((BUILD / "node_modules").glob(pattern)))


@dataclass
class Agent:
    """A client with an empty environment and a home of its own.

    If it `is_told`, it has the settings of docs/agents.md, and else only an address and a key.
    """

    url: str
    home: Path
    is_told: bool = False

    @property
    def folder(self):
        return self.home / "work"

    def surroundings(self, **variables):
        path = f"{Path(shutil.which('node')).parent}:{os.defpath}"
        env = {"HOME": str(self.home), "PATH": path, **variables}
        return {"env": env, "cwd": self.folder, "text": True}

    def output_of(self, command, **variables):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        options = pipes | self.surroundings(**variables)
        return subprocess.run(command, **options, timeout=PATIENCE, check=False).stdout


class ClaudeCode(Agent):
    def run(self):
        command = [program("@anthropic-ai/claude-code-*/claude"), "-p", TASK]
        return self.output_of(command, ANTHROPIC_BASE_URL=self.url, ANTHROPIC_AUTH_TOKEN=KEY)

    def read(self, file):
        return "Read", {"file_path": str(file)}


class Codex(Agent):
    """With no model named, it asks for one of OpenAI's, whose tool runs JavaScript."""

    def configure(self):
        told = f'model = "tiny"\nmodel_context_window = {CONTEXT}\n' if self.is_told else ""
        (self.home / ".codex").mkdir()
        (self.home / ".codex" / "config.toml").write_text(
            f'{told}model_provider = "local"\n[model_providers.local]\nname = "intel-spec"\n'
            f'base_url = "{self.url}/v1"\nenv_key = "INTEL_SPEC_API_KEY"\n'
        )
        return program(".bin/codex")

    def run(self):
        command = [self.configure(), "exec", "--skip-git-repo-check", TASK]
        return self.output_of(command, INTEL_SPEC_API_KEY=KEY)

    def converse(self, *texts):
        """Yields each turn's end, from the process that stands behind its interactive screens."""
        command = ["timeout", str(PATIENCE), self.configure(), "app-server"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            command, **pipes, **self.surroundings(INTEL_SPEC_API_KEY=KEY)
        ) as codex:
            messages = map(json.loads, codex.stdout)

            def ask(method, **params):
                request = {"id": uuid.uuid4().hex, "method": method, "params": params}
                print(json.dumps(request), file=codex.stdin, flush=True)
                return next(each for each in messages if each.get("id") == request["id"])["result"]

            ask("initialize", clientInfo={"name": "test", "version": "1"})
            thread = ask("thread/start")["thread"]["id"]
            for text in texts:
                if text == "/compact":
                    ask("thread/compact/start", threadId=thread)
                else:
                    ask("turn/start", threadId=thread, input=[{"type": "text", "text": text}])
                end = next(each for each in messages if each.get("method") == "turn/completed")
                yield end["params"]["turn"]

    def read(self, file):
        if self.is_told:
            return "exec_command", {"cmd": f"cat {file}"}
        return "exec", {"input": f'text((await tools.exec_command({{cmd: "cat {file}"}})).output)'}


class Opencode(Agent):
    def run(self):
        told = {"limit": {"context": CONTEXT, "output": 4096}} if self.is_told else {}
        local = {"npm": "@ai-sdk/openai-compatible", "models": {"tiny": told}}
        local["options"] = {"baseURL": f"{self.url}/v1", "apiKey": KEY}
        config = {"model": "local/tiny", "provider": {"local": local}}
        (self.folder / "opencode.json").write_text(json.dumps(config))
        return self.output_of([program("opencode-linux-*/bin/opencode"), "run", TASK])

    def read(self, file):
        return "read", {"filePath": str(file)}


@dataclass
class Reader:
    """A model that reads each file that the one before names, and after a summary the last."""

    agent: Agent
    summaries: int = 0
    lengths: list[int] = field(default_factory=list)  # of the main conversation's prompts

    def answer(self, prompt, length):
        latest = prompt.split("<|im_start|>assistant")[-2]
        if self.lengths and "Summed up" not in prompt and "summary" in latest.lower():
            self.summaries += 1
            return "<summary>Summed up. Go on with last.txt</summary>"
        if "<tools>" not in prompt:
            return "A title"
        self.lengths.append(length)
        if password := re.search(r"The password is (\w+)", prompt):
            return f"It is {password[1]}."
        *_, name = "start.txt", *re.findall(r"Go on with (\w+\.txt)", prompt)
        file = self.agent.folder / ("last.txt" if "Summed up" in prompt else name)
        return call(*self.agent.read(file))


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module", autouse=True)
def only_the_loopback():
    ways_out = [name for name, each in psutil.net_if_stats().items() if each.isup and name != "lo"]
    assert not ways_out, "These clients must reach nothing else. Run `make test-agents`."


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.PreTrainedTokenizerFast.from_pretrained(BUILD / "tokenizer")


@pytest.fixture(scope="module")
def bundle(tokenizer, exported, tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"head_dim": 32, "vocab_size": len(tokenizer), "tie_word_embeddings": True}
    folder = tmp_path_factory.mktemp("model")
    tiny_model(max_position_embeddings=CONTEXT, **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return exported(folder)


@pytest.fixture
def meet(bundle, tokenizer, tmp_path, monkeypatch, caplog):
    """meet(kind) gives an agent, and the model that a server of its own runs for it."""
    caplog.set_level(logging.INFO, "intel_spec.requests")
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "start.txt").write_text("Go on with last.txt\n")
    (tmp_path / "work" / "last.txt").write_text("The password is marzipan\n")
    app = create_app(Session(bundle, threads=1), ServerOptions(("tiny",), api_key=KEY), {})
    plain_task = Request.task

    def scripted(model, request, pair):
        text = tokenizer.decode(request.prompt)
        thought = "" if text.rstrip().endswith("</think>") else "<think>\nHm.\n</think>\n"
        script = thought + model.answer(text, len(request.prompt))
        plan = [*request.prompt, *tokenizer.encode(script), tokenizer.eos_token_id]

        def steer(tokens, logits):
            return np.where(np.arange(len(logits)) == plan[len(tokens)], logits + 1000, logits)

        return replace(plain_task(request, pair), processor=steer)

    def meet(kind, is_told=False, model_kind=Reader):
        model = model_kind(agent := kind(url, tmp_path, is_told))
        monkeypatch.setattr(Request, "task", lambda *given: scripted(model, *given))
        return agent, model

    with listening(app) as url:
        yield meet


def assert_three_prompts_extend_each_other(model, log):
    counts = re.findall(r"(\d+) prompt tokens \((\d+) cached", log)
    _, *shares = (
        int(reused) / int(total) for total, reused in counts if int(total) in model.lengths
    )
    print(f"Prompts of {model.lengths} tokens. Reused:", *(f"{each:.1%}" for each in shares))
    assert (len(shares), min(shares) >= 0.9) == (2, True)
    assert not re.search(r"POST \S+ [45]\d\d", log)


def fill(folder):
    """These files lead on and on. Only a summary sends the model to the last one."""
    filler = "".join(f"Line {n} says little.\n" for n in range(250))
    for number in range(20):
        name = f"part{number}.txt" if number else "start.txt"
        (folder / name).write_text(f"{filler}Go on with part{number + 1}.txt\n")


@pytest.mark.parametrize(
    ("kind", "is_told"), [(ClaudeCode, False), (Codex, False), (Codex, True), (Opencode, False)]
)
def test_a_task_with_two_calls_reuses_its_prompts(meet, kind, is_told, caplog):
    agent, model = meet(kind, is_told)
    assert agent.run().strip() == "It is marzipan."
    assert_three_prompts_extend_each_other(model, caplog.text)


def test_a_tool_that_claude_code_loads_late_leaves_its_prompt_cached(meet, caplog):
    class Searcher(Reader):
        def answer(self, prompt, length):
            self.lengths.append(length)
            if 'this tool too: {"name": "CronList"' not in prompt:
                return call("ToolSearch", {"query": "select:CronList"})
            return call("CronList", {}) if len(self.lengths) == 2 else "Done."

    agent, model = meet(ClaudeCode, model_kind=Searcher)
    assert agent.run().strip() == "Done."
    assert_three_prompts_extend_each_other(model, caplog.text)


@pytest.mark.parametrize(
    ("kind", "is_told"), [(ClaudeCode, False), (Opencode, False), (Codex, True), (Opencode, True)]
)
def test_a_full_context_is_compacted(meet, kind, is_told, caplog):
    agent, model = meet(kind, is_told)
    fill(agent.folder)
    assert (agent.run().strip().endswith("It is marzipan."), model.summaries) == (True, 1)
    assert is_told or "prompt is too long" in caplog.text


def test_claude_code_compacts_a_context_that_fills_in_mid_answer(meet, caplog):
    class Rambler(Reader):
        def answer(self, prompt, length):
            usual = super().answer(prompt, length)
            is_near = length > CONTEXT - 2200 and not self.summaries
            return "Well, " * CONTEXT if is_near else usual

    agent, model = meet(ClaudeCode, model_kind=Rambler)
    fill(agent.folder)
    assert (agent.run().strip(), model.summaries) == ("It is marzipan.", 1)
    counts = re.findall(r"(\d+) prompt tokens \(\d+ cached\), (\d+) new", caplog.text)
    assert CONTEXT in (int(prompt) + int(new) for prompt, new in counts)


def test_codex_compacts_a_full_context_when_asked(meet):
    """Unless it is told the context's size, it ends the turn that overflows."""
    agent, model = meet(Codex)
    fill(agent.folder)
    first, _, last = agent.converse(TASK, "/compact", "Go on.")
    assert first["error"]["codexErrorInfo"] == "contextWindowExceeded"
    assert (last["items"][-1]["text"], model.summaries) == ("It is marzipan.", 1)
