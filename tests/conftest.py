"""Every test runs with the cycle collector off and must leave no native object alive."""

import gc
import signal
from collections import Counter

import pytest

import llama_cpp

pytest.register_assert_rewrite("tests.support")

# A shell starts background jobs with Ctrl-C ignored, and the tests' child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

FAILED = pytest.StashKey[bool]()

# What earlier tests were already failed for. A traceback may hold it for the rest of the run.
abandoned = Counter()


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
