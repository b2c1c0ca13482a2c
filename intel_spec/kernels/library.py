"""Loads the OpenVINO extension, which serves the models that the executor does not."""

import functools
from pathlib import Path

import openvino as ov
from openvino.utils.node_factory import NodeFactory

from intel_spec.kernels.arithmetic import Arithmetic
from intel_spec.kernels.builds import NotCoveredError, find_build, open_build


class Library(Arithmetic):
    """The OpenVINO extension, with the factory of its nodes."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.nodes = NodeFactory()
        self.nodes.add_extension(path)


@functools.cache
def load_library() -> Library:
    built, installed = find_build()[1].get("openvino"), ov.get_version().split("-")[0]
    if not built:
        raise NotCoveredError(
            "MinGW built them, which cannot extend OpenVINO; "
            "install intel-spec again with Visual Studio's build tools"
        )
    if built != installed:
        raise NotCoveredError(
            f"they were built for OpenVINO {built}, and {installed} is installed; "
            f"install openvino=={built}"
        )
    return open_build("library", Library)
