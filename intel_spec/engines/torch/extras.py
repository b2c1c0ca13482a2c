"""Optional libraries: torchao's INT4 on XPU, and IPEX."""

import importlib.metadata
from typing import Any

import torch

from intel_spec.errors import UsageError

_GROUP_SIZES = (128, 64, 32)


def packed_linears(model: Any) -> set[torch.nn.Linear]:
    """Gives those that quantization packs, which are all but the output head."""
    head = set(model.get_output_embeddings().modules())
    return {each for each in model.modules() if isinstance(each, torch.nn.Linear)} - head


def quantize_int4(model: Any, device: torch.device) -> None:
    """Moves each matrix from the host to the XPU and packs it there. The head stays as it is."""
    try:
        from torchao.quantization import Int4WeightOnlyConfig, quantize_
    except ImportError:
        raise UsageError("INT4 on XPU needs torchao. Install the xpu extra, or use bf16.") from None
    linears = packed_linears(model)
    fitting = [
        size for size in _GROUP_SIZES if all(each.in_features % size == 0 for each in linears)
    ]
    if not linears or not fitting:
        raise UsageError(f"torchao has no INT4 form for {type(model).__name__}'s layers. Use bf16.")
    # torchao's own settings for inductor would tune every kernel of the process, in every shape.
    config = Int4WeightOnlyConfig(
        group_size=fitting[0], int4_packing_format="plain_int32", set_inductor_config=False
    )
    quantize_(model, config, filter_fn=lambda module, _: module in linears, device=device)


def optimize_with_ipex(model: Any) -> Any:
    """Not ipex.llm.optimize, which would replace attention and with it our cache."""
    try:
        version = importlib.metadata.version("intel-extension-for-pytorch")
    except importlib.metadata.PackageNotFoundError:
        raise UsageError("IPEX is not installed. Install the ipex extra, or drop ipex.") from None
    # Checked first, because on a mismatch its import ends the process.
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise UsageError(
            f"IPEX {version} does not fit torch {torch.__version__}. Install the ipex extra."
        )
    import intel_extension_for_pytorch as ipex

    return ipex.optimize(model, dtype=model.dtype, inplace=True)
