"""Marks that run a test once for each instruction set, and skip aloud those that cannot run."""

import pytest

from intel_spec.kernels.arithmetic import INSTRUCTION_SETS
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.library import load_library


def _case(name):
    try:
        is_missing = not load_library().supports(name.encode())
        reason = f"this CPU or compiler lacks {name}"
    except NotCoveredError as error:
        is_missing, reason = True, f"no native kernels: {error}"
    return pytest.param(name, marks=pytest.mark.skipif(is_missing, reason=reason))


_VECTOR_SETS = [_case(name) for name in INSTRUCTION_SETS]
each_vector_set = pytest.mark.parametrize("instruction_set", _VECTOR_SETS)
each_instruction_set = pytest.mark.parametrize("instruction_set", ["reference", *_VECTOR_SETS])
