"""How many of MaskBench's JSON schemas are followed exactly, beside llguidance.

    git clone https://github.com/guidance-ai/jsonschemabench
    python -m tests.benchmarks.schemas jsonschemabench/maskbench/data

A schema passes if each of its valid instances can be said, token by token and to the end, and no invalid one can.
"""

import argparse
import json
import random
import statistics
import time
import warnings
from collections import Counter
from pathlib import Path

import llguidance
import llguidance.llamacpp

from llama_cpp import GrammarError, LlamaGrammar
from llama_cpp._native.grammar import as_grammar
from tests.sampling.tools import sampler, vocabulary
from tests.support import models

OUTCOMES = (
    "passes",
    "refuses the schema",
    "forbids a valid instance",
    "allows an invalid one and warns",
    "does not warn",
)


class Ours:
    name = "ours"

    def __init__(self, model, open_objects):
        self.model, self.open_objects = model, open_objects

    def compile(self, schema):
        self.grammar = as_grammar(LlamaGrammar.from_json_schema(json.dumps(schema), open_objects=self.open_objects))

    def allows(self, tokens):
        with sampler(self.model, grammar=self.grammar) as picker:
            try:
                for token in (*tokens, self.model.eos):
                    picker.accept(token)
            except GrammarError as error:
                if "does not allow" in str(error):
                    return False
                raise
        return True


class Llguidance:
    name = f"llguidance {llguidance.__version__}"

    def __init__(self, model):
        self.tokenizer = llguidance.llamacpp.lltokenizer_from_vocab(model.vocab)

    def compile(self, schema):
        grammar = json.dumps({"grammars": [{"json_schema": schema}]})
        self.matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        if self.matcher.is_error():
            raise GrammarError(self.matcher.get_error())

    def allows(self, tokens):
        matcher = self.matcher.deep_copy()
        return matcher.consume_tokens(tokens) and matcher.is_accepting()


def judge(engine, model, case):
    """The outcome, what led to it, and the seconds that the schema took to compile."""
    wrong = {}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        start = time.perf_counter()
        try:
            engine.compile(case["schema"])
            seconds = time.perf_counter() - start
            for test in case.get("tests", ()):
                text = json.dumps(test["data"], ensure_ascii=False).encode(errors="backslashreplace")
                if engine.allows(model.tokenize(text, False, False)) != test["valid"]:
                    wrong[test["valid"]] = test.get("rust_error") or test.get("python_error") or text.decode()
        except GrammarError as error:
            return OUTCOMES[1], str(error), time.perf_counter() - start
    if False in wrong:
        return OUTCOMES[3 if warned else 4], f"{warned and warned[0].message} {wrong[False]}", seconds
    return OUTCOMES[2 if wrong else 0], wrong.get(True), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--skip", type=int, default=0, help="schemas of the shuffled list to pass over")
    parser.add_argument("--closed", action="store_true", help="without open_objects=True")
    parser.add_argument("--verbose", action="store_true", help="say why each of our failures failed")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.json"))
    random.Random(1).shuffle(paths)
    paths = paths[options.skip :][: options.count]

    print("| Engine |", " | ".join(OUTCOMES), "| compiles in, median | slowest |")
    with vocabulary(models.vocab("llama-bpe")) as model:
        for engine in (Ours(model, not options.closed), Llguidance(model)):
            outcomes, times = Counter(), []
            for path in paths:
                outcome, reason, seconds = judge(engine, model, json.loads(path.read_bytes()))
                outcomes[outcome] += 1
                times.append(seconds * 1000)
                if options.verbose and reason and isinstance(engine, Ours):
                    print(f"{path.name}: {outcome}: {reason[:300]!r}")
            counts = " | ".join(str(outcomes[outcome]) for outcome in OUTCOMES)
            print(f"| {engine.name} | {counts} | {statistics.median(times):.1f} ms | {max(times):.0f} ms |")


if __name__ == "__main__":
    main()
