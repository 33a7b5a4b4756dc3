"""For scripts/check-gpu: a GPU's memory through a model's life, or the speed beside llama-server."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from functools import partial

from llama_cpp._native import gpu, system
from tests.benchmarks import contenders, workloads
from tests.benchmarks.speed import header, race, ratio, row, started, summary
from tests.gpu import meters, sized_models
from tests.gpu.bench import Bench, look
from tests.gpu.meters import MIB
from tests.support.models import Pair
from tests.support.process import run_python

N_CLIENTS = 4


def watch_memory(model, mmproj):
    """In a process of its own, which has not yet started the GPU's runtime."""
    meter, pair = meters.of_this_process(), Pair(model, mmproj)
    at_first = meter.used()

    def show(moment, least=0, most=None):
        used = meter.used() - at_first
        is_right = least <= used and (most is None or used <= most)
        bound = f"at most {most / MIB:,.1f}" if most is not None else f"at least {least / MIB:,.1f}" if least else ""
        row(moment, f"{used / MIB:,.1f}", bound, "ok" if is_right else "FAILED")
        return used

    header("Moment", f"VRAM in MiB, {meter.title}", "Bound", "")
    row("Before (the rows below come on top of this)", f"{at_first / MIB:,.1f}", "", "")
    # First, while this process has no runtime of its own to hide the worker's behind.
    bench = Bench(pair, warm_up=False)
    with bench.load(isolated=True) as llm:
        look(llm)
        show("Isolated, loaded", least=bench.all_bytes)
    show("After the isolated `close()`", most=meter.slack)

    with bench.load() as llm:
        look(llm)
        loaded = show("Loaded, after a picture", least=bench.all_bytes)
    # What the runtime keeps cannot be known beforehand. The next round shows that it does not grow.
    runtime = show("After `close()`: the runtime", most=loaded - bench.all_bytes if meter.slack else 0)
    with bench.load() as llm:
        look(llm)
        loaded = show("Loaded again", least=runtime + bench.all_bytes)
        llm.chat_handler.close()
        show("After the handler's `close()`", most=loaded - bench.projector_bytes)
        look(llm, 1)
        llm.sleep()
        show("After `sleep()`", most=runtime + meter.slack)
        look(llm, 2)
        show("Awake", least=runtime + bench.all_bytes)
    show("After the second `close()`", most=runtime + meter.slack)


def compare_speed(pair, server, n_tokens, rounds):
    def generate(contender, round):
        return workloads.timed(lambda: contender.complete(workloads.count_on(round), n_tokens)["generated"])

    # With the CPU's backend linked in, llama-server loads the others only when it is told of a device.
    devices = ",".join(device.name for device in system.devices() if device.name != "CPU")
    text = {"model": pair.model, "n_ctx": 4096, "n_gpu_layers": 999, "devices": devices}
    groups = [
        (text, [(f"{n_tokens} tokens, greedy", generate), ("A prompt", workloads.reading(n_tokens))], "tokens/s"),
        (
            text | {"n_parallel": N_CLIENTS},
            [(f"{N_CLIENTS} requests at once", workloads.side_by_side(N_CLIENTS, n_tokens))],
            "tokens/s",
        ),
        (text | {"mmproj": pair.mmproj}, [("First answer on an image", workloads.looking())], "answers/s"),
    ]
    header("Work", "Unit", "ours", "llama-server", "Ratio")
    makers = (
        partial(contenders.Library, "ours", sys.executable, flags=()),
        partial(contenders.llama_server, "llama-server", server),
    )
    for setup, jobs, unit in groups:
        with ExitStack() as stack:
            runners = [start_on_the_gpu(stack, make, setup) for make in makers]
            for title, run in jobs:
                own, baseline = race(runners, run, rounds)
                row(title, unit, summary(own), summary(baseline), ratio(own, baseline))


def start_on_the_gpu(stack, make, setup):
    """llama-server goes on without a word when it finds no GPU."""
    meter = meters.of_this_process()
    before = meter.used()
    (runner,) = started(stack, partial(make, setup))
    runner.complete("A", 1)
    assert meter.used() - before > os.path.getsize(setup["model"]) / 2, f"{runner.name} is not on the GPU"
    return runner


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--beside", metavar="PROGRAM", help="compare the speed with this llama-server, instead of watching memory")
    add("--size", choices=sized_models.SHAPES, default="large", help="of the random model, and of the work")
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (meter_class := meters.for_this_machine()):
        sys.exit(f"There is no CUDA or Vulkan GPU to watch. {' '.join(gpu.reasons_for_none())}")
    named = os.environ.get("MODEL"), os.environ.get("MMPROJ")
    pair = Pair(*named) if all(named) else sized_models.pair(args.size)

    with tempfile.TemporaryDirectory() as folder:
        os.environ |= meter_class.environment(folder)
        if args.beside:
            compare_speed(pair, args.beside, 256 if args.size == "large" else 16, args.rounds)
            return
        print(*(f"{device.name}: {device.description}" for device in system.devices()), sep="\n")
        print(*(f"{path}: {os.path.getsize(path) / MIB:,.1f} MiB" for path in pair), sep="\n", flush=True)
        code = "import sys; from tests.benchmarks.gpu import watch_memory; watch_memory(*sys.argv[1:])"
        print(table := run_python(code, *pair, timeout=1800).stdout, end="", flush=True)
    if "FAILED" in table:
        sys.exit("The GPU's memory was not within its bounds.")


if __name__ == "__main__":
    main()
