"""What `isolated=True` costs: the same work in this process and through a worker, in turn."""

import argparse
import sys
import time
from contextlib import ExitStack
from functools import partial

import numpy as np

from llama_cpp import Llama
from tests.benchmarks.contenders import Library
from tests.benchmarks.speed import header, race, row, started, summary
from tests.benchmarks.workloads import RATE, WORKLOADS, Workload, count_on, generating, small
from tests.support import models

# Many short rounds, since a shared machine's speed drifts by more than the cost.
STREAM = Workload("135M: 64 tokens, streamed", RATE, small(), generating(count_on, 64, stream=True))


def milliseconds_to_load(isolated):
    start = time.perf_counter()
    with Llama(models.smollm(), n_ctx=2048, verbose=False, isolated=isolated):
        return 1000 * (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="streaming gets ten times as many")
    args = parser.parse_args()

    header("Work", "Unit", "In this process", "Isolated", "Median of the rounds' ratios")
    for workload in (STREAM, *map(WORKLOADS.get, ("parallel", "embed", "image"))):
        setups = [workload.make_setup() | {"isolated": isolated} for isolated in (False, True)]
        with ExitStack() as stack:
            libraries = started(stack, *(partial(Library, "ours", sys.executable, setup) for setup in setups))
            here, apart = race(libraries, workload.run, args.rounds * (10 if workload is STREAM else 1))
        row(workload.title, workload.unit, summary(here), summary(apart), f"{np.median(np.divide(apart, here)):.2f}")
    here, apart = np.transpose([list(map(milliseconds_to_load, (False, True))) for _ in range(args.rounds + 1)][1:])
    row("135M: a load", "ms", summary(here), summary(apart), f"+{np.median(apart) - np.median(here):.0f} ms")


if __name__ == "__main__":
    main()
