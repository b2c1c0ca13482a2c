"""The engines that compare.py times. `start` loads one, and returns how to decode with it."""

import atexit
import contextlib
import functools
import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import openai
import torch

from intel_spec import Session
from intel_spec.bench import runs
from intel_spec.bench.runs import Run

Decode = Callable[..., Run]  # takes a prompt, a limit of new tokens and the engine's own options
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class IntelSpec:
    bundle: Path
    threads: int
    draft: Path | None = None

    def start(self) -> Decode:
        session = Session(self.bundle, draft_model=self.draft, threads=self.threads)
        return functools.partial(runs.decode, session, do_sample=False)


@contextlib.contextmanager
def serving(bundle: Path, *flags: str) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "intel_spec", "serve", "-m", str(bundle), "--port", "0"]
    flags += "--served-model-name", "model"
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"Serving on (\S+)", line) for line in process.stderr or ())
            url = next(filter(None, lines))[1]
            threading.Thread(target=list, args=[lines], daemon=True).start()  # or the pipe fills
            yield openai.OpenAI(base_url=url, api_key="none")
        finally:
            process.terminate()
            process.wait()


class _Stopwatch:
    """Notes when the first tokens come. As a transformers streamer, it skips the prompt."""

    def __init__(self) -> None:
        self._started, self._saw_prompt = time.perf_counter(), False
        self._first: tuple[float, int] | None = None

    def note(self, count: int) -> None:
        self._first = self._first or (time.perf_counter(), count)

    def put(self, tokens: torch.Tensor) -> None:
        if self._saw_prompt:
            self.note(tokens.numel())
        self._saw_prompt = True

    def end(self) -> None:
        pass

    def stop(self, tokens: list[int]) -> Run:
        first, count = self._first
        return Run.timed(tokens, first - self._started, time.perf_counter() - first, count)


@dataclass(frozen=True)
class GenAI:
    bundle: Path
    threads: int
    precision: str
    method: str = "plain"  # or "draft" or "lookup"

    def pipeline(self) -> Any:
        import openvino_genai as genai

        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False  # or one timed run would carry into the next
        scheduler.max_num_batched_tokens = 2048
        device = {"INFERENCE_PRECISION_HINT": self.precision, "INFERENCE_NUM_THREADS": self.threads}
        properties = device | {"scheduler_config": scheduler}
        if self.method == "draft":
            draft = str(self.bundle / "draft")
            properties["draft_model"] = genai.draft_model(draft, "CPU", **device)
        if self.method == "lookup":
            properties["prompt_lookup"] = True
        return genai.LLMPipeline(str(self.bundle), "CPU", **properties)

    def start(self) -> Decode:
        import openvino as ov
        import openvino_genai as genai

        pipeline = self.pipeline()

        class Streamer(genai.StreamerBase):
            def __init__(self) -> None:
                super().__init__()
                self.watch = _Stopwatch()

            def write(self, tokens: int | list[int]) -> genai.StreamingStatus:
                self.watch.note(np.size(tokens))
                return genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        def decode(prompt: list[int], limit: int, **options: Any) -> Run:
            config = pipeline.get_generation_config()
            config.update_generation_config(max_new_tokens=limit, do_sample=False, **options)
            streamer = Streamer()
            result = pipeline.generate(ov.Tensor(np.array([prompt])), config, streamer)
            return streamer.watch.stop(result.tokens[0])

        return decode


@dataclass(frozen=True)
class LlamaCpp:
    """llama.cpp's server, or that of its fork ik_llama.cpp."""

    server: Path
    model: Path
    threads: int
    flags: tuple[str, ...] = ()
    slots: int = 1

    def listen(self, context: int = 4096) -> str:
        """Starts it, and gives its address."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        fixed = f"--host 127.0.0.1 --port {port} -t {self.threads} -c {context} --cache-ram 0"
        fixed += f" -np {self.slots}"
        command = [self.server, "-m", self.model, *fixed.split(), *self.flags]
        log = tempfile.TemporaryFile()  # noqa: SIM115  it lives as long as the server
        process = subprocess.Popen(command, stdout=log, stderr=log)
        atexit.register(process.kill)
        while process.poll() is None:
            try:
                _DIRECT.open(f"http://127.0.0.1:{port}/health").close()
                return f"http://127.0.0.1:{port}"
            except OSError:
                time.sleep(0.2)
        log.seek(0)
        last_words = log.read()[-2000:].decode(errors="replace")
        raise RuntimeError(f"{command} ended with status {process.returncode}:\n{last_words}")

    def start(self) -> Decode:
        url = f"{self.listen()}/completion"

        def decode(prompt: list[int], limit: int) -> Run:
            body = {"prompt": prompt, "n_predict": limit, "temperature": 0, "top_k": 1}
            body |= {"cache_prompt": False, "return_tokens": True}
            with _DIRECT.open(url, json.dumps(body).encode()) as response:
                answer = json.load(response)
            first, rest = (
                answer["timings"][f"{part}_ms"] / 1e3 for part in ("prompt", "predicted")
            )
            unnamed = [-1] * answer["timings"]["predicted_n"]  # the fork returns no ids
            return Run.timed(answer.get("tokens", unnamed), first, rest)

        return decode


@dataclass(frozen=True)
class OptimumIntel:
    bundle: Path
    threads: int
    precision: str

    def start(self) -> Decode:
        from optimum.intel import OVModelForCausalLM

        config = {"INFERENCE_PRECISION_HINT": self.precision, "INFERENCE_NUM_THREADS": self.threads}
        model = OVModelForCausalLM.from_pretrained(self.bundle, ov_config=config)
        return functools.partial(_generate, model)


@dataclass(frozen=True)
class Assisted:
    """transformers' assisted generation, on the checkpoints themselves."""

    target: str
    draft: str
    threads: int
    dtype: str

    def start(self) -> Decode:
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(self.threads)
        target, draft = (
            AutoModelForCausalLM.from_pretrained(name, dtype=self.dtype)
            for name in (self.target, self.draft)
        )
        return functools.partial(_generate, target, assistant_model=draft)


def _generate(model: Any, prompt: list[int], limit: int, **options: Any) -> Run:
    ids, watch = torch.tensor([prompt]), _Stopwatch()
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": limit, "streamer": watch}
    return watch.stop(model.generate(ids, do_sample=False, **options)[0, len(prompt) :].tolist())


Engine = IntelSpec | GenAI | LlamaCpp | OptimumIntel | Assisted


@dataclass(frozen=True)
class Setting:
    engine: Engine
    options: dict[str, Any] = field(default_factory=dict)
