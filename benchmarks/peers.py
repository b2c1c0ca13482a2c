"""Each peer's settings, and the short trial that finds its best."""

import argparse
import functools
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from common import read_prompts
from engines import Assisted, GenAI, LlamaCpp, OptimumIntel, Setting
from workers import Worker

from intel_spec.bench.prompts import Prompt
from intel_spec.bench.runs import interleave
from intel_spec.bench.summary import total_of
from intel_spec.models.storage.bundle import open_bundle

_TRIAL_TOKENS = 40
_LLAMA_DRAFTS = (
    "--spec-type draft-simple --spec-draft-n-max 3",
    "--spec-type draft-simple --spec-draft-n-max 3 -fa off",
    "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.5",
)
# ngram-mod is left out, since its table carries one prompt into the next.
_LLAMA_NGRAMS = (
    "--spec-type ngram-simple",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7",
)
_IK_DRAFTS = (
    "--spec-type draft:n_max=2,p_min=0.0",
    "--spec-type draft:n_max=3,p_min=0.0",
    *(f"--spec-type draft:n_max={most},p_min=0.0 -fa off" for most in (2, 3, 5)),
    "--spec-type draft:n_max=7,p_min=0.5",
    "--spec-type ngram-simple:n_max=7,ngram_size_n=4 --spec-type draft:n_max=3,p_min=0.0",
)


def add_peer_arguments(parser: argparse.ArgumentParser) -> None:
    for name in "--llama-cpp", "--ik-llama-cpp":
        text = "its llama-server, the target as GGUF, and any drafts"
        parser.add_argument(name, nargs="+", type=Path, metavar="PATH", help=text)


def add_trial_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--settings", type=Path, help="a JSON file that keeps each trial's winner")
    parser.add_argument("--skip", nargs="+", default=[], metavar="MODE")


def bundle_settings(arguments: argparse.Namespace) -> dict[str, list[Setting]]:
    import openvino as ov

    bundle, threads = arguments.bundle, arguments.threads
    # With f32, OpenVINO quantizes the activations where it can, which may beat bf16.
    usual = ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    precisions = dict.fromkeys([usual, "f32"])

    def genai(method: str, *choices: dict[str, Any]) -> list[Setting]:
        engines = (GenAI(bundle, threads, precision, method) for precision in precisions)
        return [Setting(*pair) for pair in itertools.product(engines, choices)]

    lengths = [{"num_assistant_tokens": length} for length in (3, 5, 7)]
    manifest = open_bundle(bundle).manifest
    sources = [manifest[role]["source"] for role in ("target", "draft")]
    dtype = "bfloat16" if usual == "bf16" else "float32"
    return {
        "GenAI": genai("plain", {}),
        "GenAI, draft": genai("draft", *lengths, {"assistant_confidence_threshold": 0.4}),
        "GenAI, lookup": genai("lookup", *(each | {"max_ngram_size": 3} for each in lengths[:2])),
        "optimum-intel": [Setting(OptimumIntel(bundle, threads, each)) for each in precisions],
        "transformers, draft": [Setting(Assisted(*sources, threads, dtype))],
    }


def llama_settings(arguments: argparse.Namespace) -> dict[str, list[Setting]]:
    modes, threads = {}, arguments.threads

    def llama(paths: list[Path], *choices: str, drafts: bool = False) -> list[Setting]:
        server, target, *files = paths
        endings = [("-md", str(file)) for file in files] if drafts else [()]
        flags = ((*choice.split(), *ending) for ending in endings for choice in choices)
        return [Setting(LlamaCpp(server, target, threads, each)) for each in flags]

    if paths := arguments.llama_cpp:
        modes["llama.cpp"] = llama(paths, "-fa on", "-fa off")
        modes["llama.cpp, draft"] = llama(paths, *_LLAMA_DRAFTS, drafts=True)
        modes["llama.cpp, n-gram"] = llama(paths, *_LLAMA_NGRAMS)
    if paths := arguments.ik_llama_cpp:  # -rtr repacks its weights at load
        modes["ik_llama.cpp"] = llama(paths, "-rtr", "-rtr -fa off", "")
        modes["ik_llama.cpp, draft"] = llama(paths, *(f"-rtr {e}" for e in _IK_DRAFTS), drafts=True)
    return modes


def choose_settings(
    modes: dict[str, list[Setting]], arguments: argparse.Namespace, folder: Path
) -> dict[str, Setting]:
    """The folder has the target's tokenizer."""
    file, chosen = arguments.settings, {}
    trial, warm_up = read_prompts(folder, None, 1)
    winners = json.loads(file.read_text(encoding="utf-8")) if file and file.exists() else {}
    for name, candidates in modes.items():
        if not candidates or name in arguments.skip:
            continue
        known = [each for each in candidates if str(each) == winners.get(name)]
        chosen[name] = best_setting(known or candidates, trial, warm_up)
        winners[name] = str(chosen[name])
        print(f"{name}: {chosen[name]}", flush=True)
        if file:
            file.write_text(json.dumps(winners, indent=1), encoding="utf-8")
    return chosen


def best_setting(settings: list[Setting], prompts: list[Prompt], warm_up: list[int]) -> Setting:
    if len(settings) == 1:
        return settings[0]
    speeds = []
    for engine, group in itertools.groupby(settings, lambda setting: setting.engine):
        worker = Worker(engine)
        modes = {str(each): functools.partial(worker.decode, **each.options) for each in group}
        for name, runs in interleave(modes, prompts, _TRIAL_TOKENS, warm_up).items():
            speeds.append(total_of(runs).tokens_per_second)
            print(f"{speeds[-1]:5.1f} tokens/s in a trial of {name}", file=sys.stderr)
        worker.close()
    return settings[speeds.index(max(speeds))]
