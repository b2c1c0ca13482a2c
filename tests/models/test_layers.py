"""One forward pass serves every engine, also for a mixer that none of them has seen."""

from dataclasses import dataclass, replace

import pytest
import torch
import transformers

from intel_spec import Session, export_bundle
from intel_spec.engines.base.conformance import logits_of
from intel_spec.models.families import FAMILIES, describe
from intel_spec.models.layers.convolution import ShortConvolution
from intel_spec.models.layers.ops import LackingError, Ops
from intel_spec.models.storage.bundle import ModelFolder
from support.checks import assert_accepted_and_rejected, mean_kl, open_runner

TOKENS = list(range(20, 60))


@dataclass(frozen=True)
class SigmoidConvolution(ShortConvolution):
    def mix(self, ops, x):
        value = ops.gate(ops.linear(self.value, x), ops.linear(self.before, x))
        return ops.multiply(ops.convolve(self.convolution, value), ops.linear(self.after, x))


def sigmoid_forward(self, hidden_states, **_):
    before, after, value = self.in_proj(hidden_states).transpose(-1, -2).chunk(3, dim=-2)
    convolved = self.conv(value * before.sigmoid())[..., : hidden_states.shape[1]]
    return self.out_proj((after * convolved).transpose(-1, -2))


def test_a_new_mixer_runs_on_every_engine_and_rolls_back(
    library, checkpoint, tmp_path, monkeypatch, empty_cache
):
    def family(config, usual=FAMILIES["lfm2"]):
        model = usual(config)
        blocks = [
            replace(each, mixer=SigmoidConvolution(**vars(each.mixer)))
            if isinstance(each.mixer, ShortConvolution)
            else each
            for each in model.blocks
        ]
        return replace(model, blocks=tuple(blocks))

    monkeypatch.setitem(FAMILIES, "lfm2", family)
    source, draft = checkpoint("lfm2"), checkpoint("lfm2", noise=0.08)
    reference = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    usual = reference(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    monkeypatch.setattr(type(reference.model.layers[0].conv), "forward", sigmoid_forward)
    due = reference(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    assert mean_kl(due, usual) > 0.1

    bundle = export_bundle(tmp_path, model=source, draft_model=draft, report=False)
    for kernels in "native", "stock":
        assert mean_kl(due, logits_of(open_runner(bundle, kernels=kernels), TOKENS, 7)) < 0.005
    session, asked = Session(bundle), {"max_new_tokens": 40}
    fast = session.generate(TOKENS, num_assistant_tokens=3, **asked)
    assert fast.token_ids == session.generate(TOKENS, speculate=False, **asked).token_ids
    assert_accepted_and_rejected(fast.stats)


def test_an_operation_that_an_engine_lacks_is_named(checkpoint):
    with pytest.raises(LackingError, match="embeddings"):
        describe(ModelFolder(checkpoint()).config).forward(Ops())


def test_the_executors_buffers_do_not_grow_with_the_depth(library, checkpoint, exported):
    runners = (open_runner(exported(checkpoint(num_hidden_layers=n))) for n in (2, 8))
    shallow, deep = (len(each._program._buffers) for each in runners)
    assert shallow == deep
