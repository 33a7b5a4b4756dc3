"""Libraries written for the reference do a real job on this package. The jobs are in client_programs.py."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

import llama_cpp
from tests.compat import programs
from tests.support import models
from tests.support.venvs import run_isolated

pytest.importorskip("tomllib", reason="llama-cpp-haystack needs Python 3.11 too")

from tests.compat import clients_venv

PROGRAMS = Path(__file__).with_name("client_programs.py")
NO_TELEMETRY = {
    "HAYSTACK_TELEMETRY_ENABLED": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    run = functools.partial(run_isolated, clients_venv.python())
    paths = {"smollm": models.smollm(), "minilm": models.minilm()}
    results = programs.results_of(run, PROGRAMS, paths, folder, env={**NO_TELEMETRY, "OUTLINES_CACHE_DIR": str(folder)})
    return lambda client: programs.observed(results, f"program_{client}")


def is_city(value):
    return value in [{"name": name, "is_capital": flag} for name in ("Paris", "Rome") for flag in (False, True)]


def test_the_clients_see_this_package_and_no_torch(results_of):
    assert results_of("environment") == {"package": llama_cpp.__file__, "torch": False}


def test_langchain(results_of):
    seen = results_of("langchain")
    assert seen["text"].startswith(" Paris")
    assert "".join(seen["pieces"]) == seen["text"]
    assert (seen["tokens"], seen["constrained"]) == (5, " Lyon")
    assert "Paris" in seen["chat"]
    assert is_city(seen["city"])
    stocks, kitten = np.dot(seen["documents"], seen["query"])
    assert kitten > stocks


def test_llama_index(results_of):
    seen = results_of("llama_index")
    assert seen["text"].startswith(" Paris")
    assert ("".join(seen["pieces"]), seen["window"]) == (seen["text"], 512)


def test_outlines(results_of):
    seen = results_of("outlines")
    assert is_city(seen["city"])
    assert re.fullmatch(r"\d{3}", seen["digits"])
    assert seen["choice"] in ("yes", "no")


def test_guidance(results_of):
    seen = results_of("guidance")
    assert seen["city"] == "Paris"
    assert re.fullmatch(r"\d{3}", seen["digits"])


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "streamed"])
def test_instructor(results_of, mode):
    assert is_city(results_of("instructor")[mode])


def test_haystack(results_of):
    seen = results_of("haystack")
    assert "Paris" in seen["text"]
    assert "".join(seen["pieces"]) == seen["text"]
    assert seen["usage"]["completion_tokens"] > 0
    assert seen["call"][0] == "record"
    assert is_city(seen["call"][1])


def test_lm_format_enforcer(results_of):
    assert is_city(results_of("lm_format_enforcer")["city"])
