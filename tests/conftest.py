"""Every test runs with the cycle collector off and must leave no native object alive."""

import ctypes
import gc
import signal
import sys
from collections import Counter
from contextlib import nullcontext

import pytest

import llama_cpp
from llama_cpp._errors import NoPointerError

pytest.register_assert_rewrite("tests.support")

# A shell starts background jobs with Ctrl-C ignored, and the tests' child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform == "win32":
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)

FAILED = pytest.StashKey[bool]()

# What earlier tests were already failed for. A traceback may hold it for the rest of the run.
abandoned = Counter()


def pytest_addoption(parser):
    parser.addoption("--isolated", action="store_true", help="load each Llama of this process with isolated=True")


@pytest.fixture(scope="session", autouse=True)
def _chosen_backend(request):
    from tests.support.llamas import isolated_by_default  # after its asserts are registered for rewriting

    with isolated_by_default() if request.config.getoption("--isolated") else nullcontext():
        yield


def pytest_runtest_setup(item):
    if item.config.getoption("--isolated") and item.get_closest_marker("in_process"):
        pytest.skip("It needs the engine in this process")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except NoPointerError:
        if not item.config.getoption("--isolated"):
            raise
    pytest.skip("It reaches for the engine or a pointer")


def live_handles():
    return +Counter(llama_cpp.live_handles())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not report.passed:
        item.stash[FAILED] = True
    return report


@pytest.fixture(autouse=True)
def _no_handle_left(request):
    global abandoned
    gc.disable()
    yield
    request.node.funcargs.clear()  # pytest would hold the other fixtures' values until after this check
    leaked = live_handles() - abandoned
    if leaked or abandoned:
        gc.collect()
        abandoned = live_handles()
    gc.enable()
    if leaked and FAILED not in request.node.stash:
        pytest.fail(f"Native objects outlived the test: {dict(leaked)}", pytrace=False)
