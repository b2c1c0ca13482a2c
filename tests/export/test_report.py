"""What the report compares, how long it may take, and what a Ctrl-C in it leaves."""

import logging
import shutil
import signal
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from intel_spec import IntelSpecError, Session, export_bundle
from intel_spec.engines.executor.packed import packing
from intel_spec.export import report
from intel_spec.export.base import budget
from intel_spec.export.conversion import job
from intel_spec.export.direct import checkpoint as direct
from intel_spec.progress import say, stage
from intel_spec.training import inference
from support.checks import manifest_of
from support.messages import assert_only_our_progress


@pytest.fixture
def earlier(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "earlier")


def test_a_description_without_its_rope_fails_against_transformers(
    checkpoint, earlier, monkeypatch, empty_cache
):
    def without_rope(config, describe=direct.describe):
        whole = describe(config)
        blocks = (replace(each, mixer=replace(each.mixer, rope=None)) for each in whole.blocks)
        return replace(whole, blocks=tuple(blocks))

    before = manifest_of(earlier)
    with monkeypatch.context() as patch:
        patch.setattr(direct, "describe", without_rope)
        with pytest.raises(IntelSpecError, match=r"strays far from .* so it is not kept"):
            export_bundle(earlier, model=checkpoint(), overwrite=True)
    assert manifest_of(earlier) == before
    export_bundle(earlier, model=checkpoint(), overwrite=True)  # nor has the cache kept it
    assert manifest_of(earlier)["report"]["agreement"]["target"]["reference"] == "transformers"


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_moe_text", "gemma4_text", "gpt_oss"])
def test_transformers_judges_each_kind_of_layer_in_bf16(checkpoint, tmp_path, model_type):
    source = shutil.copytree(checkpoint(model_type), tmp_path / "source")
    inference.read_checkpoint(source, "source", "auto", False).bfloat16().save_pretrained(source)
    out = export_bundle(tmp_path / "out", model=source, weight_format="fp32")
    agreement = manifest_of(out)["report"]["agreement"]["target"]
    assert (agreement["reference"], agreement["kl"] < 2e-3) == ("transformers", True), agreement


def test_the_report_says_so_when_transformers_cannot_judge(checkpoint, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(inference, "load_checkpoint", lambda _: {}["a newer model"])
    status, _, err = cli("export", "-m", checkpoint(), tmp_path)
    assert (status, "source in intel-spec's own graph" in err) == (0, True)
    assert "not the architecture, since transformers cannot run it: 'a newer model'" in err


def test_a_source_that_does_not_fit_is_not_compared(checkpoint, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(report, "free_memory", lambda: 1000)
    status, _, err = cli("export", "-m", checkpoint(), tmp_path)
    assert (status, "source is not compared, for lack of memory" in err) == (0, True)
    assert manifest_of(tmp_path)["report"]["agreement"] == {}


def test_a_target_that_is_written_badly_is_not_kept(checkpoint, tmp_path, monkeypatch, empty_cache):
    def write_badly(one, folder, *arguments, write=job.Job._write):
        exporter = write(one, folder, *arguments)
        with (folder / "openvino_model.bin").open("r+b") as weights:
            weights.seek(110_000)
            weights.write(bytes(8000))
        return exporter

    monkeypatch.setattr(job.Job, "_write", write_badly)
    with pytest.raises(IntelSpecError, match="strays far"):
        export_bundle(tmp_path / "out", model=checkpoint())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_ctrl_c_in_the_report_leaves_the_bundle(
    checkpoint, noisy_draft, tmp_path, monkeypatch, cli, is_wrapped
):
    def interrupt(*_, **__):
        try:
            signal.default_int_handler(signal.SIGINT, None)
        except KeyboardInterrupt as error:
            if is_wrapped:
                raise ImportError from error
            raise

    monkeypatch.setattr(
        *((inference, "load_checkpoint") if is_wrapped else (report, "replay")), interrupt
    )
    out = tmp_path / "out"
    status, _, err = cli("export", "-m", checkpoint(), "--draft-model", noisy_draft, out)
    assert (status, f"The bundle is in {out}, without its report." in err) == (130, True)
    assert ("report" in manifest_of(out), list(tmp_path.iterdir())) == (False, [out])
    assert cli("check", out)[0] == 0
    assert Session(out).draft_engine


@pytest.mark.parametrize(
    ("slowness", "left_out"),
    [(0.01, ""), (0.15, "draft's agreement"), (0.6, "target's agreement"), (30, "all figures")],
)
def test_a_slow_machine_gets_a_smaller_report_within_the_minute(
    library, checkpoint, noisy_draft, tmp_path, monkeypatch, cli, slowness, left_out
):
    """The clock is made up. It moves with each pass, each packed matrix and each torch module."""
    now = SimpleNamespace(seconds=0)

    def spend(passes):
        now.seconds += passes * slowness

    def load(folder, *arguments, real=report.load_for_measuring, **options):
        model = real(folder, *arguments, **options)
        forward = model.runner.forward
        model.runner.forward = lambda feeds: (
            spend(1 + sum(len(each.tokens) for each in feeds) / 10) or forward(feeds)
        )
        return model

    def pieces(packer, real=packing.Packer.pieces):
        for piece in real(packer):
            spend(0.5)
            yield piece

    def load_checkpoint(source, real=inference.load_checkpoint):
        for module in (model := real(source)).modules():
            module.register_forward_hook(lambda *_: spend(2))
        return model

    monkeypatch.setattr(budget, "clock", lambda: now.seconds)
    monkeypatch.setattr(report, "load_for_measuring", load)
    monkeypatch.setattr(packing.Packer, "pieces", pieces)
    monkeypatch.setattr(inference, "load_checkpoint", load_checkpoint)
    status, _, err = cli("export", "-m", checkpoint(), "--draft-model", noisy_draft, tmp_path)
    made = manifest_of(tmp_path)["report"]
    assert (status, 0 < now.seconds <= 60) == (0, True), (now, err)
    assert left_out in str(made["left_out"]), err
    assert bool(left_out) == ("Left out to stay within a minute" in err)
    assert left_out or f"wrote 8 answers, {made['text']['tokens']} tokens" in err
    assert "  loading the target" in err


def test_no_library_prints_into_an_export(checkpoint, tmp_path, cli, empty_cache):
    flags = "--draft-model", "self", "--drop-layers", 1, "--exporter", "optimum"
    status, out, err = cli("export", "-m", checkpoint(), *flags, tmp_path)
    assert (status, out) == (0, f"{tmp_path}\n")
    assert_only_our_progress(err)


def test_a_stage_silences_only_libraries_and_only_while_it_lasts(capsys, caplog):
    with stage("Working"):
        print("table", file=(kept := sys.stderr))
        logging.getLogger("library").error("chatter")
        logging.getLogger("intel_spec.part").warning("ours")
        say("said")
        (thread := threading.Thread(target=print, args=["the program's own"])).start()
        thread.join()
    print("later", file=kept)
    out, err = capsys.readouterr()
    assert (out, caplog.messages) == ("the program's own\n", ["ours"])
    assert [line for line in err.splitlines() if "done" not in line] == [
        "Working ...",
        "said",
        "later",
    ]
