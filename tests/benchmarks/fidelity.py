"""What our CPU kernels change besides speed: predictions, load time and peak memory, against ggml's own. Linux only."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from llama_cpp import Llama
from llama_cpp import llama_cpp as raw
from tests.benchmarks.speed import header, row, summary
from tests.support import models
from tests.support.process import STOCK_KERNELS as STOCK
from tests.support.process import run_function

PASSAGES = ("types", "execmodel", "formatstrings", "debugger")
PASSAGE_TOKENS = 512


def save_predictions(model, file, attention):
    """Log-probabilities over some passages of Python's manual: of every token, and of each true next one."""
    with Llama(model, n_ctx=PASSAGE_TOKENS, logits_all=True, flash_attn=attention == "flash", verbose=False) as llm:
        predictions, hits = [], []
        for name in PASSAGES:
            tokens = llm.tokenize(" ".join(topics[name].split()).encode())[: PASSAGE_TOKENS + 1]
            llm.reset()
            llm.eval(tokens[:-1])
            predictions.append(Llama.logits_to_logprobs(llm.scores[:PASSAGE_TOKENS]))
            hits.append(predictions[-1][np.arange(PASSAGE_TOKENS), tokens[1:]])
    np.savez(file, predictions=np.concatenate(predictions), hits=np.concatenate(hits))


def print_costs(model):
    start = time.perf_counter()
    with Llama(model, n_ctx=2048, verbose=False) as llm:
        seconds = time.perf_counter() - start
        llm(" ".join(topics["types"].split()[:100]), max_tokens=8)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    print(json.dumps([seconds, peak]))


def widened(model, folder):
    """The same weights in F16. ggml multiplies those in 32 bits and rounds no input, so they are the yardstick."""
    params = raw.llama_model_quantize_default_params()
    params.ftype, params.allow_requantize, params.pure = raw.LLAMA_FTYPE_MOSTLY_F16, True, True
    params.token_embedding_type = params.output_tensor_type = raw.GGML_TYPE_F16
    target = Path(folder, "widened.gguf")
    assert raw.llama_model_quantize(model.encode(), bytes(target), params) == 0
    return target


def divergence(truth, other):
    difference = truth["predictions"] - other["predictions"]
    return f"{(np.exp(truth['predictions']) * difference).sum(1, np.float64).mean():.4f}"


def compare(name, model):
    with tempfile.TemporaryDirectory() as folder:

        def predicted(model, env, attention="flash"):
            run_function(
                save_predictions, model, file := Path(folder, "predictions.npz"), attention, env=env, timeout=3600
            )
            return dict(np.load(file))

        ours, stock, unfused = predicted(model, {}), predicted(model, STOCK), predicted(model, STOCK, "plain")
        exact = predicted(widened(model, folder), STOCK)
    divergences = [divergence(*pair) for pair in [(exact, ours), (exact, stock), (stock, ours), (stock, unfused)]]
    perplexities = " / ".join(f"{np.exp(-own['hits'].mean()):.3f}" for own in (ours, stock, exact))
    costs = np.array([[json.loads(run_function(print_costs, model, env=env)) for env in ({}, STOCK)] for _ in range(3)])
    loads, peaks = (" / ".join(map(summary, costs[:, :, column].T)) for column in (0, 1))
    row(name, *divergences, perplexities, loads, peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="GGUF", help="instead of SmolLM2-1.7B in Q4_K_M and Q8_0")
    chosen = {path: path for path in parser.parse_args().models}
    divergences = "KL, ours from exact", "ggml's from exact", "ours from ggml's", "ggml's two attentions"
    header("Model", *divergences, "Perplexity, ours / ggml's / exact", "Load (s)", "Peak RSS (MB)")
    for name, model in (chosen or {f"1.7B {kind}": models.smollm_large(kind) for kind in ("Q4_K_M", "Q8_0")}).items():
        compare(name, model)


if __name__ == "__main__":
    main()
