"""What our CPU kernels change besides speed: predictions, load time and peak memory, against ggml's own. Linux only."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from llama_cpp import Llama
from tests.benchmarks.speed import header, row, summary
from tests.support import models
from tests.support.process import run_python

KERNELS = {"ours": {}, "stock": {"LLAMA_CPP_STOCK_KERNELS": "1"}}
PASSAGES = ("types", "execmodel", "formatstrings", "debugger", "customization", "try")
PASSAGE_TOKENS = 512


def save_predictions(model, file):
    """The log-probabilities after each token of some passages of Python's manual, and those of the true next tokens."""
    with Llama(model, n_ctx=PASSAGE_TOKENS, logits_all=True, verbose=False) as llm:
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
        llm(" ".join(topics["types"].split()[:400]), max_tokens=8)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    print(json.dumps([seconds, peak]))


def in_child(function, *arguments, env):
    code = f"import sys; from tests.benchmarks.fidelity import {function.__name__} as run; run(*sys.argv[1:])"
    return run_python(code, *arguments, env=env, timeout=3600).stdout


def compare(name, model):
    with tempfile.TemporaryDirectory() as folder:
        for kernels, env in KERNELS.items():
            in_child(save_predictions, model, Path(folder, kernels), env=env)
        ours, stock = (dict(np.load(Path(folder, f"{kernels}.npz"))) for kernels in KERNELS)
    divergence = (np.exp(stock["predictions"]) * (stock["predictions"] - ours["predictions"])).sum(1, np.float64)
    perplexities = " / ".join(f"{np.exp(-own['hits'].mean()):.3f}" for own in (ours, stock))
    costs = np.array([[json.loads(in_child(print_costs, model, env=env)) for env in KERNELS.values()] for _ in range(3)])
    loads, peaks = (" / ".join(map(summary, costs[:, :, column].T)) for column in (0, 1))
    row(name, f"{divergence.mean():.5f}", perplexities, loads, peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="GGUF", help="instead of SmolLM2-1.7B in Q4_K_M and Q8_0")
    chosen = {path: path for path in parser.parse_args().models}
    header("Model", "Mean KL divergence", "Perplexity, ours / stock", "Load (s)", "Peak RSS (MB)")
    for name, model in (chosen or {f"1.7B {kind}": models.smollm_large(kind) for kind in ("Q4_K_M", "Q8_0")}).items():
        compare(name, model)


if __name__ == "__main__":
    main()
