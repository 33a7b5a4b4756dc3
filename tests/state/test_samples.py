"""Files written by earlier releases. They are never regenerated: every release must open them whole."""

import pickle
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from llama_cpp import LlamaDiskCache, LlamaState
from llama_cpp._engine.state import verify
from tests.support import models
from tests.support.process import run_python

SAMPLES = Path(__file__).parent / "samples"
WITH_MEDIA = [72, -5, -5]


def assert_whole(state, tokens):
    assert type(state) is LlamaState
    assert (state.n_tokens, state.seed) == (3, 11)
    assert state.input_ids.dtype == np.intc
    assert state.input_ids[:3].tolist() == tokens
    assert state.scores.shape == (3, 287)
    assert zlib.crc32(state.scores.astype("<f4").tobytes()) == 0x4F7C1AF4
    assert len(state.llama_state) == state.llama_state_size
    assert zlib.crc32(state.llama_state) == 0x09487E76


def assert_sealed(state):
    assert_whole(state, WITH_MEDIA)
    assert state.format_version == 1
    assert verify(state, fingerprint="sample", n_ctx=256, n_vocab=287) == ((1, 2, 2),)


def test_a_pickled_state():
    assert_sealed(pickle.loads((SAMPLES / "state-1.pickle").read_bytes()))


def test_a_state_pickled_by_the_reference():
    state = pickle.loads((SAMPLES / "reference.pickle").read_bytes())
    assert_whole(state, [72, 105, 33])
    assert verify(state, fingerprint="any", n_ctx=256, n_vocab=287) == ()


def test_a_disk_cache(tmp_path):
    cache = LlamaDiskCache(shutil.copytree(SAMPLES / "cache-1", tmp_path / "cache"))
    assert_sealed(cache[WITH_MEDIA])
    with pytest.raises(KeyError):
        cache[[1]]


def test_pickled_models_with_their_handlers(tmp_path):
    """In a new process, where unpickling is what imports the package."""
    pair = models.tiny_vision()
    for source, name in ((pair.model, "model.gguf"), (pair.mmproj, "mmproj.gguf")):
        shutil.copy(source, tmp_path / name)
    code = """
        import os, pathlib, pickle, sys
        os.chdir(sys.argv[2])
        found = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        from PIL import Image
        text, picture = [{"role": "user", "content": "a"}], {"type": "image", "image": Image.new("RGB", (32, 32))}
        print(found.pop("formatter")(messages=text).prompt, found.pop("response").prompt)
        print(found.pop("layout")(messages=text).prompt)
        for llm in found.values():
            llm.create_chat_completion([{"role": "user", "content": [picture]}], max_tokens=1)
            print(type(llm.chat_handler).__name__, llm.n_ctx(), min(llm.input_ids) < 0)
    """
    assert run_python(code, SAMPLES / "llamas.pickle", tmp_path).stdout.splitlines() == [
        "<a> <a>",
        " <s>[INST]a  [/INST]",
        *(f"{name}ChatHandler 1024 True" for name in ("MTMD", "MTMD", "Moondream", "Qwen35")),
    ]
