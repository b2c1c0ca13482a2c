"""T5 on a tiny random model, whose relative positions reach past their last bucket."""

import numpy as np
import pytest
import torch
import transformers

from intel_spec import SpeculativeModelForCausalLM, SpeculativeModelForSeq2SeqLM, export_bundle
from intel_spec.errors import UsageError
from support.checks import assert_accepted_and_rejected, manifest_of, mean_kl, pair_of
from support.tiny import byte_tokenizer, perturb

load = SpeculativeModelForSeq2SeqLM.from_pretrained
TEXTS = [list(range(10, 10 + length)) for length in (3, 17, 70)]
BATCH = {
    "input_ids": torch.tensor([text + [0] * (70 - len(text)) for text in TEXTS]),
    "attention_mask": torch.tensor([[1] * len(text) + [0] * (70 - len(text)) for text in TEXTS]),
}
FOUR = {"num_assistant_tokens": 4, "return_dict_in_generate": True}
VARIED = {"max_new_tokens": 50, "no_repeat_ngram_size": 2}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    positions = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    config = transformers.T5Config(
        vocab_size=272,
        decoder_start_token_id=0,
        feed_forward_proj="gated-gelu",
        **sizes,
        **positions,
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    perturb(model, 0.0)
    model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.data.normal_()
    model.shared.weight.data *= 0.2  # or it would only ever repeat its input
    model.save_pretrained(folder := tmp_path_factory.mktemp("t5"))
    byte_tokenizer().save_pretrained(folder)
    return folder, model


@pytest.fixture(scope="module")
def t5_bundle(t5, exported):
    return exported(t5[0], draft_model="self", report=True)


@pytest.fixture(scope="module")
def native(library, t5_bundle):
    return load(t5_bundle, kernels="native")


@pytest.fixture(scope="module")
def floats(t5, t5_bundle):
    return load(t5[0], weight_format="fp32", draft_model=t5_bundle / "draft")


@pytest.mark.parametrize(
    "options",
    [VARIED, VARIED | {"decoder_input_ids": torch.tensor([[7, 8]] * 3)}, VARIED | {"num_beams": 2}],
)
def test_fp32_gives_the_ids_of_transformers(t5, floats, options):
    output = floats.generate(**BATCH, **options, **FOUR)
    assert output.sequences.tolist() == t5[1].generate(**BATCH, **options).tolist()
    if "num_beams" not in options:
        assert_accepted_and_rejected(output.stats)


@torch.no_grad()
def test_logits_and_loss_follow_transformers(t5, floats, native):
    labels = torch.randint(3, 272, (3, 60))
    expected, exact, rounded = (each(**BATCH, labels=labels) for each in (t5[1], floats, native))
    torch.testing.assert_close(exact.logits, expected.logits, atol=1e-3, rtol=0)
    assert exact.loss.item() == pytest.approx(expected.loss.item(), abs=1e-4)
    spread = expected.logits.std()
    assert (
        mean_kl(*((each.logits / spread).flatten(0, 1).numpy() for each in (expected, rounded)))
        < 0.005
    )


@pytest.mark.parametrize("options", [VARIED, VARIED | {"do_sample": True, "seed": 1}])
def test_native_kernels_give_the_plain_logits_bit_for_bit(native, options):
    output = native.generate(**BATCH, output_logits=True, **options, **FOUR)
    assert_accepted_and_rejected(output.stats)
    for row, text in enumerate(TEXTS):
        solo = native.generate([text], speculate=False, output_logits=True, **options, **FOUR)
        together = torch.stack(output.logits)[: len(solo.logits), row]
        np.testing.assert_array_equal(together, torch.cat(solo.logits))
    runner = pair_of(native).target.runner
    assert (runner.pages.pages_in_use, runner._source_pages.pages_in_use) == (0, 3)


def test_the_bundle_has_a_format_that_older_releases_refuse(t5_bundle, native, tmp_path):
    native.save_pretrained(tmp_path)
    assert manifest_of(t5_bundle)["format_version"] == manifest_of(tmp_path)["format_version"] == 4
    assert load(tmp_path).generate([TEXTS[0]]).equal(native.generate([TEXTS[0]]))


def test_what_does_not_fit_is_refused(t5, t5_bundle, native, bundle, tmp_path):
    for call, message in [
        (lambda: SpeculativeModelForCausalLM.from_pretrained(t5_bundle), "ForSeq2SeqLM"),
        (lambda: load(bundle), "ForCausalLM"),
        (lambda: load(t5_bundle, draft_model=bundle), "cannot draft for a t5"),
        (lambda: load(t5[0], backend="torch"), "on a CPU"),
        (lambda: export_bundle(tmp_path, model=t5[0], device="npu"), "on a CPU"),
        (lambda: export_bundle(tmp_path, model=t5[0], draft_model="self", heal_tokens=9), "heal"),
        (lambda: native.generate([[5] * 9000]), "1 to 8192"),
        (lambda: native.generate([[5]], assistant_early_exit=1), "cannot exit early"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
