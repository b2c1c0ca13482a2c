"""Refuses a config whose counts no model has, before anything loops over them or allocates them."""

import re
from pathlib import Path
from typing import Any

from intel_spec.errors import ModelError

_LIMITS = {
    re.compile(r"(n|num)_(\w+_)?layers?|(en|de)coder_layers"): 1 << 12,
    re.compile(r"\w+_(heads?|experts)|\w*head_dim"): 1 << 16,
    re.compile(r"\w*(vocab|hidden|intermediate)_size|n_embd|d_model"): 1 << 24,
}


def check_counts(config: dict[str, Any], file: Path) -> None:
    for name, value in config.items():
        if isinstance(value, dict):
            check_counts(value, file)
        for pattern, most in _LIMITS.items():
            if isinstance(value, int) and value > most and pattern.fullmatch(name[:100]):
                raise ModelError(
                    f"{file} sets {name[:100]} over the limit of {most:,}. "
                    "Correct it, or download the model again."
                )
