"""Runs the same programs on the reference and on this package, and compares what they yield bit for bit.

The programs stay clear of the corrections in docs/compatibility.md, which have tests of their own. Both sides run
ggml's own kernels, since ours round differently.
"""

import functools
from pathlib import Path

import pytest

from tests.compat import programs
from tests.support import models
from tests.support.process import STOCK_KERNELS, run_python
from tests.support.reference import run_reference

FILES = [Path(__file__).with_name(f"differential_{topic}.py") for topic in ("completions", "stateful", "models")]
FILE_OF = {name: file for file in FILES for name in programs.names_in(file)}


def model_paths():
    return {
        "tiny": models.tiny(),
        "lora": models.tiny_lora(),
        "smollm": models.smollm(),
        "smolvlm": models.smolvlm(),
        "minilm": models.minilm(),
        "vision": models.tiny_vision(),
        "mrope": models.tiny_mrope(),
        "vocabularies": {name: models.vocab(name) for name in ("llama-spm", "qwen2", "bert-bge")},
        "architectures": {name: getattr(models, f"tiny_{name}")() for name in ("recurrent", "hybrid", "swa", "moe")},
    }


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    @functools.cache
    def results(run, file):
        folder = tmp_path_factory.mktemp("differential")
        return programs.results_of(run, file, model_paths(), folder, env=STOCK_KERNELS)

    return lambda name: [programs.observed(results(run, FILE_OF[name]), name) for run in (run_python, run_reference)]


@pytest.mark.parametrize("name", [name for name in FILE_OF if name != "program_errors"])
def test_same_results(both, name):
    ours, theirs = both(name)
    assert ours == theirs


def test_what_catches_the_references_errors_catches_ours(both):
    ours, theirs = both("program_errors")
    assert all(theirs.values())
    assert {case: (ours[case], bases) for case, bases in theirs.items() if not set(bases) <= set(ours[case])} == {}
