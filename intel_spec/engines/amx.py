"""On a Xeon with AMX, times our tiles and our AVX-512 once for each model. Both are exact."""

from dataclasses import replace

from intel_spec.engines.dispatch import load_runner
from intel_spec.engines.tuning import answer_seconds, read_verdict, save_verdict, verdict_file
from intel_spec.errors import IntelSpecError
from intel_spec.hardware import cpu
from intel_spec.kernels.builds import NotCoveredError
from intel_spec.kernels.executor import load_executor
from intel_spec.progress import stage
from intel_spec.routing.route import Route


def choose_on_amx(route: Route) -> Route:
    """Names the instruction set of the native kernels."""
    folder, is_native = route.folder, any(row.kernels == "native" for row in route.engines)
    if "amx" not in cpu.cpu_features() or not is_native or folder.is_encoder_decoder:
        return route
    try:
        candidates = load_executor().instruction_sets[:2]
    except NotCoveredError:
        return route
    file = verdict_file(folder).with_suffix(f".{'+'.join(candidates)}")
    if (winner := read_verdict(file)) in candidates:
        return replace(route, instruction_set=winner)

    def seconds(name: str) -> float:
        trial = replace(route, instruction_set=name).with_options(kernels="native")
        return answer_seconds(load_runner(trial)[0])

    try:
        with stage(f"Timing the kernels for {folder.path}, once"):
            winner = min(candidates, key=seconds)
    except IntelSpecError:  # they do not cover the model, and its loading will say why
        return route
    save_verdict(file, winner)
    return replace(route, instruction_set=winner)
