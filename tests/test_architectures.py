"""Each supported architecture against transformers. `make test-gemma` adds Gemma 3."""

import pytest
import torch
import transformers

from intel_spec import SpeculativeModelForCausalLM
from support.checks import assert_accepted_and_rejected, idle_runner, logits_of, mean_kl, new_ids

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT = [40, 50, 60, 70, 80]
WINDOW = {"sliding_window": 8}
NATIVE = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "phi3", "gpt2", "opt", "gpt_neox")},
    "codegen": {},
    "gpt_bigcode": {},
    "mistral": WINDOW,
    "starcoder2": WINDOW,
}
if transformers.__version__.startswith("5.0."):  # the newest with which optimum-intel exports it
    NATIVE["gemma3_text"] = WINDOW | {"sliding_window_pattern": 2, "tie_word_embeddings": False}
STOCK = {"mixtral": {}}


@pytest.mark.parametrize(("model_type", "config"), (NATIVE | STOCK).items(), ids=[*NATIVE, *STOCK])
@torch.no_grad()
def test_an_architecture(library, checkpoint, exported, model_type, config):
    source, options = checkpoint(model_type, **config), {"max_new_tokens": 40}
    reference = transformers.AutoModelForCausalLM.from_pretrained(source)
    expected = reference.generate(torch.tensor([PROMPT]), **options)
    floats = exported(source, weight_format="fp32")
    integers = load(floats, load_in_8bit=True)
    draft = load(floats, quantization_config={"bits": 4}, compile=False).model_save_dir

    ids, stats = new_ids(load(floats, draft_model=draft), PROMPT, num_assistant_tokens=4, **options)
    assert PROMPT + ids == expected[0].tolist()
    assert_accepted_and_rejected(stats)

    assert integers.engine.bit_exact == (model_type in NATIVE), integers.engine.reason
    logits = logits_of(idle_runner(integers), PROMPT + ids)
    assert mean_kl(reference(expected).logits[0].numpy(), logits) < 0.01
    if integers.engine.bit_exact:
        assert (logits == logits_of(idle_runner(integers), PROMPT + ids, step=1)).all()
