"""A pytest plugin that swaps in the kernels which `make test-sanitized` has built."""

import intel_spec.kernels
from intel_spec.kernels.executor import load_executor
from intel_spec.kernels.library import load_library


def pytest_configure(config):
    build = config.rootpath / "build" / "sanitized"
    assert (build / "build_info.json").is_file(), "or the installed kernels would run instead"
    intel_spec.kernels.__path__ = [str(build), *intel_spec.kernels.__path__]
    load_executor()
    load_library()  # a build that does not load is an error here, and no reason to skip
