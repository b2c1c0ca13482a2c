"""List this machine's devices, and say which would be used."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a bundle to choose for")


def run(arguments: argparse.Namespace) -> None:
    from intel_spec.hardware import cpu
    from intel_spec.hardware.devices import find_devices, has_openvino
    from intel_spec.models.sources import find_source
    from intel_spec.routing.choice import route
    from intel_spec.routing.info import ModelInfo, read_info
    from intel_spec.routing.machine import Machine
    from intel_spec.routing.options import LoadOptions

    source = find_source(arguments.model, needs="header") if arguments.model else None
    target, draft = source.open_folders() if source else (None, None)
    for device in find_devices():
        print(f"{device.label:7}{device.name}")
        if device.kind == "cpu":
            nodes = ", ".join(map(str, cpu.numa_nodes())) or "unknown"
            print(f"{'':7}features: {', '.join(cpu.cpu_features()) or 'none of note'}")
            threads = cpu.default_threads() if cpu.chooses_threads() else "as OpenVINO chooses"
            print(f"{'':7}threads: {threads}; NUMA nodes: {nodes}")
            print(
                f"{'':7}native kernels: {_native_kernels() if has_openvino() else 'need OpenVINO'}"
            )
    info = read_info(target) if target else ModelInfo()
    chosen = route(info, LoadOptions(), Machine.here(), read_info(draft) if draft else None)
    subject = arguments.model or "a checkpoint"
    label = chosen.device.label
    condition = "" if label == "cpu" else ", if it passes a check against the CPU"
    print(f"For {subject}, auto picks {label} with the {chosen.backend} backend{condition}.")


def _native_kernels() -> str:
    from intel_spec.kernels.builds import NotCoveredError
    from intel_spec.kernels.executor import load_executor

    try:
        return ", ".join(load_executor().instruction_sets)
    except NotCoveredError as reason:
        return f"none, as {reason}"
