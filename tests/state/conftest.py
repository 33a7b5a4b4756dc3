import contextlib

import pytest

import llama_cpp
from tests.support import models


@pytest.fixture
def load():
    """Loads tiny models, and closes them after the test."""
    with contextlib.ExitStack() as stack:

        def load(path=None, **options):
            options = {"n_ctx": 256, "n_threads": 1, "verbose": False, **options}
            return stack.enter_context(contextlib.closing(llama_cpp.Llama(path or models.tiny(), **options)))

        yield load
