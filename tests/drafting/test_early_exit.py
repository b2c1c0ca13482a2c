"""On a tiny model that is trained with an early-exit loss, as LayerSkip's are."""

import numpy as np
import pytest
import torch

from intel_spec import SpeculativeModelForCausalLM
from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.conformance import logits_of
from intel_spec.engines.loaded import LoadedModel
from intel_spec.errors import UsageError
from intel_spec.kernels import rewrite
from support.checks import NPUW_ON_CPU, assert_accepted_and_rejected, mean_kl, new_ids, pair_of
from support.tiny import byte_tokenizer, tiny_model

load = SpeculativeModelForCausalLM.from_pretrained
PROMPT = [10, 20, 30]
ENGINES = {
    "native": {"kernels": "native"},
    "stock": {"kernels": "stock"},
    "torch": {"backend": "torch"},
}


def exit_logits(model, ids, layers):
    output = model(ids, output_hidden_states=True)
    norm = model.base_model.norm if hasattr(model.base_model, "norm") else model.base_model.ln_f
    return model.lm_head(norm(output.hidden_states[layers])), output.logits


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """In its language, each token has two likely successors."""
    model = tiny_model(num_hidden_layers=3, initializer_range=0.02)
    successors, optimizer = (
        torch.randint(3, 67, (67, 2)),
        torch.optim.Adam(model.parameters(), 3e-3),
    )
    for _ in range(40):
        columns = [torch.randint(3, 67, (16,))]
        for _ in range(16):
            columns.append(successors[columns[-1], torch.randint(2, (16,))])
        ids = torch.stack(columns, dim=1)
        exits = exit_logits(model, ids[:, :-1], 1)
        sum(torch.nn.functional.cross_entropy(each.mT, ids[:, 1:]) for each in exits).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder := tmp_path_factory.mktemp("trained"))
    byte_tokenizer().save_pretrained(folder)
    return folder, model


@pytest.mark.parametrize("engine", ENGINES)
def test_an_early_exit_gives_the_plain_ids(library, trained, engine, monkeypatch):
    model = load(trained[0], **ENGINES[engine])
    options = {"max_new_tokens": 120, "do_sample": True, "seed": 0}
    plain, _ = new_ids(model, PROMPT, speculate=False, **options)
    exits, early_exit = [], LoadedModel.early_exit
    monkeypatch.setattr(
        LoadedModel, "early_exit", lambda self, n: exits.append(n) or early_exit(self, n)
    )
    for layers in 1, 2:
        # With a fixed length, since the default lookahead may find that no guess pays.
        drafting = {"assistant_early_exit": layers, "num_assistant_tokens": 3}
        ids, stats = new_ids(model, PROMPT, **drafting, **options)
        assert ids == plain
        assert_accepted_and_rejected(stats)
        assert stats.acceptance > 0.5
    assert exits == [1, 2]
    with pytest.raises(UsageError, match="below the 3 layers"):
        new_ids(model, PROMPT, assistant_early_exit=3)


@pytest.mark.slow
def test_an_early_exit_compiles_as_a_graph_of_its_own(trained):
    options = {"backend": "torch", "max_context": 128, "torch_config": {"compile": "eager"}}
    model = load(trained[0], **options)
    sampling = {"max_new_tokens": 120, "do_sample": True, "seed": 0}
    ids, stats = new_ids(model, PROMPT, assistant_early_exit=1, num_assistant_tokens=3, **sampling)
    assert ids == new_ids(model, PROMPT, speculate=False, **sampling)[0]
    assert_accepted_and_rejected(stats)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@torch.no_grad()
def test_it_is_the_first_layers_on_the_targets_own_cache(library, checkpoint, model_type, engine):
    target, tokens = (
        pair_of(load(checkpoint(model_type), **ENGINES[engine])).target,
        list(range(3, 43)),
    )
    short = target.early_exit(1).runner
    target.runner.forward([Feed(slot := target.runner.open(), 0, tokens[:-4])])
    [rows] = short.forward([Feed(slot, 36, tokens[-4:], 4)])
    target.runner.release(slot)
    expected = exit_logits(tiny_model(model_type), torch.tensor([tokens]), 1)[0][0].numpy()
    assert mean_kl(expected[-4:], np.array([rows.row(n) for n in range(4)])) < 0.005
    assert mean_kl(expected, logits_of(target.runner, tokens)) > 0.05


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_native_kernels_pack_no_weight_again(library, checkpoint, monkeypatch, model_type):
    target, packed, real = pair_of(load(checkpoint(model_type))).target, [], rewrite.pack
    monkeypatch.setattr(
        rewrite, "pack", lambda lib, stacks: packed.extend(stacks) or real(lib, stacks)
    )
    assert target.early_exit(1).runner.cache is target.runner.cache
    assert not packed


def test_the_flag_and_the_npu(cli, trained, bundle):
    flags = "--assistant-early-exit", 1, "--num-assistant-tokens", 2, "--max-new-tokens", 20
    assert "accepted" in cli("generate", "-m", trained[0], "-p", "a", *flags)[2]
    model = load(bundle, draft_device="cpu", max_context=128, **NPUW_ON_CPU)
    with pytest.raises(UsageError, match="cannot exit early on npu"):
        new_ids(model, PROMPT, assistant_early_exit=1)
