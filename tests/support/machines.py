"""Made-up machines, for routing."""

from intel_spec.hardware.devices import Device
from intel_spec.routing.machine import Machine

CPU, NPU, HPU = (Device(kind, None, kind) for kind in ("cpu", "npu", "hpu"))
ARC, UHD = Device("gpu", 1, "Arc"), Device("gpu", 0, "UHD", is_fast=False)
XPU = Device("xpu", 0, "Arc")


def machine_with(*present, has_openvino=True):
    of_torch = [each for each in present if each in (HPU, XPU)]
    of_openvino = [each for each in present if each not in of_torch]
    return Machine(CPU, has_openvino, lambda: of_openvino, lambda: of_torch)
