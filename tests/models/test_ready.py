"""IRs as Intel publishes them, which optimum-intel writes."""

import pytest
import torch
import transformers

from intel_spec import Session, export_bundle
from intel_spec.engines.base.conformance import logits_of
from support.checks import FINE, manifest_of, mean_kl, median_kl, open_runner
from support.heads import add_built_in, first_logits, relative_error
from support.tiny import save_checkpoint
from support.vision import chat_about, greedy_tokens, picture, save_seeing

pytest.importorskip("optimum")
pytestmark = pytest.mark.usefixtures("library")

TOKENS = list(range(20, 90))


def write_ready(source, folder, task, bits):
    from optimum.commands.optimum_cli import main

    formats = {32: ["fp32"], 8: ["int8"], 4: ["int4", "--group-size", "32", "--ratio", "1"]}
    flags = "-m", str(source), "--task", task, "--weight-format", *formats[bits], str(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["optimum-cli", "export", "openvino", *flags])
        main()
    return folder


def save_on_the_int8_grid(model, folder, dtype):
    """Rounding could tip a choice of experts, and a recurrent state carries that to later rows."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "conv" not in name and "visual" not in name:
            step = 2.0 ** (weight.abs().max() / 128).log2().floor()
            weight.copy_((weight / step).round().clamp(-128, 127) * step)
            weight[..., :2] = torch.tensor([127, -128]) * step  # each row spans the whole range
    model.to(dtype).save_pretrained(folder)
    model.float()


@pytest.mark.parametrize(
    ("family", "bits"),
    [("lfm2", 8), ("qwen3_moe", 8), ("qwen3_5", 8), ("qwen3_5", 4), ("qwen3_5_moe", 8)],
)
@torch.no_grad()
def test_a_ready_ir_gives_its_checkpoints_answers_on_the_executor(tmp_path, family, bits):
    if family == "lfm2" and not transformers.__version__.startswith("4."):
        pytest.skip("optimum-intel writes it only with the transformers of `make test-oldest`")
    source, task = tmp_path / "source", "image-text-to-text"
    if family.startswith("qwen3_5"):
        model, _ = save_seeing(source, family, torch.bfloat16)
        if family.endswith("moe"):
            save_on_the_int8_grid(model, source, torch.bfloat16)
    else:
        task = "text-generation-with-past"
        model = transformers.AutoModelForCausalLM.from_pretrained(save_checkpoint(source, family))
    ready = write_ready(source, tmp_path / "ready", task, bits)
    session = Session(ready, draft_model=source)
    assert session.engine.reason.endswith("in the executor")
    native = logits_of(open_runner(ready, kernels="native", **FINE), TOKENS)
    stock = logits_of(open_runner(ready, kernels="stock"), TOKENS)
    assert (mean_kl(stock, native) < 1e-5) if bits == 8 else (median_kl(stock, native) < 2e-3)
    if bits == 8:
        assert (
            median_kl(model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy(), native)
            < 2e-3
        )
    plain = session.generate(TOKENS, speculate=False, max_new_tokens=40)
    fast = session.generate(TOKENS, num_assistant_tokens=3, max_new_tokens=40)
    assert fast.token_ids == plain.token_ids
    assert 0 < fast.stats.accepted_tokens < fast.stats.drafted_tokens


def test_a_split_ir_sees_and_becomes_a_bundle(tmp_path):
    model, processor = save_seeing(tmp_path / "source", "qwen3_5")
    ready = write_ready(tmp_path / "source", tmp_path / "ready", "image-text-to-text", 32)
    bundle = export_bundle(tmp_path / "out", model=ready, report=False)
    assert manifest_of(bundle)["format_version"] == 4
    expected = greedy_tokens(model, processor, chat := chat_about(picture()), 12)[1]
    assert Session(bundle).generate(chat, max_new_tokens=12).token_ids == expected


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_ready_irs_own_head_drafts_by_default_as_its_checkpoints_does(tmp_path, family):
    save_seeing(source := tmp_path / "source", family)
    ready = write_ready(add_built_in(source), tmp_path / "ready", "image-text-to-text", 8)
    bundle = export_bundle(tmp_path / "copy", model=ready, report=False)
    ours = export_bundle(tmp_path / "ours", model=source, draft_weight_format="int8", report=False)
    due = first_logits(Session(ready, draft_model=ours / "draft"), TOKENS)
    for folder in ready, bundle:
        assert relative_error(first_logits(Session(folder), TOKENS), due) < 0.05
