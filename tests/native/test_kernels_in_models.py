"""Whole models reach our kernels by default, and give ggml's answers on them."""

import shutil

import numpy as np
import pytest

from llama_cpp import Llama
from llama_cpp._hub.convert import run_quantizer
from tests.benchmarks.workloads import picture, user, words
from tests.native.graphs import kernel_runs
from tests.native.variants import needs_our_kernels, run_with
from tests.support import models
from tests.support.tiny_text import LAYERS

pytestmark = needs_our_kernels


def quantized(model, folder, quantization):
    shutil.copy(model, folder / "model.gguf")
    run_quantizer(folder, "tiny", quantization)
    return str(folder / "model.gguf")


@pytest.mark.parametrize(
    ("model", "operation", "per_layer"), [(models.tiny, "MUL_MAT", 7), (models.tiny_moe, "MUL_MAT_ID", 3)]
)
@pytest.mark.parametrize(("quantization", "is_ours"), [("Q4_0", True), ("IQ4_NL", False)])
def test_ggml_repacks_only_what_we_do_not_multiply(
    tmp_path, caplog, model, operation, per_layer, quantization, is_ours
):
    with caplog.at_level("DEBUG", "llama-cpp-python"), Llama(quantized(model(), tmp_path, quantization)) as llm:
        before = kernel_runs(operation)
        llm.eval([65])
        assert (kernel_runs(operation) - before) // LAYERS == per_layer * is_ours
    assert ("CPU_REPACK model buffer" in caplog.text) != is_ours


def save_answers(file):
    with Llama(models.minilm(), embedding=True, verbose=False) as llm:
        vectors = llm.embed([words(count, count) for count in range(3, 60, 4)], normalize=True)
    with Llama(*models.smolvlm(), n_ctx=1024, verbose=False) as llm:
        reply = llm.create_chat_completion([user(picture(0), "What is this?")], max_tokens=1, temperature=0)
        (tiles,) = [np.array([*outputs.values()]) for outputs in llm._engine.runner.encoder_cache._outputs.values()]
    runs = [kernel_runs(operation) for operation in ("MUL_MAT", "FLASH_ATTN_EXT", "UNARY")]
    np.savez(file, vectors=vectors, tiles=tiles, word=reply["choices"][0]["message"]["content"], runs=runs)


def test_an_encoder_and_a_chat_with_a_picture(tmp_path):
    for variant in ("installed", "stock"):
        run_with(variant, save_answers, tmp_path / variant)
    ours, stock = (dict(np.load(tmp_path / f"{variant}.npz")) for variant in ("installed", "stock"))
    assert ours["runs"].all()
    assert not stock["runs"].any()
    assert np.linalg.norm(ours["vectors"] - stock["vectors"], axis=1).max() < 0.003
    assert np.linalg.norm(ours["tiles"] - stock["tiles"]) < 0.003 * np.linalg.norm(stock["tiles"])
    assert ours["word"] == stock["word"]
