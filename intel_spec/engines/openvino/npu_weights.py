"""Spots the graphs that the NPU cannot run. On some, its compiler aborts the whole process."""

import re

from intel_spec.models.storage.bundle import ModelFolder

# NNCF stores asymmetric INT4 as u4, symmetric as i4, and groups as [rows, groups, size].
_FATAL = {
    "asymmetric INT4 groups": re.compile(rb'element_type="u4" shape="\d+, ?(?!1,)\d+, ?\d+"'),
    "INT4 groups as wide as a whole row": re.compile(rb'element_type="i4" shape="\d+, ?1, ?\d+"'),
}


def npu_objection(folder: ModelFolder) -> str | None:
    graph = folder.graph.read_bytes() if folder.graph.is_file() else b""
    if b"cache_params" in graph and b'name="position_ids"' not in graph:
        return (
            f"{folder.path} is a recurrent model without positions, by which the NPU tells one "
            "prompt from the next. Export its checkpoint with --device npu."
        )
    for weights, pattern in _FATAL.items():
        if pattern.search(graph):
            return (
                f"{folder.path} has {weights}, which abort the NPU's compiler. Export it with "
                "--device npu and no other quantization flags, or use a ready -int4-cw-ov model."
            )
    return None
