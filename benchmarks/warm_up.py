"""Times loading and compiling every static shape of a deep model, with an empty cache.

python benchmarks/warm_up.py [--device cpu] [--layers 24] [--max-context 512]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--max-context", type=int, default=512)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder, "inductor"))
        os.environ["INTEL_SPEC_CACHE"] = folder
        from intel_spec import Session  # isort: skip (it must come before torch)
        from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 512, "intermediate_size": 1408, "vocab_size": 49152}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
        config = LlamaConfig(num_hidden_layers=arguments.layers, **sizes, **heads)
        LlamaForCausalLM(config).save_pretrained(model := Path(folder, "model"))
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(model)

        started = time.perf_counter()
        session = Session(
            model,
            device=arguments.device,
            backend="torch",
            max_context=arguments.max_context,
            torch_config={"compile": True},
        )
        session.warm_up()
        print(f"Warm-up: {time.perf_counter() - started:.0f} s")
        plain = {"max_new_tokens": 128, "min_new_tokens": 128, "speculate": False}
        rates = [session.generate([1], **plain).stats.tokens_per_second for _ in range(5)]
        print(f"Plain decoding: {sorted(rates)[2]:.1f} tokens a second")


if __name__ == "__main__":
    main()
