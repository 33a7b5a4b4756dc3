"""`estimate_memory` against `memory_usage`, and both against the process's resident memory."""

import pickle
import shutil
import sys

import gguf
import pytest

from llama_cpp import (
    AdapterLoadError,
    InvalidArgumentError,
    Llama,
    ModelLoadError,
    estimate_memory,
    live_handles,
)
from llama_cpp.llama_chat_format import MTMDChatHandler
from llama_cpp.llama_speculative import SpecConfig
from tests.benchmarks.footprint import figures
from tests.memory.test_returned_memory import has_nvidia_gpu
from tests.safety.support import about_pictures, chat
from tests.support import models, tiny_text

QUIET = {"verbose": False, "n_threads": 1, "n_threads_batch": 1}
USES = ("weights", "cache", "compute", "projector")
CASES = {
    "attention": lambda: {"model_path": models.tiny(), "n_ctx": 0, "n_parallel": 3, "type_k": "q8_0"},
    "recurrent": lambda: {"model_path": models.tiny_recurrent(), "n_parallel": 4},
    "hybrid": lambda: {"model_path": models.tiny_hybrid(), "n_parallel": 2, "flash_attn": False},
    "window": lambda: {"model_path": models.tiny_swa(), "n_ctx": 4096, "swa_full": False},
    "experts": lambda: {"model_path": models.tiny_moe(), "cpu_moe": True, "n_gpu_layers": "auto"},
    "the fork's keyword": lambda: {"model_path": models.tiny_cross_encoder(), "embeddings": True},
    "adapter": lambda: {"model_path": models.tiny(), "lora_path": models.tiny_lora()},
    "draft model": lambda: {"model_path": models.tiny(), "draft_model": models.tiny_guessable()},
    "own heads": lambda: {"model_path": models.tiny_mtp(), "speculative": SpecConfig("mtp")},
    "eagle": lambda: {
        "model_path": models.tiny_guessable(),
        "speculative": SpecConfig("eagle3", draft_model_path=models.tiny_eagle()),
    },
    "scaled pictures": lambda: dict(zip(("model_path", "mmproj_path"), models.tiny_variable_non_causal(), strict=True)),
    "vocabulary": lambda: {"model_path": models.vocab("llama-spm"), "vocab_only": True},
}


@pytest.mark.parametrize("case", CASES)
def test_a_load_takes_what_was_estimated(case):
    options, before = CASES[case]() | QUIET, live_handles()
    estimate = estimate_memory(**options)
    assert live_handles() == before
    with Llama(**options) as llm:
        usage = llm.memory_usage()
    assert usage.total == sum(device.total for device in usage.devices.values()) > 0
    for use in USES:
        assert getattr(estimate, use) == pytest.approx(getattr(usage, use), rel=0.1), use
    assert pickle.loads(pickle.dumps(usage)) == usage


def test_each_use_follows_its_options():
    path, plain = models.tiny(), estimate_memory(models.tiny(), n_ctx=1024)
    assert plain.cache == 1024 * tiny_text.LAYERS * 2 * tiny_text.KV_WIDTH * 2
    assert 1 <= plain.weights / sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors) < 1.3
    assert estimate_memory(path, n_ctx=1024, n_ubatch=32).compute < plain.compute / 4
    assert estimate_memory(path, n_ctx=1024, logits_all=True).compute > plain.compute
    assert estimate_memory(path, n_ctx=1024, draft_model=path).cache == 2 * plain.cache
    assert estimate_memory(path, n_ctx=2**20, type_k="f32", type_v="f32", n_ubatch=1).cache == 2**11 * plain.cache
    assert str(plain).split()[:7] == ["MiB", *USES, "total", "CPU"]


def test_adapters_and_projectors_count_while_they_are_loaded():
    model, mmproj = models.tiny_vision()
    handler = MTMDChatHandler(mmproj)
    with Llama(model, chat_handler=handler, **QUIET) as llm, Llama(model, **QUIET) as other:
        bare = llm.memory_usage()
        chat(llm, about_pictures(0), max_tokens=1)
        llm.load_lora("style", models.tiny_lora())
        full = llm.memory_usage()
        assert full.projector == estimate_memory(model, chat_handler=handler).projector > bare.projector == 0
        assert full.weights - bare.weights >= sum(t.n_bytes for t in gguf.GGUFReader(models.tiny_lora()).tensors)
        assert other.memory_usage() == bare
        handler.close()
        llm.unload_lora("style")
        assert llm.memory_usage() == bare


def test_a_bad_file_or_option_raises_as_in_a_load(tmp_path):
    cut, before = shutil.copy(models.tiny(), tmp_path), live_handles()
    with open(cut, "r+b") as file:
        file.truncate(file.seek(0, 2) // 2)
    for error, options in [
        (ModelLoadError, {"model_path": cut}),
        (ModelLoadError, {"model_path": tmp_path / "missing.gguf"}),
        (ModelLoadError, {"mmproj_path": tmp_path / "missing.gguf"}),
        (ModelLoadError, {"mmproj_path": models.tiny()}),
        (ModelLoadError, {"draft_model": cut}),
        (AdapterLoadError, {"lora_path": tmp_path / "missing.gguf"}),
        (InvalidArgumentError, {"n_ctx": -1}),
    ]:
        with pytest.raises(error):
            estimate_memory(**{"model_path": models.tiny(), **options})
    assert live_handles() == before


@pytest.mark.skipif(sys.platform == "darwin" or has_nvidia_gpu(), reason="the weights must be in resident memory")
def test_the_process_grows_by_the_estimate():
    estimate, live, grown = figures(model_path=models.smollm(), n_batch=256)
    assert estimate == pytest.approx(grown, rel=0.1)
    assert live == pytest.approx(grown, rel=0.1)
