"""Times a step of each kind of head, on random weights of the usual shapes, and the target's check.

python benchmarks/random_model.py qwen3-4b CHECKPOINT
intel-spec export -m CHECKPOINT --weight-format int4 --no-report BUNDLE
python benchmarks/heads.py BUNDLE
"""

import argparse
import functools
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from families import print_checks
from safetensors.torch import save_file

from intel_spec import Session
from intel_spec.bench.limits import memory_reader, step_bytes
from intel_spec.decoding.head_runner import Rows
from intel_spec.engines.executor.head import ExecutorHead
from intel_spec.hardware.cpu import default_threads
from intel_spec.models.families import describe
from intel_spec.models.heads import describe_head
from intel_spec.models.readers.safetensors import tensor_shapes
from intel_spec.models.storage.bundle import Json, ModelFolder

CONTEXT, ACCEPTED, TURNS = 100, 3, 41


def head_configs(target: Json) -> dict[str, Json]:
    def layers(depth: int) -> Json:
        return {"transformer_layer_config": target | {"num_hidden_layers": depth}}

    block = layers(5) | {"aux_hidden_state_layer_ids": [2, 10, 18, 26, 34], "mask_token_id": 0}
    return {
        "eagle3": layers(1) | {"draft_vocab_size": 32_000},
        "mtp": layers(1),
        "dflash": block | {"block_size": 16},
        "dspark": block | {"block_size": 7},
    }


def save_head(folder: Path, config: Json, target: Json) -> None:
    head = describe_head(config, describe(target))
    tensors = {n: (0.01 * torch.randn(shape)).half() for n, shape in tensor_shapes(head).items()}
    save_file(tensors | {"d2t": torch.zeros(head.output.rows).long()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


def print_steps(runner: ExecutorHead) -> None:
    """Each stage follows a plain read, which measures the bandwidth and empties the caches."""
    head, slot, read = runner.head, runner.open(), memory_reader(default_threads())
    scored, draw = int(head.manner == "chain"), np.random.default_rng(0).standard_normal

    def rows(place: int, count: int, width: int, scored: int = 1) -> Rows:
        return Rows(slot, place, place, [7] * count, draw((count, width), np.float32), scored)

    runner.run("read", [rows(0, CONTEXT, head.state_width, scored)])
    block = Rows(slot, CONTEXT, CONTEXT, [7, *head.masks], None, head.block_guesses)
    stages = {
        "read": rows(CONTEXT, ACCEPTED, head.state_width, scored),
        "step": block if head.masks else rows(CONTEXT, 1, head.carried_width),
    } | ({"follow": rows(CONTEXT, 1, head.width)} if head.follower else {})
    for stage, part in stages.items():
        run = functools.partial(runner.run, stage, [part])
        turns = [(max(read(), read())(run)) for _ in range(TURNS)]
        bandwidth, seconds = map(statistics.median, zip(*turns, strict=True))
        line = f"{head.kind}, {stage}: {1e3 * seconds:.1f} ms"
        if stage == "step" and not head.masks:
            size = step_bytes(runner.model, [head.digest.projection] if head.digest else [])
            share = f"{size / seconds / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
            line += f" for {size / 1e6:.0f} MB, which is {share}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    target = ModelFolder(parser.parse_args().bundle)
    for kind, config in head_configs(target.config).items():
        with tempfile.TemporaryDirectory() as folder:
            save_head(Path(folder), config | {"speculators_model_type": kind}, target.config)
            with Session(target.path, draft_model=folder) as session:
                pair = session.models.pair()
                print_steps(pair.draft.runner)
                if kind == "eagle3":
                    print_checks(pair.target.runner, list(range(100, 1100)))


if __name__ == "__main__":
    main()
