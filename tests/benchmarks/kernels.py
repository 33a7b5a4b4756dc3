"""Our matrix kernels as a multiple of ggml's speed, by weight type and batch width, on random models. Linux only."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gguf import GGMLQuantizationType

from tests.benchmarks import contenders
from tests.benchmarks.speed import header, race, ratio, row, started
from tests.benchmarks.workloads import timed
from tests.support.process import STOCK_KERNELS
from tests.support.tiny_text import RandomFile, add_vocabulary
from tests.support.weights import KINDS, random_weights

WIDTHS = (1, 2, 4, 8, 16, 64)
EMBEDDING, HEADS, LAYERS = 2048, 16, 3
EXPERTS, EXPERTS_USED = 16, 4


def write_model(path, kind, experts):
    """About 200 million weights, far more than a cache holds."""
    file, feed_forward = RandomFile(path, "llama", 0), 768 if experts else 8192
    writer = file.writer
    writer.add_context_length(512)
    writer.add_embedding_length(EMBEDDING)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(feed_forward)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    if experts:
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(EXPERTS_USED)

    def linear(name, *shape):
        stored = random_weights(file.random, kind, *shape, scale=1e-4).stored
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=GGMLQuantizationType[kind])

    file.normal("token_embd.weight", len(add_vocabulary(writer)), EMBEDDING)
    file.norm("output_norm", EMBEDDING)
    suffix, each = ("_exps", (EXPERTS,)) if experts else ("", ())
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        for name in ("attn_norm", "ffn_norm"):
            file.norm(f"{block}.{name}", EMBEDDING)
        for name in ("q", "k", "v", "output"):
            linear(f"{block}.attn_{name}", EMBEDDING, EMBEDDING)
        for name in ("gate", "up"):
            linear(f"{block}.ffn_{name}{suffix}", *each, feed_forward, EMBEDDING)
        linear(f"{block}.ffn_down{suffix}", *each, EMBEDDING, feed_forward)
        if experts:
            file.linear(f"{block}.ffn_gate_inp", EXPERTS, EMBEDDING)
    file.save()


def evaluating(width):
    return lambda library, _round: timed(lambda: library.evaluate(width, max(8 // width, 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--instructions", choices=contenders.INSTRUCTION_SETS, help="build both for only these")
    args = parser.parse_args()
    ours, _ = contenders.limited_to(args.instructions)
    envs = ours, ours | STOCK_KERNELS

    header("Tokens in a step", *WIDTHS)
    for experts, kind in ((experts, kind) for experts in (False, True) for kind in args.only):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            write_model(path := str(Path(folder, "model.gguf")), kind, experts)
            both = started(stack, *(partial(contenders.Library, "", sys.executable, {"model": path}, e) for e in envs))
            row(kind + ", experts" * experts, *(ratio(*race(both, evaluating(width), args.rounds)) for width in WIDTHS))


if __name__ == "__main__":
    main()
