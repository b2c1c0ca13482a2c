"""Says before a model moves to a card whether it will fit there."""

from typing import Any

import torch

from intel_spec.engines.torch.checkpoints import cached_values_per_token
from intel_spec.engines.torch.extras import packed_linears
from intel_spec.engines.torch.shapes import ShapePlan
from intel_spec.errors import UsageError
from intel_spec.hardware.devices import Device

_PACKED_SHARES = {"int4": 0.28, "fp8": 0.5}  # of a matrix's bytes in bf16, with its scales


class TooLargeError(UsageError):
    """A model that does not fit its card."""


def check_fits(model: Any, plan: ShapePlan, device: Device, weight_format: str, ranks: int) -> None:
    """Takes this rank's share, before any of it is quantized."""
    linears = packed_linears(model)
    saved = sum(each.weight.nbytes for each in linears) * (1 - _PACKED_SHARES.get(weight_format, 1))
    values = cached_values_per_token(model.config) // ranks * plan.stride * plan.batches[-1]
    needed = model.get_memory_footprint() - saved + values * model.dtype.itemsize
    if needed > (free := _free_bytes(device)):
        raise TooLargeError(
            f"The model and its cache need {needed / 1e9:.1f} GB on {device.label}, which has at "
            f"most {free / 1e9:.1f} GB free. Spread it over more cards with tensor_parallel, or "
            "lower max_context or max_batch. An export needs --no-report for such a model."
        )


def _free_bytes(device: Device) -> int:
    module = torch.get_device_module(device.kind)
    if device.kind == "xpu":
        module.empty_cache()  # or what an earlier model has freed would count as taken
    try:
        return int(module.mem_get_info(device.index)[0])
    except RuntimeError:
        if device.kind != "xpu":
            raise
    # Integrated graphics, and cards under some drivers, cannot tell what other processes hold.
    total = module.get_device_properties(device.index).total_memory
    return int(total - module.memory_reserved(device.index))
