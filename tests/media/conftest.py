import dataclasses
import os

import pytest

from llama_cpp._limits import limits as process_limits

from .loopback import serving


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serving() as running:
        yield running


@pytest.fixture
def limits(monkeypatch):
    """`llama_cpp.limits`, restored after the test."""
    for name, value in dataclasses.asdict(process_limits).items():
        monkeypatch.setattr(process_limits, name, value)
    return process_limits
