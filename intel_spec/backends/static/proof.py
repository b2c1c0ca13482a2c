"""Proves, without the device or the weights, that each planned shape is one static graph."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from intel_spec.backends.shapes import ShapePlan
from intel_spec.backends.static.runner import StaticRunner
from intel_spec.backends.static.step import Step
from intel_spec.bundle import ModelFolder
from intel_spec.errors import ModelError, summarize


def count_static_graphs(folder: ModelFolder, plan: ShapePlan, trusted: bool) -> int:
    graphs = []

    def keep(graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        graphs.append(graph)
        return graph.forward

    meta = torch.device("meta")
    try:
        config = AutoConfig.from_pretrained(folder.path, trust_remote_code=trusted)
        with meta:
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trusted).eval()
        step = Step(model, plan)
        step.allocate()
        compiled = torch.compile(step, backend=keep, fullgraph=True, dynamic=False)
        StaticRunner(compiled, plan, config.vocab_size, meta, compiles=True).warm_up()
    except Exception as error:  # dynamo has many errors, and the model's code any
        raise ModelError(
            f"The {folder.model_type} model does not capture as a static graph "
            f"({summarize(error)}). Use a dense decoder such as Llama, Qwen or Mistral."
        ) from error
    return len(graphs)
