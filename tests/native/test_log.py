import logging

import pytest

import llama_cpp
from llama_cpp import Llama, ModelLoadError
from tests.support import models
from tests.support.process import run_python

VISION_CHAT = """
import os, sys
from PIL import Image
from llama_cpp import Llama

def descriptors():
    return [(os.fstat(fd).st_dev, os.fstat(fd).st_ino) for fd in (1, 2)]

before, during = descriptors(), []
llm = Llama(sys.argv[1], mmproj_path=sys.argv[2], verbose=sys.argv[3] == "loud", n_threads=1,
            progress_callback=lambda _: during.append(descriptors()))
picture = {"type": "image_url", "image_url": {"url": Image.new("RGB", (32, 32))}}
text = {"type": "text", "text": "secret\\x1b[2J\\nforged\\u2028forged"}
llm.create_chat_completion([{"role": "user", "content": [picture, text]}], max_tokens=2)
llm.close()
assert during and all(seen == before for seen in during)
"""


LOSSES = """
import sys
from llama_cpp import Llama, LlamaRAMCache

tiny, minilm, reranker, *vision = sys.argv[2:]
quiet = {"n_threads": 1, "verbose": False, "verbosity": sys.argv[1] or None}
for count in (1, 2):
    Llama(tiny, nctx=4096, temperature=0, zzz=1, pool_size=1, kv_unified=True, f16_kv=True, **quiet).close()
    with Llama(minilm, embedding=True, n_batch=64, **quiet) as llm:
        llm.embed(["cat " * 100] * count)
    with Llama(reranker, embedding=True, n_batch=64, **quiet) as llm:
        llm.rerank("cat", ["cat " * 100] * count)
    with Llama(*vision, chat_handler=print, n_parallel=2, **quiet) as llm:
        llm.set_cache(LlamaRAMCache())
"""


def test_verbose_false_shows_each_loss_once():
    paths = models.tiny(), models.minilm(), models.reranker(), *models.tiny_vision()
    assert run_python(LOSSES, "", *paths).stderr.splitlines() == [
        "Llama ignores the unknown keyword 'nctx'. Did you mean 'n_ctx'?",
        "Llama ignores the unknown keyword 'temperature'. Pass it to each call.",
        "Llama ignores the unknown keyword 'zzz'.",
        "1 of 1 inputs were cut to 64 tokens (n_batch).",
        "1 of 1 pairs were cut to 64 tokens (n_batch).",
        "mmproj_path replaces the chat_handler that was passed beside it.",
        "With n_parallel above 1 the sequences share prefixes, and the cache is not used.",
    ]
    assert run_python(LOSSES, "none", *paths).stderr == ""


def test_verbose_false_prints_nothing():
    run = run_python(VISION_CHAT, *models.tiny_vision(), "quiet")
    assert run.stdout == run.stderr == ""


def test_verbose_true_prints_both_libraries_logs_as_plain_text():
    run = run_python(VISION_CHAT, *models.tiny_vision(), "loud")
    assert run.stdout == ""
    assert "llama_context" in run.stderr
    assert "secret" in run.stderr  # mtmd's debug line
    assert "\x1b" not in run.stderr
    assert [line[:10] for line in run.stderr.splitlines() if "forged" in line] == ["  | forged"] * 2


@pytest.mark.parametrize(
    ("verbosity", "lowest"),
    [(0, None), ("error", None), (2, "WARNING"), ("INFO", "INFO"), ("4", "INFO"), (99, "DEBUG"), (True, "DEBUG")],
)
def test_lines_arrive_at_their_true_levels(caplog, verbosity, lowest):
    Llama(models.tiny(), n_ctx=16384, verbose=False, verbosity=verbosity).close()
    assert min(((r.levelno, r.levelname) for r in caplog.records), default=(0, None))[1] == lowest
    overflow = [record.levelno for record in caplog.records if "possible training context overflow" in record.message]
    assert overflow == ([logging.WARNING] if lowest else [])


def test_an_unknown_verbosity_is_refused():
    with pytest.raises(ValueError, match="Unknown verbosity"):
        Llama(models.tiny(), verbosity="shout")


def test_a_failed_load_logs_and_carries_the_reason(caplog):
    with pytest.raises(ModelLoadError, match="unknown model architecture: 'nonsense'"):
        Llama(models.tiny(), kv_overrides={"general.architecture": "nonsense"}, verbose=False)
    assert {record.levelno for record in caplog.records} == {logging.ERROR}
    assert not any(llama_cpp.live_handles().values())
