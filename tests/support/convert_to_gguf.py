"""Runs llama.cpp's converter once for each line of standard input, which holds its arguments.

It brings a gguf package of its own, and so needs its own process.
"""

import json
import sys

sys.path[:0] = sys.argv[1], f"{sys.argv[1]}/gguf-py"

import convert_hf_to_gguf  # noqa: E402
from conversion.base import ModelBase, TextModel  # noqa: E402

prepare, load = TextModel.prepare_metadata, ModelBase.load_hparams


def as_written(folder, *arguments, **options):
    """A newer transformers than the converter's would rename these models' layers."""
    config = json.loads((folder / "config.json").read_text())
    is_renamed = config["model_type"] in ("qwen4_exp_text", "nemotron_h")
    return config if is_renamed else load(folder, *arguments, **options)


def with_any_tokenizer(self, vocab_only):
    """It knows only real tokenizers, and the tiny models have one of bytes."""
    if self.hparams["vocab_size"] < 1000:
        self.set_vocab, self.get_vocab_base_pre = self._set_vocab_gpt2, lambda _: "gpt-2"
    prepare(self, vocab_only)


TextModel.prepare_metadata, ModelBase.load_hparams = with_any_tokenizer, staticmethod(as_written)
for line in sys.stdin:
    sys.argv[1:] = json.loads(line)
    convert_hf_to_gguf.main()
