"""Runs llama.cpp's converter once for each line of standard input, which holds its arguments.

It brings a gguf package of its own, and so needs its own process.
"""

import json
import sys

sys.path[:0] = sys.argv[1], f"{sys.argv[1]}/gguf-py"

import convert_hf_to_gguf  # noqa: E402
from conversion.base import TextModel  # noqa: E402

prepare = TextModel.prepare_metadata


def with_any_tokenizer(self, vocab_only):
    """It knows only real tokenizers, and the tiny models have one of bytes."""
    if self.hparams["vocab_size"] < 1000:
        self.set_vocab, self.get_vocab_base_pre = self._set_vocab_gpt2, lambda _: "gpt-2"
    prepare(self, vocab_only)


TextModel.prepare_metadata = with_any_tokenizer
for line in sys.stdin:
    sys.argv[1:] = json.loads(line)
    convert_hf_to_gguf.main()
