import functools
import gc
import os

import pytest
from hypothesis import settings
from transformers import AutoModelForCausalLM

from intel_spec import IntelSpecError, SpeculativeModelForCausalLM, export_bundle
from intel_spec.cli.main import main
from intel_spec.engines.torch import loading as static_loading
from intel_spec.export.conversion import job
from intel_spec.hardware import cpu
from intel_spec.routing import machine
from intel_spec.routing.choice import route_here
from support.speech import save_whisper
from support.tiny import save_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

NOISE = 0.12
pytest_plugins = ["support.older_libraries"]


def pytest_addoption(parser):
    kinds = ("gpu", "npu", "hpu", "xpu")
    parser.addoption("--device", choices=kinds, help="run the conformance suite on this hardware")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--device") and collection_path.name.startswith("test_"):
        return collection_path.name != "test_runners.py"
    return None


@pytest.fixture(scope="session", autouse=True)
def plain_cpu(request):
    """Tests of `auto` mean the same on a machine that has an accelerator or AMX."""
    with pytest.MonkeyPatch.context() as patch:
        if device := request.config.getoption("--device"):
            try:
                route_here(None, device=device)
            except IntelSpecError as error:
                pytest.exit(str(error), returncode=1)
        else:
            features = [name for name in cpu.cpu_features() if name != "amx"]
            patch.setattr(cpu, "cpu_features", lambda: features)
            patch.setattr(machine, "find_openvino_devices", tuple)
            patch.setattr(machine, "find_torch_devices", tuple)
        yield


@pytest.fixture(scope="session", autouse=True)
def user_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        base = tmp_path_factory.getbasetemp()
        # Parallel workers share it, so that a real model is exported once.
        folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared-cache"
        patch.setenv("INTEL_SPEC_CACHE", str(folder))
        patch.setenv("OLLAMA_MODELS", str(base / "no-ollama"))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def one_torch_thread_for_each_worker():
    """torch's threads spin while they wait, which is ruinous when workers share cores."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr(static_loading, "claim_cores", lambda *_: 1)
        yield


@pytest.fixture(autouse=True)
def cheap_collections():
    """The exporters call gc.collect() many times, and each call would walk all of torch again."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def no_slow_work(monkeypatch):
    monkeypatch.setattr(job.Job, "_write", lambda *_: pytest.fail("a conversion began"))


@pytest.fixture
def empty_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("INTEL_SPEC_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint("llama", noise=0.1, ...) saves a tiny model, once."""

    @functools.cache
    def make(model_type, **options):
        return save_checkpoint(tmp_path_factory.mktemp(model_type), model_type, **options)

    return lambda model_type="llama", **options: make(model_type, **options)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """exported(checkpoint, weight_format="int4", ...) writes a bundle, once."""

    @functools.cache
    def make(model, **options):
        options.setdefault("report", False)
        return export_bundle(tmp_path_factory.mktemp("bundle"), model=model, **options)

    return make


@pytest.fixture(scope="session")
def noisy_draft(checkpoint):
    return checkpoint(noise=NOISE)


@pytest.fixture(scope="session")
def bundle(checkpoint, noisy_draft, exported):
    return exported(checkpoint(), draft_model=noisy_draft)


@pytest.fixture(scope="session")
def model(bundle):
    return SpeculativeModelForCausalLM.from_pretrained(bundle)


@pytest.fixture(scope="session")
def exact(checkpoint, bundle, exported):
    """An fp32 export with a noisy draft, which is to give what `reference` gives."""
    folder = exported(checkpoint(), weight_format="fp32")
    return SpeculativeModelForCausalLM.from_pretrained(folder, draft_model=bundle / "draft")


@pytest.fixture(scope="session")
def reference(checkpoint):
    return AutoModelForCausalLM.from_pretrained(checkpoint())


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def whisper_bundle(whisper, exported):
    return exported(whisper, draft_model="self")


@pytest.fixture(scope="session")
def library():
    """Skips only where the kernels cannot exist. test_kernel_choice.py fails where they should."""
    from intel_spec.kernels.builds import NotCoveredError
    from intel_spec.kernels.library import load_library

    try:
        return load_library()
    except NotCoveredError as reason:
        pytest.skip(f"no native kernels: {reason}")
