"""Runs this package, llama-cpp-python and llama-server in turn, and prints Markdown tables. Linux only."""

import argparse
import operator
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from tests.benchmarks import contenders, workloads
from tests.benchmarks.contenders import Library
from tests.benchmarks.workloads import WORKLOADS
from tests.support import reference

IMPORT_TIME = "import time; start = time.perf_counter(); import llama_cpp; print(time.perf_counter() - start)"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def summary(values):
    """The median, and half the range as a share of it."""
    median = np.median(values)
    return f"{median:,.{0 if median >= 100 else 1 if median >= 10 else 2}f} ±{np.ptp(values) / 2 / median:.0%}"


def ratio(values, baseline):
    return f"{np.median(values) / np.median(baseline):.2f}"


def race(runners, run, rounds):
    """Each runner's rates. They take turns within a round, and round 0 only warms up."""
    rates = [[] for _ in runners]
    for round in range(rounds + 1):
        for own, runner in zip(rates, runners, strict=True):
            amount, seconds = run(runner, round)
            own.append(amount / seconds)
    return [own[1:] for own in rates]


def started(stack, *makers):
    return [stack.enter_context(closing(make())) for make in makers]


def compare(workload, makers, rounds):
    """`makers` start each contender from a setup. The first is this package, and the last the baseline."""
    setup, bandwidths = workload.make_setup(), []

    def run(runner, round):
        if workload.streams_weights and round and runner is runners[0]:
            bandwidths.append(operator.truediv(*contenders.stream_memory()) / 1e9)
        return workload.run(runner, round)

    with ExitStack() as stack:
        runners = started(stack, *(partial(make, setup) for make in makers))
        *rates, baseline = race(runners, run, rounds)
        peaks = " / ".join(f"{runner.peak_megabytes():.0f}" for runner in runners)
    ratios = [ratio(own, baseline) for own in rates]
    weights = np.median(rates[0]) * os.path.getsize(setup["model"]) / 1e9
    limit = f"{weights:.1f} of {summary(bandwidths)}" if bandwidths else ""
    row(workload.title, workload.unit, *map(summary, [*rates, baseline]), *ratios, limit, peaks)


def compare_servers(makers, rounds):
    setup = WORKLOADS["parallel"].make_setup()

    def stream_to_all(server, round):
        if round == 1:
            server.first_token_seconds.clear()
        prompts = [workloads.counting(100 * round + 10 * client) for client in range(workloads.CLIENTS)]
        return workloads.timed(lambda: server.complete_many(prompts, 128, stream=True))

    header("Server, 8 streaming clients", "tokens/s", "Ratio", "First token, median (ms)", "99th percentile (ms)")
    with ExitStack() as stack:
        servers = started(stack, *(partial(make, setup) for make in makers))
        rates = race(servers, stream_to_all, rounds)
    for server, own in zip(servers, rates, strict=True):
        waits = np.percentile(server.first_token_seconds, [50, 99]) * 1000
        row(server.name, summary(own), ratio(own, rates[1]), *(f"{wait:.0f}" for wait in waits))


def compare_imports(pythons):
    header("`import llama_cpp`", "ms")
    times = {name: [] for name in pythons}
    for _ in range(41):
        for name, python in pythons.items():
            times[name].append(1000 * float(subprocess.check_output([python, "-I", "-c", IMPORT_TIME])))
    for name, own in times.items():
        row(name, summary(own[1:]))


def show_growth(make_library, rounds):
    text = WORKLOADS["greedy"].make_setup()

    def measure(setup, run):
        with closing(make_library(text | setup)) as library:
            return summary(race([library], run, rounds)[0]), f"{library.peak_megabytes():.0f}"

    def generating_after(depth):
        def run(library, _round):
            prompt = workloads.words(depth, 0) + "\n" + workloads.counting(1)
            library.complete(prompt, 1)
            return workloads.timed(lambda: library.complete(prompt, 64)["generated"])

        return run

    header("Words already in the context", "tokens/s", "Peak RSS (MB)")
    for depth in (0, 500, 2000, 6000):
        row(f"{depth:,}", *measure({"n_ctx": depth * 5 // 4 + 256}, generating_after(depth)))
    header("`n_parallel`", "tokens/s, all requests", "Peak RSS (MB)")
    for count in (1, 2, 4, 8, 16):
        row(count, *measure({"n_parallel": count}, workloads.side_by_side(count, 64)))


def main():
    names = [*WORKLOADS, "server", "import", "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names)
    add("--rounds", type=int, default=5)
    add("--no-reference", action="store_true", help="leave out the slowest contender")
    add("--also", metavar="PYTHON", help="add another installation, such as a portable wheel's")
    add("--peer", metavar="PROGRAM", action="append", default=[], help="add another build's or fork's llama-server")
    add("--instructions", choices=contenders.INSTRUCTION_SETS, help="build ours and the pinned server for only these")
    args = parser.parse_args()
    pythons = {"ours": sys.executable} | ({} if args.no_reference else {"reference": reference.python()})
    pythons |= {"other": args.also} if args.also else {}

    our_env, server_env = contenders.limited_to(args.instructions)
    baseline = partial(contenders.llama_server, "llama-server", contenders.pinned_llama_server(), env=server_env)
    makers = {name: partial(Library, name, python, env=our_env) for name, python in pythons.items()}
    makers |= {program: partial(contenders.llama_server, program, program) for program in args.peer}

    if chosen := [WORKLOADS[name] for name in args.only if name in WORKLOADS]:
        ratios = [f"{name} / server" for name in makers]
        header("Work", "Unit", *makers, "llama-server", *ratios, "Our weights, of memory's GB/s", "Peak RSS (MB)")
    for workload in chosen:
        compare(workload, [*makers.values(), baseline], args.rounds)
    if "server" in args.only:
        compare_servers([partial(contenders.our_server, env=our_env), baseline], args.rounds)
    if "import" in args.only:
        compare_imports(pythons)
    if "growth" in args.only:
        show_growth(makers["ours"], args.rounds)


if __name__ == "__main__":
    main()
