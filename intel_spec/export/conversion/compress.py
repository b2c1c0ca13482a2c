"""Compresses a graph's weights: by our own rounding, or through NNCF where there is text."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from intel_spec.errors import ModelError, summarize
from intel_spec.export.base.quantization import Quantization, describe
from intel_spec.models.readers.ir import KEPT_SUFFIX
from intel_spec.models.storage.bundle import ENCODER_GRAPH, ModelFolder

if TYPE_CHECKING:
    from intel_spec.export.rounding.graph import Guide


def compress(folder: Path, quantization: Quantization, calibration: Sequence[list[int]]) -> None:
    """Replaces the folder's float IRs with compressed ones."""
    import openvino as ov

    compressed = folder / "compressed.xml"
    for graph in ModelFolder(folder).graphs:
        # An encoder is bound by arithmetic, so INT4 would only cost it accuracy.
        chosen = Quantization("int8") if graph.name == ENCODER_GRAPH else quantization
        save_compressed(ov.Core().read_model(graph), compressed, chosen, calibration)
        gc.collect()  # Windows cannot replace a file that is still mapped
        compressed.with_suffix(".bin").replace(graph.with_suffix(".bin"))
        compressed.replace(graph)


def save_compressed(
    model: Any,
    destination: Path,
    quantization: Quantization,
    calibration: Sequence[list[int]],
    guide: "Guide | None" = None,
) -> None:
    """The model is of no use afterwards."""
    import openvino as ov

    from intel_spec.export.rounding.graph import Guide, rounded

    if calibration:
        calibrated = _calibrate(model, quantization, calibration)
        ov.save_model(calibrated, destination, compress_to_fp16=False)
        return
    with rounded(model, quantization, guide or Guide()):
        ov.save_model(model, destination, compress_to_fp16=False)


def _calibrate(model: Any, quantization: Quantization, calibration: Sequence[list[int]]) -> Any:
    import nncf

    dataset = nncf.Dataset([model_inputs(tokens, model) for tokens in calibration])
    method = _smooth_quant if quantization.weight_format == "w8a8" else _compress_weights
    try:
        return method(model, quantization, dataset=dataset, subset_size=len(calibration))
    except (
        nncf.ValidationError,
        nncf.InvalidGroupSizeError,
        nncf.ParameterNotSupportedError,
    ) as error:
        raise ModelError(
            f"NNCF cannot compress to {describe(quantization)}: {summarize(error)}. "
            "Change the quantization flags."
        ) from error


def _compress_weights(model: Any, quantization: Quantization, **data: Any) -> Any:
    import nncf

    mode = f"{quantization.weight_format}_{'sym' if quantization.sym else 'asym'}"
    names = ("group_size", "ratio", "all_layers", "awq", "scale_estimation", "gptq")
    options = {name: getattr(quantization, name) for name in names}
    if kept := _kept(model):
        options["ignored_scope"] = nncf.IgnoredScope(names=kept)
    return nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options, **data)


def _smooth_quant(model: Any, quantization: Quantization, dataset: Any, subset_size: int) -> Any:
    import nncf

    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
    if quantization.smooth_quant_alpha is not None:
        advanced.smooth_quant_alphas.matmul = quantization.smooth_quant_alpha
    return nncf.quantize(
        model,
        dataset,
        subset_size=subset_size,
        model_type=nncf.ModelType.TRANSFORMER,
        # Quantizers around attention would stop its rewrite to pages.
        ignored_scope=nncf.IgnoredScope(
            _kept(model), types=["ScaledDotProductAttention"], validate=False
        ),
        advanced_parameters=advanced,
    )


def _kept(model: Any) -> list[str]:
    names = (node.get_friendly_name() for node in model.get_ops())
    return [name for name in names if name.endswith(KEPT_SUFFIX)]


def model_inputs(tokens: list[int], model: Any) -> dict[str, Any]:
    from intel_spec.engines.openvino.stateful import stateful_inputs

    return stateful_inputs(model, tokens, [(n, n, n) for n in range(len(tokens))])
