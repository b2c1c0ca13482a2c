"""Contrastive search. `make test-oldest` has transformers 4.55, the last with its own."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.errors import UsageError
from support.checks import NPUW_ON_CPU, left_padded, new_ids

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT, SEARCH = [40, 50, 60, 70, 80], {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 24}


@torch.no_grad()
def by_the_paper(source, prompt, penalty_alpha, top_k, max_new_tokens):
    model, text = transformers.AutoModelForCausalLM.from_pretrained(source), list(prompt)
    for _ in range(max_new_tokens):
        chances, tokens = model(torch.tensor([text])).logits[0, -1].softmax(-1).topk(top_k)
        texts = torch.tensor([[*text, each] for each in tokens])
        states = model(texts, output_hidden_states=True).hidden_states[-1]
        likeness = torch.cosine_similarity(states[:, -1:], states[:, :-1], dim=-1).amax(1)
        text.append(
            int(tokens[((1 - penalty_alpha) * chances - penalty_alpha * likeness).argmax()])
        )
    return text[len(prompt) :]


GPT2, OLDEST = "openai-community/gpt2", os.environ.get("OLDEST_TRANSFORMERS")
REFERENCE = """
import json, sys, torch, transformers
model, answers = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), []
for call in json.load(sys.stdin):
    tensors = {name: torch.tensor(call.pop(name)) for name in ("input_ids", "attention_mask")}
    answers.append(model.generate(**tensors, **call).tolist())
print(json.dumps(answers))
"""


@pytest.mark.skipif(not OLDEST, reason="`make test-oldest` has the reference")
def test_gpt2_gives_the_tokens_of_transformers():
    """The reference gets a process of its own, since the exporter needs a later release."""
    encode = transformers.AutoTokenizer.from_pretrained(GPT2).encode
    prompts = [encode(each) for each in ("DeepMind Company is", "In the old harbour of the town,")]
    calls = [
        left_padded(rows, 50256) | SEARCH | {"max_new_tokens": 48} | more
        for rows, more in [(prompts[:1], {}), (prompts, {"top_k": 10, "repetition_penalty": 1.2})]
    ]
    theirs = subprocess.check_output(
        [sys.executable, "-c", REFERENCE, GPT2],
        input=json.dumps(calls, default=torch.Tensor.tolist).encode(),
        env=os.environ | {"PYTHONPATH": OLDEST},
    )
    ours = load(GPT2, weight_format="fp32", max_batch=2)
    assert [ours.generate(**call).tolist() for call in calls] == json.loads(theirs)


@pytest.mark.parametrize(
    ("model_type", "backend"), [("gpt2", "openvino"), ("gpt2", "torch"), ("llama", "openvino")]
)
def test_float32_follows_the_paper(checkpoint, model_type, backend):
    model = load(source := checkpoint(model_type), weight_format="fp32", backend=backend)
    for options in SEARCH, SEARCH | {"top_k": 11}:
        ids, stats = new_ids(model, PROMPT, **options)
        assert ids == by_the_paper(source, PROMPT, **options)
        assert ids != new_ids(model, PROMPT, max_new_tokens=24)[0]
        assert stats.new_tokens == 24


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "gpt2"])
def test_the_kernels_check_all_candidates_as_one_tree(library, checkpoint, monkeypatch, model_type):
    model = load(checkpoint(model_type), kernels="native")
    greedy = new_ids(model, PROMPT, max_new_tokens=24)[0]
    assert new_ids(model, PROMPT, **SEARCH | {"penalty_alpha": 1e-9})[0] == greedy
    [runner], passes = model._models._tapped.values(), []
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda feeds: passes.append(feeds) or forward(feeds))
    tree = new_ids(model, PROMPT, **SEARCH)[0]
    assert [feed.parents for [feed] in passes[1:]] == [[-1] * 4] * 24
    monkeypatch.setattr(
        runner, "limits", type(runner.limits)(**vars(runner.limits) | {"trees": False})
    )
    assert new_ids(model, PROMPT, **SEARCH)[0] == tree != greedy
    assert runner.pages.pages_in_use == 0


def test_rows_end_apart_and_obey_processors(model):
    prompts = [PROMPT, PROMPT[:2]]
    first, second = (new_ids(model, each, **SEARCH, no_repeat_ngram_size=2)[0] for each in prompts)
    end = next(token for token in first[3:] if token not in second)
    options = {"eos_token_id": end, "pad_token_id": 0, "return_dict_in_generate": True}
    output = model.generate(
        **left_padded(prompts), **SEARCH, **options, no_repeat_ngram_size=2, output_scores=True
    )
    kept = first[: first.index(end) + 1]
    assert output.sequences[:, 5:].tolist() == [kept + [0] * (24 - len(kept)), second]
    assert (output.finish_reasons, len(output.scores)) == (["stop", "length"], 24)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"do_sample": True}, "no sampling"),
        ({"top_k": 1}, "top_k above 1"),
        ({"top_k": 65}, "up to 64"),
        ({"penalty_alpha": 1.5}, "from 0 to 1"),
    ],
)
def test_what_it_cannot_do_is_refused(model, options, reason):
    with pytest.raises(UsageError, match=reason):
        model.generate([PROMPT], **SEARCH | options)


def test_the_npu_has_no_hidden_states(checkpoint):
    with pytest.raises(UsageError, match="needs hidden states"):
        load(checkpoint(), max_context=64, **NPUW_ON_CPU).generate([PROMPT], **SEARCH)
