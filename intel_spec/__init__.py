"""Lossless speculative decoding for Intel hardware."""

import importlib
from typing import TYPE_CHECKING, Any

from intel_spec.environment import prepare_environment, require_full_install
from intel_spec.errors import IntelSpecError

prepare_environment()

if TYPE_CHECKING:
    from intel_spec.export.pipeline import export_bundle
    from intel_spec.modeling.causal_lm import SpeculativeModelForCausalLM
    from intel_spec.modeling.seq2seq_lm import SpeculativeModelForSeq2SeqLM
    from intel_spec.modeling.speech import SpeculativeModelForSpeechSeq2Seq
    from intel_spec.runtime.session import Session

__all__ = [
    "IntelSpecError",
    "Session",
    "SpeculativeModelForCausalLM",
    "SpeculativeModelForSeq2SeqLM",
    "SpeculativeModelForSpeechSeq2Seq",
    "export_bundle",
]

# The model classes import torch, which takes seconds that a Session should not pay.
_LAZY_NAMES = {
    "Session": "intel_spec.runtime.session",
    "SpeculativeModelForCausalLM": "intel_spec.modeling.causal_lm",
    "SpeculativeModelForSeq2SeqLM": "intel_spec.modeling.seq2seq_lm",
    "SpeculativeModelForSpeechSeq2Seq": "intel_spec.modeling.speech",
    "export_bundle": "intel_spec.export.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name.startswith("SpeculativeModel"):
        require_full_install(name)
    return getattr(importlib.import_module(_LAZY_NAMES[name]), name)
