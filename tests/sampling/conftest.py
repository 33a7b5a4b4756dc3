import contextlib

import pytest

import llama_cpp
from tests.sampling.tools import vocabulary
from tests.support import models


@pytest.fixture
def model():
    """The tiny vocabulary, in which token n below 256 is byte n."""
    with vocabulary(models.tiny()) as loaded:
        yield loaded


@pytest.fixture
def llm():
    with contextlib.closing(llama_cpp.Llama(models.tiny(), n_ctx=2048, n_threads=1, verbose=False)) as loaded:
        yield loaded
