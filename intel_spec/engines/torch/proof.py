"""Proves, without the device or the weights, that each planned shape compiles as static graphs."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from intel_spec.engines.torch.compiling import Compiler
from intel_spec.engines.torch.passes import Passes
from intel_spec.engines.torch.runner import StaticRunner
from intel_spec.engines.torch.shapes import ShapePlan
from intel_spec.engines.torch.step import Step
from intel_spec.errors import ModelError, summarize
from intel_spec.models.storage.bundle import ModelFolder


def count_static_graphs(folder: ModelFolder, plan: ShapePlan, trusted: bool) -> int:
    graphs = []

    def keep(graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        """Capturing is the proof, so the graph is never run."""
        graphs.append(graph)
        examples = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]
        shapes = [(each.shape, each.dtype) for each in examples]
        return lambda *_: [torch.zeros(shape, dtype=dtype) for shape, dtype in shapes]

    try:
        model = _hollow_model(folder, trusted)
        step, compiler = Step(model, plan), Compiler(backend=keep)
        step.compile_regions(compiler)
        StaticRunner(Passes(step, compiler), model.config.vocab_size).warm_up()
    except Exception as error:  # dynamo has many errors, and the model's code any
        raise ModelError(
            f"The {folder.model_type} model does not capture as a static graph "
            f"({summarize(error)}). Use a dense decoder such as Llama, Qwen or Mistral."
        ) from error
    return len(graphs)


def _hollow_model(folder: ModelFolder, trusted: bool) -> Any:
    """Each tensor is one zero, broadcast. Some models cannot run on the meta device itself."""
    config = AutoConfig.from_pretrained(folder.path, trust_remote_code=trusted)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=trusted).eval()
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _zeros_like(buffer))
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(_zeros_like(weight), requires_grad=False))
    return model


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
