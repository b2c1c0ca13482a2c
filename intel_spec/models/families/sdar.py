"""SDAR, which is Qwen3 trained for block diffusion."""

from collections.abc import Callable
from dataclasses import replace

from intel_spec.models.families import qwen
from intel_spec.models.families.config import Config
from intel_spec.models.layers.description import Description, Diffusion

_MOST_BLOCK = 64  # which every size must divide, as prefixes are kept on disk in such pieces


def sdar(config: Config) -> Description:
    return _with_blocks(qwen.qwen3, config)


def sdar_moe(config: Config) -> Description:
    return _with_blocks(qwen.qwen3_moe, config)


def _with_blocks(family: Callable[[Config], Description], config: Config) -> Description:
    config.ignore("debug|ep_size|fuse_cross_entropy|micro_forward|skip_checkpoint|use_deepep")
    config.only("use_sliding_window", False)
    model, size = family(config), config.size("block_size", 4)
    if _MOST_BLOCK % size:
        raise config.unknown("block_size")
    mask = config.size("mask_token_id", 151_669, most=model.vocabulary - 1)
    return replace(model, diffusion=Diffusion(size, mask))
