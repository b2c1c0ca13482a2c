"""What routing may know of a machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from intel_spec.errors import UsageError
from intel_spec.hardware.devices import (
    ABSENT_CURES,
    Device,
    find_cpu,
    find_openvino_devices,
    find_torch_devices,
    has_openvino,
)
from intel_spec.hardware.profiles import OPENVINO, TORCH, backends_of
from intel_spec.routing.options import LoadOptions, parse_device


@dataclass(frozen=True)
class Machine:
    """A machine's devices. They are listed on demand, since importing torch takes seconds."""

    cpu: Device
    has_openvino: bool
    openvino_devices: Callable[[], Sequence[Device]]
    torch_devices: Callable[[], Sequence[Device]]

    @classmethod
    def here(cls) -> "Machine":
        return cls(find_cpu(), has_openvino(), find_openvino_devices, find_torch_devices)

    def devices(self, backends: Sequence[str]) -> list[Device]:
        of_torch = self.torch_devices() if TORCH in backends else ()
        return [self.cpu, *self.openvino_devices(), *of_torch]

    def require(self, options: LoadOptions) -> Device:
        """Gives the device that the options name."""
        kind, index = parse_device(options.device)
        if kind == "npu" and "NPU" not in options.ov_config.get("NPUW_DEVICES", "NPU"):
            return Device("npu", None, f"NPUW on {options.ov_config['NPUW_DEVICES']}")
        for device in [self.cpu] if kind == "cpu" else self.devices(backends_of(kind)):
            if device.kind == kind and index in (None, device.index or 0):
                return device
        present = ", ".join(device.label for device in self.devices([OPENVINO, TORCH]))
        cure = ABSENT_CURES.get(kind) if kind not in present else None
        raise UsageError(
            f"There is no {options.device} here, only {present}. {cure or 'Choose one of those.'}"
        )
