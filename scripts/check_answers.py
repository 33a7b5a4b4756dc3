"""Print a real model's short answer as JSON, or compare it with one that another machine printed."""

import argparse
import json
import statistics
import sys
from pathlib import Path

from llama_cpp import Llama

# Its continuation is much likelier than any other, so rounding does not change it.
PROMPT = "Ünsal's café is open on Monday, Tuesday, Wednesday,"
# Inputs are rounded to 8 bits and sums taken in another order, so no two kinds of CPU agree exactly.
MEAN_LOGPROB_TOLERANCE = 0.15


def answer(model):
    with Llama(model, n_ctx=256, logits_all=True, verbose=False) as llm:
        reply = llm(PROMPT, max_tokens=2, temperature=0, logprobs=1, echo=True)["choices"][0]
        return {
            # Bytes above 127 are negative in a char on x86, and not on ARM.
            "ids": llm.tokenize("naïve café, 日本語 🦙".encode()),
            "text": reply["text"],
            "logprobs": [float(value) for value in reply["logprobs"]["token_logprobs"][1:]],
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--like", type=Path, metavar="FILE", help="the other machine's answer")
    arguments = parser.parse_args()
    ours = answer(arguments.model)
    if arguments.like is None:
        print(json.dumps(ours))
        sys.exit()
    theirs = json.loads(arguments.like.read_text())
    if (ours["ids"], ours["text"]) != (theirs["ids"], theirs["text"]):
        sys.exit(f"FAILED: {ours} is not {theirs}")
    gap = statistics.fmean(abs(a - b) for a, b in zip(ours["logprobs"], theirs["logprobs"], strict=True))
    print(f"The same text, {ours['text']!r}. Its log-probabilities differ by {gap:.3f} on average.")
    sys.exit(None if gap <= MEAN_LOGPROB_TOLERANCE else "FAILED: that is too much.")
