"""SDAR, which is Qwen3 trained for block diffusion."""

from collections.abc import Callable
from dataclasses import replace

from intel_spec.kernels.arithmetic import KEPT_TOKENS
from intel_spec.models.families import qwen
from intel_spec.models.families.config import Config
from intel_spec.models.layers.description import Description, Diffusion


def sdar(config: Config) -> Description:
    return _with_blocks(qwen.qwen3, config)


def sdar_moe(config: Config) -> Description:
    return _with_blocks(qwen.qwen3_moe, config)


BOTH = sdar, sdar_moe


def _with_blocks(family: Callable[[Config], Description], config: Config) -> Description:
    config.ignore("debug|ep_size|fuse_cross_entropy|micro_forward|skip_checkpoint|use_deepep")
    config.only("use_sliding_window", False)
    model, size = family(config), config.size("block_size", 4)
    if KEPT_TOKENS % size:
        raise config.unknown("block_size")
    mask = config.size("mask_token_id", 151_669, most=model.vocabulary - 1)
    return replace(model, diffusion=Diffusion(size, mask))
