"""Times the matrix kernels against this machine's memory bandwidth.

python benchmarks/products.py [--instruction-set avx2]
"""

import argparse

import numpy as np
import openvino as ov
import openvino.opset15 as opset

from intel_spec.bench.limits import WORKING_SET, memory_reader
from intel_spec.decoding.policy.costs import seconds_of
from intel_spec.hardware.cpu import cpu_name, default_threads
from intel_spec.kernels.arithmetic import Matrix, WeightFormat
from intel_spec.kernels.library import load_library
from intel_spec.kernels.ops import Ops
from intel_spec.kernels.weights import pack

SHAPES = {  # rows, inputs
    "SmolLM2-135M up": (1536, 576),
    "SmolLM2-1.7B up": (8192, 2048),
    "SmolLM2-1.7B down": (2048, 8192),
    "Qwen3-8B query": (4096, 4096),
    "Qwen3-8B up": (12288, 4096),
    "Qwen3-8B down": (4096, 12288),
}
TOKENS = (1, 2, 4, 8, 16, 192)


def compile_products(ops: Ops, bits: int, rows: int, inputs: int) -> tuple[ov.InferRequest, int]:
    """Copies of one product that fill the working set, and their size in bytes."""
    group = inputs if bits == 8 else 64 if inputs % 128 else 128
    weights = np.random.default_rng(0).integers(0, 256, rows * inputs * bits // 8, np.uint8)
    scales = np.ones((rows, inputs // group), np.float16)
    matrix = Matrix(
        WeightFormat.of(bits, inputs, group), False, weights, scales, scales.astype("i2")
    )
    source = opset.parameter([-1, inputs], ov.Type.f32)
    copies = pack(ops.library, [[matrix]] * (WORKING_SET // weights.nbytes))
    outputs = [ops.linear(source.output(0), [matrix], each).output(0) for each in copies]
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": default_threads()}
    compiled = ov.Core().compile_model(ov.Model(outputs, [source]), "CPU", config)
    return compiled.create_infer_request(), sum(each.nbytes for each in copies)


def time_products(request: ov.InferRequest, tokens: int, inputs: int) -> float:
    values = np.random.default_rng(0).normal(size=(tokens, inputs)).astype(np.float32)
    request.set_input_tensor(ov.Tensor(values))
    request.infer(share_outputs=True)
    return min(seconds_of(lambda: request.infer(share_outputs=True)) for _ in range(3))


def main() -> None:
    library, parser = load_library(), argparse.ArgumentParser(description=__doc__)
    sets = library.instruction_sets
    parser.add_argument("--instruction-set", choices=sets, default=sets[0])
    ops = Ops(library, parser.parse_args().instruction_set)
    read = memory_reader(default_threads())
    print(f"{cpu_name()}, {default_threads()} threads, {ops.instruction_set}\n")
    columns = " | ".join(map(str, TOKENS[1:]))
    print(f"| Matrix | Bits | GB/s | Of the bandwidth | Time against 1 token: {columns} |")
    print("|---" * (3 + len(TOKENS)) + "|")
    for bits in 8, 4:
        for name, (rows, inputs) in SHAPES.items():
            request, size = compile_products(ops, bits, rows, inputs)
            bandwidth = max(read() for _ in range(5))
            one, *more = (time_products(request, tokens, inputs) for tokens in TOKENS)
            print(
                f"| {name} | {bits} | {size / one / 1e9:.1f} | {size / one / bandwidth:.0%} | "
                + " | ".join(f"{each / one:.2f}" for each in more),
                "|",
            )


if __name__ == "__main__":
    main()
