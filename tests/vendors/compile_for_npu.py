"""Runs on Windows, and compiles with the NPU runner's own options for a chip that is absent.

Its arguments are a platform, and then folders. It prints a line for each that the compiler accepts.
"""

import contextlib
import sys
from pathlib import Path

from intel_spec.engines.openvino import npu
from intel_spec.hardware.devices import Device
from intel_spec.models.storage.bundle import open_bundle
from intel_spec.routing.info import read_info
from intel_spec.routing.options import LoadOptions
from intel_spec.routing.route import Route

platform, *names = sys.argv[1:]
ABSENT = {"NPU_COMPILER_TYPE": "PLUGIN", "NPU_PLATFORM": platform, "NPU_DEFER_WEIGHTS_LOAD": True}
compile_model = npu.compile_model


class Compiled(Exception):
    """A request would need the chip."""


def compile_alone(core, model, device, ours, users):
    core.set_property("NPU", ABSENT)
    uncached = {name: value for name, value in ours.items() if name != "CACHE_DIR"}
    compile_model(core, model, device, uncached, users | ABSENT | {"NPUW_DEVICES": "NPU"})
    raise Compiled


npu.compile_model = compile_alone
for name in names:
    bundle = open_bundle(Path(name))
    for folder in filter(None, (bundle.target, bundle.draft)):
        drafts, context = folder is bundle.draft, folder.record["shapes"]["max_context"]
        options = LoadOptions(device="npu", max_context=context)
        route = Route(read_info(folder), Device("npu", None, platform), "openvino", options, drafts)
        with contextlib.suppress(Compiled):
            npu.load_npu(route, folder.read_output_ids() if drafts else None)
        print("accepted", folder.path.name, flush=True)
