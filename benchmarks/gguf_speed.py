"""Times one GGUF file here, on llama.cpp and on ik_llama.cpp, interleaved in one run.

python benchmarks/gguf_speed.py --prompts PROMPTS.jsonl TARGET [DRAFT] \
    --llama-cpp SERVER TARGET [DRAFT...] --ik-llama-cpp SERVER TARGET [DRAFT...]
"""

import argparse
from pathlib import Path

from common import add_prompt_arguments, read_prompts
from engines import IntelSpec, Setting
from peers import add_peer_arguments, add_trial_arguments, choose_settings, llama_settings
from workers import running

from intel_spec.bench.runs import interleave
from intel_spec.bench.summary import ALL, format_table, summarize_runs
from intel_spec.hardware.cpu import cpu_name, default_threads
from intel_spec.models.sources import find_source

OURS, OUR_PLAIN = "intel-spec", "intel-spec, plain"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path, nargs="?")
    add_prompt_arguments(parser)
    parser.add_argument("--threads", type=int, default=default_threads())
    add_peer_arguments(parser)
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    folder = find_source(arguments.target).folder.path
    prompts, warm_up = read_prompts(folder, arguments.prompts, arguments.per_kind)
    ours = IntelSpec(arguments.target, arguments.threads, arguments.draft)
    settings = {OUR_PLAIN: Setting(ours, {"speculate": False})}
    if arguments.draft:
        settings[OURS] = Setting(ours)
    settings |= choose_settings(llama_settings(arguments), arguments, folder)
    with running(settings) as (modes, _):
        runs = interleave(modes, prompts, arguments.max_new_tokens, warm_up)
    print(f"\n{cpu_name()}, {arguments.threads} threads\n")
    print(format_table(summarize_runs(prompts, runs, OUR_PLAIN)[ALL], arguments.target.stem))


if __name__ == "__main__":
    main()
