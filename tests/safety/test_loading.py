import itertools
import math
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from llama_cpp import AdapterLoadError, InvalidArgumentError, Llama, LlamaError, ModelLoadError
from tests.safety.support import (
    KINDS,
    PROMPT,
    SANITIZED,
    SETTINGS,
    about_pictures,
    alive,
    answer,
    chat,
    complete,
    in_child,
    load,
    same,
)
from tests.support import models


def refused(error, cause, kind="attention", **options):
    """Nothing may be left while the exception is still held."""
    with pytest.raises(error, match=cause) as held:
        load(kind, **options)
    same(alive(), {}, held)


def written(folder, content):
    path = Path(folder, f"{len(os.listdir(folder))}.gguf")
    path.write_bytes(content)
    return path


def with_value(folder, path, key, value, type_code=None):
    """A copy of a GGUF file with four bytes of metadata replaced. A key is followed by its type and its value."""
    data = bytearray(Path(path).read_bytes())
    at = data.index(key.encode()) + len(key)
    data[at + 4 : at + 8] = (np.float32 if isinstance(value, float) else np.uint32)(value).tobytes()
    data[at] = data[at] if type_code is None else type_code
    return written(folder, data)


@in_child
def test_bad_options_are_refused_by_name():
    bad_values = {
        "type_k": [4, 999, -1, "q3"],
        "type_v": [4, 999],
        "pooling_type": [99, -2, "mean"],
        "attention_type": [2],
        "rope_scaling_type": [99],
        "n_ctx": [2**32 + 1, -1, 1.5, "512", None],
        "n_batch": [0, -1, 2**32],
        "n_ubatch": [-1, 2**32],
        "n_parallel": [0, 257],
        "n_threads": [100_000, -2],
        "n_gpu_layers": ["many", 2**32],
        "split_mode": [9],
        "numa": [99],
        "rope_freq_base": [math.nan, -1, 1e39],
        "tensor_split": [[1.0] * 99, [math.nan], 1],
        "kv_overrides": [{"k" * 128: 1}, {"": 1}, {1: 1}, {"a\0b": 1}, [1]],
        "rpc_servers": ["nonsense", 5, [5]],
        "progress_callback": [5],
    }
    for name, values in bad_values.items():
        for value in values:
            refused(InvalidArgumentError, name, **{name: value})
    refused(AdapterLoadError, "does not exist", lora_path="missing.gguf")
    refused(ModelLoadError, "block_count|n_layer", kv_overrides={"llama.block_count": 0})
    refused(ModelLoadError, "epsilon", kv_overrides={"llama.attention.layer_norm_rms_epsilon": -1.0})
    refused(ModelLoadError, "flash.attn", type_v="q8_0")
    refused(ModelLoadError, "cancelled", progress_callback=lambda fraction: fraction < 0.5)
    assert answer(load())


@in_child
def test_wrong_and_damaged_files_are_refused_with_the_cause(tmp_path):
    pair = models.tiny_mrope()
    impostors = {
        b"": "empty",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n": "Git LFS pointer",
        b"\x02\0\0\0\0\0\0\0{}": "safetensors",
        b"<!DOCTYPE html>": "not a GGUF",
    }
    roles = [("model_path", pair.model), ("mmproj_path", pair.mmproj), ("lora_path", models.tiny_lora())]
    for option, path in roles:
        error, kind = (AdapterLoadError, "attention") if option == "lora_path" else (ModelLoadError, "mrope")
        whole = Path(path).read_bytes()
        truncated = dict.fromkeys((whole[:size] for size in (4, 30, 300, len(whole) // 2, len(whole) - 40)), "Failed")
        for content, cause in (impostors | truncated).items():
            refused(error, cause, kind, **{option: written(tmp_path, content)})
        refused(error, "not a regular file", kind, **{option: tmp_path})
        refused(error, "does not exist", kind, **{option: "a\0b"})

    refused(ModelLoadError, "pass it as mmproj_path", model_path=pair.mmproj, mmproj_path=pair.model)
    refused(ModelLoadError, "mmproj", mmproj_path=pair.model)
    refused(ModelLoadError, "Failed to load model", model_path=models.tiny_lora())
    refused(AdapterLoadError, "adapter", lora_path=models.tiny())
    refused(AdapterLoadError, "mismatch", "recurrent", lora_path=models.tiny_lora())

    for key, value in [("block_count", 0), ("attention.head_count", 3), ("layer_norm_rms_epsilon", math.nan)]:
        refused(ModelLoadError, "Failed to load model", model_path=with_value(tmp_path, models.tiny(), key, value))
    for key, value in [("layer_norm_epsilon", -1.0), ("image_min_pixels", 0), ("block_count", 0)]:
        refused(ModelLoadError, key, "mrope", mmproj_path=with_value(tmp_path, pair.mmproj, key, value))
    pooling = models.tiny_non_causal()
    uneven = with_value(tmp_path, pooling.mmproj, "scale_factor", 3)
    refused(ModelLoadError, "scale_factor", model_path=pooling.model, mmproj_path=uneven)
    integer_alpha = with_value(tmp_path, models.tiny_lora(), "lora.alpha", 4, type_code=4)
    refused(AdapterLoadError, "cannot run it", lora_path=integer_alpha)


@in_child
def test_an_adapter_that_would_abort_the_first_decode_is_refused(tmp_path):
    from tests.support.tiny_text import WIDTH, RandomFile

    with load() as llm:
        usual, before = answer(llm), alive()
        for stacked, dtype in [((3,), np.float32), ((), np.int32)]:
            file = RandomFile(path := Path(tmp_path, "odd.gguf"), "llama", 0)
            file.writer.add_type("adapter")
            file.writer.add_string("adapter.type", "lora")
            file.normal("blk.0.attn_q.weight.lora_a", *stacked, 4, WIDTH, dtype=dtype)
            file.normal("blk.0.attn_q.weight.lora_b", *stacked, WIDTH, 4, dtype=dtype)
            file.save()
            with pytest.raises(AdapterLoadError, match="wrong type or shape"):
                llm.load_lora("odd", path, 1.0)
            same((answer(llm), alive(), llm.list_loras()), (usual, before, []))


@in_child
def test_a_model_outlives_its_file(tmp_path):
    state = load().save_state()
    with load(model_path=(copy := shutil.copy(models.tiny(), tmp_path))) as llm:
        os.remove(copy)
        llm.load_state(state)


def use_in_every_way(llm):
    def interleave():
        list(zip(*[complete(llm, prompt, stream=True) for prompt in ("abcabcabc", "xyz")], strict=False))

    calls = [
        lambda: answer(llm, "hello hello", logprobs=2, echo=True),
        lambda: llm.embed(["a", PROMPT, "x" * 70, "bb"]),
        interleave,
        lambda: (llm.reset(), llm.eval([5] * 70), llm.sample()),
        lambda: llm.load_state(llm.save_state()),
        lambda: llm.rerank("a", ["b", "c"]),
        lambda: chat(llm, about_pictures(0)),
    ]
    return sum(works(call) for call in calls)


def works(call):
    try:
        call()
    except LlamaError:
        return False
    return True


@in_child
def test_odd_combinations_of_options_work_or_raise():
    choices = {
        "n_ctx": [0, 1, 7, 300],
        "n_batch": [1, 3, 64],
        "n_ubatch": [0, 1, 5],
        "n_parallel": [2, 9, 256],
        "pooling_type": [0, 1, 2, 3, 4],
        "attention_type": [0, 1],
        "embedding": [True],
        "logits_all": [True],
        "type_k": ["q8_0", "q4_0", "bf16"],
        "type_v": ["q8_0", "f16"],
        "flash_attn": [True, None],
        "swa_full": [True],
        "rope_scaling_type": [0, 1, 2, 3],
        "n_gpu_layers": ["auto", -1],
    }
    # Each of these once aborted.
    assert answer(load(n_parallel=9, n_ctx=1, n_batch=2), "a")
    assert answer(load(n_parallel=256, n_batch=2, n_gpu_layers="auto"))

    chance, successes = random.Random(4), []
    for kind in list(KINDS) * (2 if SANITIZED else 8):
        options = {name: chance.choice(choices[name]) for name in chance.sample(list(choices), 5)}
        works(lambda kind=kind, options=options: successes.append(use_in_every_way(load(kind, **options))))
    assert sum(successes) > 2 * len(successes) > 10, successes


@in_child
def test_a_projector_of_another_model_works_or_raises():
    pairs = [models.tiny_vision(), models.tiny_mrope(), models.tiny_non_causal(), models.tiny_audio()]
    for first, second in itertools.permutations(pairs, 2):
        with Llama(first.model, second.mmproj, **SETTINGS) as llm:
            usual = answer(llm)
            works(lambda: chat(llm, about_pictures(0)))
            same(answer(llm), usual)
