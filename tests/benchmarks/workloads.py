"""The jobs of the speed benchmark, written once against the few calls that every contender offers."""

import base64
import inspect
import io
import json
import random
import textwrap
import time
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image, ImageDraw

from tests.support import models

WORDS = inspect.getdoc(json).split() + textwrap.TextWrapper.__doc__.split()
CODE = """class Inventory:
    def __init__(self, capacity):
        self.capacity = capacity
        self.items = {}
        self.history = []

    def add(self, name, count=1):
        if self.total() + count > self.capacity:
            raise ValueError(f"no room for {count} of {name}")
        self.items[name] = self.items.get(name, 0) + count
        self.history.append(("add", name, count))

    def remove(self, name, count=1):
        if self.items.get(name, 0) < count:
            raise KeyError(f"only {self.items.get(name, 0)} of {name} left")
        self.items[name] -= count
        if not self.items[name]:
            del self.items[name]
        self.history.append(("remove", name, count))

    def total(self):
        return sum(self.items.values())

    def most_common(self, limit=3):
        ranked = sorted(self.items.items(), key=lambda pair: -pair[1])
        return [name for name, count in ranked[:limit]]

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        lines.append(f"free: {self.capacity - self.total()}")
        return ", ".join(lines)
"""
PEOPLE = {
    "type": "array",
    "minItems": 40,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
        "required": ["name", "age", "city"],
    },
}
CLIENTS = 8


class Workload(NamedTuple):
    title: str
    unit: str
    setup: dict
    # Takes a contender and the round's number, and returns how much work was done and the seconds it took.
    run: Callable


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def counting(start):
    """A prompt that a greedy model continues without end."""
    return ", ".join(str(start + step) for step in range(8)) + ","


def words(count, seed):
    return " ".join(random.Random(seed).choices([word for word in WORDS if word.isalpha()], k=count))


def generating(prompt_for, max_tokens, **options):
    def run(contender, round):
        count, seconds = timed(lambda: contender.complete(prompt_for(round), max_tokens, **options)["generated"])
        assert count == max_tokens, f"{contender.name} stopped after {count} tokens"
        return count, seconds

    return run


def long_prompt(contender, round):
    return timed(lambda: contender.complete(f"{round} {words(950, round)}", 1)["prompt"])


def side_by_side(contender, round):
    return timed(lambda: contender.complete_many([counting(100 * round + 10 * i) for i in range(CLIENTS)], 128))


def embedding(contender, round):
    return timed(lambda: contender.embed([words(6 + i % 15, 512 * round + i) for i in range(512)]))


def picture(seed):
    rng, image, file = random.Random(seed), Image.new("RGB", (512, 512), "white"), io.BytesIO()
    for _ in range(6):
        x, y = rng.randrange(400), rng.randrange(400)
        ImageDraw.Draw(image).ellipse((x, y, x + 110, y + 110), tuple(rng.choices(range(256), k=3)))
    image.save(file, "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
    }


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def looking(then=None):
    """The first answer on a new picture or, with `then`, the request after it."""

    def run(contender, round):
        image = picture(round)
        first = [user(image, "Describe this picture in detail.")]
        answer, seconds = timed(lambda: contender.chat(first, 16))
        if then:
            _, seconds = timed(lambda: contender.chat(then(first, answer, image), 16))
        return 1, seconds

    return run


def follow_up(first, answer, _image):
    return [
        *first,
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        user("Describe its colours in detail."),
    ]


def other_text(_first, _answer, image):
    return [user("Here is a drawing. ", image, "Describe its colours in detail.")]


def workloads():
    text = {"model": models.smollm(), "n_ctx": 2048}
    vision = {"model": models.smolvlm().model, "mmproj": models.smolvlm().mmproj, "n_ctx": 2048}
    count_on = lambda round: counting(100 * round)  # noqa: E731
    people = lambda round: f"{round + 40} people, as JSON:\n"  # noqa: E731
    copying = lambda round: f"# Version {round}\n{CODE}\n# The same again\n{CODE[:120]}"  # noqa: E731
    return {
        "greedy": Workload("256 tokens, greedy", "tokens/s", text, generating(count_on, 256)),
        "stream": Workload("1,500 tokens, streamed", "tokens/s", text, generating(count_on, 1500, stream=True)),
        "prompt": Workload("A prompt of about 1,000 tokens", "tokens/s", text, long_prompt),
        "schema": Workload("256 tokens under a JSON schema", "tokens/s", text, generating(people, 256, schema=PEOPLE)),
        "logprobs": Workload(
            "Top-5 logprobs", "tokens/s", text | {"logprobs": True}, generating(count_on, 128, logprobs=5)
        ),
        "lookup": Workload(
            "Repeating code, with prompt lookup", "tokens/s", text | {"lookup": True}, generating(copying, 256)
        ),
        "parallel": Workload("8 requests at once", "tokens/s", text | {"n_parallel": CLIENTS}, side_by_side),
        "embed": Workload(
            "Embedding 512 short texts", "texts/s", {"model": models.minilm(), "embedding": True}, embedding
        ),
        "image": Workload("First answer on an image", "answers/s", vision, looking()),
        "follow-up": Workload("A follow-up on that image", "answers/s", vision, looking(follow_up)),
        "image-again": Workload("The same image behind other text", "answers/s", vision, looking(other_text)),
    }
