"""Compares `estimate_memory` with what a process really grows by. Run it as `python -m tests.benchmarks.footprint`."""

import json
import sys

import psutil
from PIL import Image

from llama_cpp import Llama, estimate_memory
from tests.support import models
from tests.support.process import run_python

THREADS = {"n_threads": 1, "n_threads_batch": 2, "verbose": False}


def exercise(llm, with_picture):
    """A prompt that fills the context, and a picture if the model sees."""
    tokens = [100 + index % 100 for index in range(llm.n_ctx() - 8)]
    if llm.context_params.embeddings:
        llm.embed(tokens[: llm.n_batch], as_numpy=True)
        return
    llm.create_completion(tokens, max_tokens=4)
    if with_picture:
        picture = {"type": "image", "image": Image.new("RGB", (64, 64), "red")}
        llm.create_chat_completion([{"role": "user", "content": [picture]}], max_tokens=2)


def print_figures(encoded):
    options = json.loads(encoded) | THREADS
    # The libraries' code and Python's modules are paid for once in a process, whatever it loads.
    with Llama(*models.tiny_vision(), **THREADS) as llm:
        exercise(llm, True)
    process = psutil.Process()
    before = process.memory_info().rss
    with Llama(**options) as llm:
        exercise(llm, "mmproj_path" in options)
        grown, live = process.memory_info().rss - before, llm.memory_usage().total
    print(json.dumps([estimate_memory(**options).total, live, grown]))


def figures(**options):
    """The bytes of the estimate, of `memory_usage`, and by which a fresh process grows."""
    code = "import sys; from tests.benchmarks.footprint import print_figures; print_figures(sys.argv[1])"
    return json.loads(run_python(code, json.dumps(options), timeout=600).stdout)


def main():
    small, (sees, mmproj) = models.smollm(), models.smolvlm()
    cases = [
        ("SmolLM2-135M Q8_0", small, {}),
        ("SmolLM2-135M Q8_0", small, {"n_ctx": 2048, "flash_attn": False}),
        ("SmolLM2-135M Q8_0", small, {"logits_all": True}),
        ("SmolVLM-256M Q8_0", sees, {"n_ctx": 2048, "mmproj_path": mmproj}),
        ("MiniLM-L6 F16", models.minilm(), {"embedding": True}),
        ("Random hybrid, 2 layers", models.tiny_hybrid(), {"n_ctx": 16384, "n_parallel": 4}),
        ("Random sliding window, 2 layers", models.tiny_swa(), {"n_ctx": 16384, "swa_full": False}),
    ]
    if "--large" in sys.argv:
        cases.append(("SmolLM2-1.7B Q4_K_M", models.smollm_large("Q4_K_M"), {}))
    print("| Model | Options | Estimate, MiB | `memory_usage` | Resident | Error |\n|---|---|---|---|---|---|")
    for name, path, options in cases:
        estimate, live, grown = figures(model_path=path, **options)
        shown = ", ".join(f"`{key}={value}`" for key, value in options.items() if key != "mmproj_path")
        sizes = " | ".join(f"{n_bytes / 2**20:,.0f}" for n_bytes in (estimate, live, grown))
        print(f"| {name} | {shown} | {sizes} | {estimate / grown - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
