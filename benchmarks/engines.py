"""The engines that compare.py times. Each runs in a process of its own."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    first_token_seconds: float
    decoded_tokens: int  # after the first
    decode_seconds: float


Decode = Callable[[list[int], int], Run]


@dataclass(frozen=True)
class IntelSpec:
    bundle: Path
    options: dict[str, Any] = field(default_factory=dict)

    def start(self) -> Decode:
        from intel_spec import SpeculativeModelForCausalLM

        model = SpeculativeModelForCausalLM.from_pretrained(self.bundle)

        def decode(prompt: list[int], max_new_tokens: int) -> Run:
            output = model.generate(
                [prompt],
                max_new_tokens=max_new_tokens,
                return_dict_in_generate=True,
                **{"do_sample": False} | self.options,
            )
            stats, tokens = output.stats, output.sequences[0, len(prompt) :].tolist()
            return Run(
                tokens, stats.first_token_seconds, stats.decoded_tokens, stats.decode_seconds
            )

        return decode


@dataclass(frozen=True)
class GenAI:
    bundle: Path
    properties: dict[str, Any] = field(default_factory=dict)
    draft: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def start(self) -> Decode:
        import numpy as np
        import openvino as ov
        import openvino_genai as genai

        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False  # or one timed run would carry into the next
        scheduler.max_num_batched_tokens = 2048
        properties = self.properties | {"scheduler_config": scheduler}
        if self.draft:
            draft = str(self.bundle / "draft")
            properties["draft_model"] = genai.draft_model(draft, "CPU", **self.properties)
        pipeline = genai.LLMPipeline(str(self.bundle), "CPU", **properties)

        class Clock(genai.StreamerBase):
            def __init__(self) -> None:
                super().__init__()
                self.first: tuple[float, int] | None = None

            def write(self, tokens: int | list[int]) -> genai.StreamingStatus:
                self.first = self.first or (time.perf_counter(), np.size(tokens))
                return genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        def decode(prompt: list[int], max_new_tokens: int) -> Run:
            config = pipeline.get_generation_config()
            config.update_generation_config(
                max_new_tokens=max_new_tokens, do_sample=False, **self.options
            )
            clock, started = Clock(), time.perf_counter()
            tokens = pipeline.generate(ov.Tensor(np.array([prompt])), config, clock).tokens[0]
            first, count = clock.first
            return Run(tokens, first - started, len(tokens) - count, time.perf_counter() - first)

        return decode
