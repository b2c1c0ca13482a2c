"""optimum-habana's `generate`, as the baseline on a Gaudi."""

import importlib
import multiprocessing
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import Run
from intel_spec.errors import UsageError, summarize
from intel_spec.models.storage.bundle import ModelFolder

NAME = "optimum-habana"


def time_baseline(
    folder: ModelFolder, prompts: Sequence[Prompt], max_new_tokens: int, sampling: Mapping[str, Any]
) -> list[Run]:
    """In a process of its own, since it patches transformers. It needs the card to itself."""
    mode = os.environ.get("PT_HPU_LAZY_MODE", "0")
    os.environ["PT_HPU_LAZY_MODE"] = "1"  # its HPU Graphs need that, before torch is imported
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(time_here, folder, prompts, max_new_tokens, sampling).result()
    except Exception as error:  # whatever the other process raised, or its death
        raise UsageError(
            f"{NAME} failed ({summarize(error)}). Install intel-spec's gaudi extra, "
            "or pass --no-baseline."
        ) from error
    finally:
        os.environ["PT_HPU_LAZY_MODE"] = mode


def time_here(
    folder: ModelFolder, prompts: Sequence[Prompt], max_new_tokens: int, sampling: Mapping[str, Any]
) -> list[Run]:
    patches = importlib.import_module("optimum.habana.transformers.modeling_utils")
    patches.adapt_transformers_to_gaudi()
    import torch
    from transformers import AutoModelForCausalLM

    from intel_spec.engines.torch import gaudi

    device = gaudi.torch_device()
    model = AutoModelForCausalLM.from_pretrained(folder.path, torch_dtype=torch.bfloat16)
    model = gaudi.as_hpu_graphs(model.eval().to(device))
    options = {name: value for name, value in sampling.items() if name != "seed"}
    options |= {"lazy_mode": True, "hpu_graphs": True, "ignore_eos": False}

    def generate(prompt: list[int], limit: int) -> tuple[list[int], float]:
        ids = torch.tensor([prompt], device=device)
        for _ in range(2):  # the first call compiles this shape
            torch.manual_seed(sampling.get("seed", 0))
            started = time.perf_counter()
            [row] = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, **options
            ).tolist()
        seconds, new = time.perf_counter() - started, row[len(prompt) :]
        ends = (n + 1 for n, token in enumerate(new) if token in folder.eos_token_ids)
        return new[: next(ends, None)], seconds  # static shapes pad the answer

    runs = []
    for prompt in prompts:
        _, first = generate(prompt.tokens, 1)
        tokens, total = generate(prompt.tokens, max_new_tokens)
        runs.append(Run.timed(tokens, first, max(total - first, 0.0)))
    return runs
