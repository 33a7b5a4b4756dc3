"""Memory, descriptors and threads over a long mixed run, beside llama-cpp-python's. Linux only.

python -m tests.benchmarks.soak [--requests 10000] [--loads 200] [--plot docs/soak.svg]
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.media import samples
from tests.support import models, reference
from tests.support.venvs import run_isolated

# Both libraries run this text. Its bad requests are only those that llama-cpp-python survives.
WORKER = """
import collections, json, os, random, sys
from llama_cpp import Llama
from llama_cpp.llama_chat_format import MTMDChatHandler

model, mmproj, pictures, n_requests, n_loads = json.loads(sys.argv[1])
chance = random.Random(0)


def load():
    handler = MTMDChatHandler(clip_model_path=mmproj, verbose=False)
    return Llama(model, chat_handler=handler, n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False)


def complete(llm, repeats=1, **options):
    return llm(f"Question {chance.random()}: " * repeats, max_tokens=4, **options)


def look(llm, *extra, text="What is this?", **options):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in (chance.choice(pictures), *extra)]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    return llm.create_chat_completion(messages, max_tokens=4, **options)


def close_early(stream):
    next(stream)
    stream.close()


REQUESTS = {
    "completion": (20, complete),
    "stream": (15, lambda llm: list(complete(llm, stream=True))),
    "picture": (10, look),
    "bad: prompt too long": (10, lambda llm: complete(llm, repeats=40)),
    "bad: second picture broken": (10, lambda llm: look(llm, "data:image/png;base64,AAAA")),
    "bad: picture and text too long": (5, lambda llm: look(llm, text="x" * 600)),
    "aborted: stream closed": (10, lambda llm: close_early(complete(llm, stream=True))),
    "aborted: stream dropped": (10, lambda llm: next(complete(llm, stream=True))),
    "aborted: picture stream closed": (5, lambda llm: close_early(look(llm, stream=True))),
    "aborted: picture stream never read": (5, lambda llm: look(llm, stream=True)),
}


def measure():
    with open("/proc/self/statm") as statm:
        mebibytes = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    return mebibytes, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


llm, surprises = load(), collections.Counter()
weights = [weight for weight, _ in REQUESTS.values()]
for _ in range(n_loads):
    for name in chance.choices(list(REQUESTS), weights, k=n_requests // n_loads):
        try:
            REQUESTS[name][1](llm)
            raised = False
        except Exception:
            raised = True
        surprises[name] += raised != name.startswith("bad")
    second = load()
    look(second)
    second.close()
    del second
    print(json.dumps(measure()))
print(json.dumps(+surprises))
"""

MEASURES = ("RSS, MiB", "Open descriptors", "Threads")
COLOURS = {"llama-cpp-python 0.3.38": "#d55e00", "this package": "#0072b2"}
WIDTH, HEIGHT, LEFT, TOP, GAP = 230, 150, 50, 55, 60


def soak(interpreter, n_requests, n_loads):
    """One row of `MEASURES` after each load cycle."""
    pictures = [
        samples.data_uri(samples.encoded(samples.noise(seed, (8, 8)).resize((256, 256), 0))) for seed in range(8)
    ]
    settings = json.dumps([*models.tiny_vision(), pictures, n_requests, n_loads])
    output = run_isolated(interpreter, WORKER, settings, timeout=3600, env={"OPENBLAS_NUM_THREADS": "1"}).stdout
    *rows, surprises = map(json.loads, output.splitlines())
    if surprises:
        print(f"{interpreter}: good requests that raised, or bad ones that did not: {surprises}")
    return rows


def panel(column, runs, n_requests):
    top = max(row[column] for rows in runs.values() for row in rows) * 1.15
    yield f'<g transform="translate({LEFT + column * (WIDTH + GAP)},{TOP})">'
    yield f'<text y="-8">{MEASURES[column]}</text><path d="M0 0V{HEIGHT}H{WIDTH}" fill="none" stroke="#888"/>'
    for value in (0, round(top / 1.15)):
        yield f'<text x="-6" y="{HEIGHT * (1 - value / top) + 4:.0f}" text-anchor="end">{value}</text>'
    yield f'<text x="{WIDTH}" y="{HEIGHT + 16}" text-anchor="end">{n_requests:,} requests</text>'
    for (name, rows), stroke in zip(runs.items(), (4, 1.5), strict=True):
        points = [
            f"{WIDTH * i / len(rows):.0f},{HEIGHT * (1 - row[column] / top):.1f}" for i, row in enumerate(rows, 1)
        ]
        yield f'<polyline points="{" ".join(points)}" fill="none" stroke="{COLOURS[name]}" stroke-width="{stroke}"/>'
    yield "</g>"


def plot(runs, n_requests):
    size = f'width="{len(MEASURES) * (WIDTH + GAP) + 10}" height="{TOP + HEIGHT + 30}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    for place, name in enumerate(runs):
        yield f'<text x="{LEFT + 200 * place}" y="20" fill="{COLOURS[name]}" font-weight="bold">{name}</text>'
    for column in range(len(MEASURES)):
        yield from panel(column, runs, n_requests)
    yield "</svg>\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--loads", type=int, default=200)
    parser.add_argument("--plot", type=Path, default=Path("docs/soak.svg"))
    options = parser.parse_args()
    with ThreadPoolExecutor() as pool:
        results = pool.map(
            lambda python: soak(python, options.requests, options.loads), [reference.python(), sys.executable]
        )
        runs = dict(zip(COLOURS, results, strict=True))
    for name, rows in runs.items():
        for column, measure in enumerate(MEASURES):
            tenth, half, end = (rows[index][column] for index in (len(rows) // 10, len(rows) // 2, -1))
            print(f"{name}, {measure}: {tenth:.1f} after a tenth, {half:.1f} after half, {end:.1f} at the end")
    options.plot.write_text("\n".join(plot(runs, options.requests)))


if __name__ == "__main__":
    main()
