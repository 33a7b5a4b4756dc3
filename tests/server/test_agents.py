"""A tool loop runs to its end through real SDKs with their defaults. The loops are in compat/agent_programs.py."""

import functools
import sys
from pathlib import Path

import pytest

from tests.compat import programs
from tests.server import adder
from tests.support.venvs import run_isolated

PROGRAMS = Path(programs.__file__).with_name("agent_programs.py")


@pytest.fixture(scope="module")
def results(agent, tmp_path_factory):
    run = functools.partial(run_isolated, sys.executable)
    environment = {"OPENAI_BASE_URL": f"{agent.url}/v1", "ANTHROPIC_BASE_URL": agent.url}
    environment |= {"OPENAI_API_KEY": agent.key, "ANTHROPIC_API_KEY": agent.key}
    environment |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "DO_NOT_TRACK": "1", "no_proxy": "*", "NO_PROXY": "*"}
    return programs.results_of(run, PROGRAMS, {}, tmp_path_factory.mktemp("agents"), env=environment)


@pytest.mark.parametrize("name", programs.names_in(PROGRAMS))
def test_a_tool_loop_ends_with_the_answer(results, name):
    expected = {"calls": [[1234, 4321]], "answer": adder.ANSWER}
    assert programs.observed(results, name) == {"plain": expected, "streamed": expected}
