"""What differs when tests/gpu/plugin.py has these tests run on a GPU."""

import os

from llama_cpp import Llama
from tests.support.llamas import complete


def on_a_gpu():
    return bool(Llama.__init__.__kwdefaults__["n_gpu_layers"])


def rounding(on_the_cpu):
    """A bound for logits. Vulkan rounds attention's inputs to 16 bits in a batch. A wrong history moves them by 1."""
    return 0.05 if on_a_gpu() else on_the_cpu


def assert_greedy(text, oracle, prompt, max_tokens):
    """On a GPU the text may leave the oracle's, but only where the two best tokens are within rounding."""
    (choice,) = complete(oracle, prompt, max_tokens, logprobs=2)["choices"]
    if on_a_gpu() and text != choice["text"]:
        parting = len(prompt) + len(os.path.commonprefix([text, choice["text"]]))  # noqa: RUF071
        scores = choice["logprobs"]
        n_begun = sum(offset <= parting for offset in scores["text_offset"])
        # Two tokens may start with the same characters, so the choice may have come one token earlier.
        rivals = [list(best.values()) for best in scores["top_logprobs"][:n_begun][-2:]]
        if min(max(pair) - min(pair) for pair in rivals) < 0.02:
            return
    assert text == choice["text"]
