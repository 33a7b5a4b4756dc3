"""`pytest -p tests.gpu.plugin` runs any tests with all layers on the GPU, and lets none of tests/gpu be skipped."""

import ctypes
import os
from pathlib import Path
from unittest import mock

import pytest


def pytest_addoption(parser):
    parser.addoption("--tiny-models", action="store_true", help="skip the tests that need a real model or vocabulary")
    parser.addoption("--full-precision", action="store_true", help="have the GPU multiply in 32 bits, as the CPU does")


def pytest_configure(config):
    """The engine's tests compare batches of different shapes, closer than a GPU's usual 10 bits of mantissa allow."""
    if config.getoption("--full-precision"):
        pytest.register_assert_rewrite("tests.support")  # before its first import
        from tests.gpu.libraries import GGML, compiled

        os.environ |= {"GGML_VK_DISABLE_F16": "1", "NVIDIA_TF32_OVERRIDE": "0"}
        ctypes.CDLL(compiled("full_precision", f"-I{GGML / 'include'}"), ctypes.RTLD_GLOBAL)


@pytest.fixture(scope="session", autouse=True)
def _all_layers_on_the_gpu():
    from llama_cpp import Llama
    from llama_cpp._native import gpu

    if not gpu.is_present():
        pytest.exit(f"There is no GPU to test. {' '.join(gpu.reasons_for_none())}", pytest.ExitCode.USAGE_ERROR)
    with mock.patch.dict(Llama.__init__.__kwdefaults__, n_gpu_layers=-1):
        yield


@pytest.fixture(autouse=True)
def _real_models_if_wanted(request, monkeypatch):
    from tests.support import models

    if request.config.getoption("--tiny-models"):
        for name in ("_converted", "vocab", "template"):
            monkeypatch.setattr(models, name, lambda *_, **__: pytest.skip("It needs a real model's files"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.path.parent == Path(__file__).parent:
        report.outcome, report.longrepr = "failed", f"It has to run here. {report.longrepr[-1]}"
    return report
