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
CONTACT_FIELDS = {
    "full_name": {"type": "string"},
    "age_in_years": {"type": "integer"},
    "home_city": {"type": "string"},
    "job_title": {"type": "string"},
    "is_married": {"type": "boolean"},
    "contact_by": {"enum": ["telephone", "email", "letter"]},
}
CONTACT = {"type": "object", "properties": CONTACT_FIELDS, "required": [*CONTACT_FIELDS], "additionalProperties": False}
CLIENTS = 8


class Workload(NamedTuple):
    title: str
    unit: str
    # Makes the models on first use, and returns the options of a contender.
    make_setup: Callable
    # Takes a contender and the round's number, and returns how much work was done and the seconds it took.
    run: Callable
    # Whether each token reads all weights once, so that memory sets a limit.
    streams_weights: bool = False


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


def reading(n_words):
    return lambda contender, round: timed(lambda: contender.complete(f"{round} {words(n_words, round)}", 1)["prompt"])


def side_by_side(clients, max_tokens):
    prompts = lambda round: [counting(1000 * round + 10 * client) for client in range(clients)]  # noqa: E731
    return lambda contender, round: timed(lambda: contender.complete_many(prompts(round), max_tokens))


def filling(contender, round):
    """Three records. As in an extraction job, they share their instructions, and each brings a text of its own."""

    def fill(rng):
        name = f"{rng.choice(['Maria', 'Tom', 'Aiko', 'Omar'])} {rng.choice(['Keller', 'Smith', 'Tanaka', 'Rossi'])}"
        prompt = (
            f"<|im_start|>system\nAnswer in JSON, with the keys {', '.join(CONTACT_FIELDS)}.<|im_end|>\n"
            f"<|im_start|>user\n{name}, {rng.randrange(20, 70)}, is a married "
            f"{rng.choice(['nurse', 'bus driver', 'teacher'])} from {rng.choice(['Oslo', 'Lima', 'Boston'])} "
            f"who prefers {rng.choice(['email', 'letters'])}.<|im_end|>\n<|im_start|>assistant\n"
        )
        return contender.complete(prompt, 200, schema=CONTACT)["generated"]

    return timed(lambda: sum(fill(random.Random(3 * round + record)) for record in range(3)))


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


def small(**options):
    return lambda: {"model": models.smollm(), "n_ctx": 2048, **options}


def large(quantization, **options):
    return lambda: {"model": models.smollm_large(quantization), "n_ctx": 2048, **options}


def encoder():
    return {"model": models.minilm(), "embedding": True}


def vision():
    return {"model": models.smolvlm().model, "mmproj": models.smolvlm().mmproj, "n_ctx": 2048}


def count_on(round):
    return counting(100 * round)


def people(round):
    return f"{round + 40} people, as JSON:\n"


def copying(round):
    return f"# Version {round}\n{CODE}\n# The same again\n{CODE[:120]}"


RATE = "tokens/s"
WORKLOADS = {
    "q4-greedy": Workload("1.7B Q4_K_M: 128 tokens, greedy", RATE, large("Q4_K_M"), generating(count_on, 128), True),
    "q4-prompt": Workload("1.7B Q4_K_M: a prompt of about 250 tokens", RATE, large("Q4_K_M"), reading(238)),
    "q4-parallel": Workload(
        "1.7B Q4_K_M: 4 requests at once", RATE, large("Q4_K_M", n_parallel=4), side_by_side(4, 64)
    ),
    "q4-schema": Workload("1.7B Q4_K_M: filling a schema of six fields", RATE, large("Q4_K_M"), filling),
    "q8-greedy": Workload("1.7B Q8_0: 128 tokens, greedy", RATE, large("Q8_0"), generating(count_on, 128), True),
    "q8-prompt": Workload("1.7B Q8_0: a prompt of about 250 tokens", RATE, large("Q8_0"), reading(238)),
    "greedy": Workload("135M: 256 tokens, greedy", RATE, small(), generating(count_on, 256), True),
    "stream": Workload("135M: 1,500 tokens, streamed", RATE, small(), generating(count_on, 1500, stream=True)),
    "prompt": Workload("135M: a prompt of about 1,000 tokens", RATE, small(), reading(950)),
    "schema": Workload("135M: 256 tokens under a JSON schema", RATE, small(), generating(people, 256, schema=PEOPLE)),
    "logprobs": Workload("135M: top-5 logprobs", RATE, small(logprobs=True), generating(count_on, 128, logprobs=5)),
    "lookup": Workload("135M: repeating code, with prompt lookup", RATE, small(lookup=True), generating(copying, 256)),
    "parallel": Workload("135M: 8 requests at once", RATE, small(n_parallel=CLIENTS), side_by_side(CLIENTS, 128)),
    "embed": Workload("Embedding 512 short texts", "texts/s", encoder, embedding),
    "image": Workload("First answer on an image", "answers/s", vision, looking()),
    "follow-up": Workload("A follow-up on that image", "answers/s", vision, looking(follow_up)),
    "image-again": Workload("The same image behind other text", "answers/s", vision, looking(other_text)),
}
