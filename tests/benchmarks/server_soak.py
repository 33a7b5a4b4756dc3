"""A bounded soak of the real server on loopback: python -m tests.benchmarks.server_soak

Exits with 1 on a 5xx, a wrong status or answer, a traceback in the log, a handle left over, or growing memory.
"""

import argparse
import base64
import http.client
import io
import itertools
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from PIL import Image

from tests.support import models
from tests.support.server import QUIET, events, serving

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GREEDY = {"temperature": 0, "repeat_penalty": 1}
MOST_BODY_BYTES = 100_000
ROUNDS, WARM_UP_ROUNDS = 10, 4
MOST_GROWTH_MIB = 8
# Batching changes logits in their last digits, so an answer is compared only while its best token leads by this.
CLEAR_LEAD = 0.1


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


BAD = [
    (TEXT, {"prompt": "x" * 3000}, 400),
    (CHAT, user("x" * 3000), 400),
    (TEXT, {"grammar": "root ::= ("}, 400),
    (TEXT, {"prompt": [10**6]}, 400),
    (TEXT, {"top_p": "high"}, 400),
    (CHAT, {**user("a"), "response_format": {"type": "json_object", "schema": {"$ref": "#/no"}}}, 400),
    (CHAT, {"messages": [{"role": 1}]}, 400),
    (CHAT, user([picture("data:image/png;base64,AAAA")]), 400),
    (CHAT, user([picture("photo.jpg")]), 400),
    ("/extras/detokenize", {"tokens": [-1]}, 400),
    ("/v1/embeddings", {"input": "a"}, 400),
    (TEXT, {"a": json.loads("[" * 300 + "]" * 300)}, 400),
    (TEXT, {"prompt": "x" * MOST_BODY_BYTES}, 413),
    ("/v1/nothing", {}, 404),
]


def question(chance):
    """Text, chat or a picture, after one of a few beginnings that requests then share."""
    text = f"Rule {chance.randrange(4)}. " * chance.choice([0, 8]) + str(chance.getrandbits(40))
    kind = chance.randrange(5)
    if kind < 2:
        return TEXT, {"prompt": text}
    if kind < 4:
        return CHAT, user(text)
    file = io.BytesIO()
    Image.frombytes("RGB", (16, 16), chance.randbytes(768)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return CHAT, user([picture(url), {"type": "text", "text": text}])


def known_answers(server, count):
    """(path, body, answer) as the idle server gives them, each of 6 to 16 tokens and unlike all the others."""
    chance, known = random.Random(0), {}
    while len(known) < count:
        path, body = question(chance)
        scored = {"logprobs": 2} if path == TEXT else {"logprobs": True, "top_logprobs": 2}
        logprobs = server.post(path, max_tokens=16, **body, **GREEDY, **scored).json()["choices"][0]["logprobs"]
        tops = logprobs.get("top_logprobs") or [
            {other["token"]: other["logprob"] for other in entry["top_logprobs"]} for entry in logprobs["content"]
        ]
        clear = list(itertools.takewhile(lambda top: max(top.values()) - min(top.values()) > CLEAR_LEAD, tops))
        if len(clear) >= 6:
            answer = "".join(max(top, key=top.get) for top in clear)
            known[answer] = path, {**body, **GREEDY, "max_tokens": len(clear)}, answer
    return list(known.values())


def post(server, path, body):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)) as connection:
        connection.request("POST", path, json.dumps(body).encode(), server.headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def text_of(chunk):
    choice = chunk["choices"][0]
    return choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""


def one_request(server, known, number):
    """The kind of request, and what went wrong with it, if anything did."""
    chance = random.Random(number)
    path, body, answer = chance.choice(known)
    stream = chance.random() < 0.5
    if number % 6 == 0:
        path, body, expected = chance.choice(BAD)
        status, text = post(server, path, body | {"stream": stream})
        return "bad", None if status == expected and "error" in json.loads(text) else f"{status} {text[:200]}"
    if number % 6 == 3:
        return "hung up", hang_up(server, path, body | {"max_tokens": None, "stream": stream}, chance)
    status, text = post(server, path, body | {"stream": stream, "model": str(number)})
    if status != 200:
        return "good", f"{status} {text[:200]}"
    chunks = events(text) if stream else [json.loads(text)]
    got = "".join(map(text_of, chunks)), {chunk["model"] for chunk in chunks}, len({chunk["id"] for chunk in chunks})
    return "good", None if got == (answer, {str(number)}, 1) else f"expected {answer!r}, got {got}"


def hang_up(server, path, body, chance):
    """In the middle of the body, at once, after a while, or in the middle of the stream."""
    request = server.raw_request(path, json.dumps(body).encode())
    moment = chance.randrange(4)
    with server.send_bytes(request[:-5] if moment == 0 else request) as connection:
        if moment == 3 and body["stream"]:
            connection.settimeout(300)
            head = connection.recv(12)
            return None if head == b"HTTP/1.1 200" else repr(head)
        time.sleep(chance.random() * 0.5 if moment > 1 else 0)
    return None


def soak(requests, clients, questions):
    model, mmproj = models.tiny_vision()
    settings = {"model": model, "mmproj_path": mmproj, "max_body_bytes": MOST_BODY_BYTES, **QUIET}
    with serving(key="soak", **settings) as server, ThreadPoolExecutor(clients) as pool:
        known, process = known_answers(server, questions), server.interpreter
        handles, kinds, problems, resident = server.metric("live_handles"), Counter(), [], []
        started = time.perf_counter()
        for index in range(ROUNDS):
            numbers = range(requests * index // ROUNDS, requests * (index + 1) // ROUNDS)
            outcomes = pool.map(partial(one_request, server, known), numbers)
            for number, (kind, problem) in zip(numbers, outcomes, strict=True):
                kinds[kind] += 1
                problems += [f"request {number}: {problem}"] if problem else []
            server.wait_for(running=0)
            resident.append(round(process.memory_info().rss / 2**20, 1))
        statuses = {status: int(server.metric("requests_total", status=str(status))) for status in (429, 499, 500, 503)}
        if statuses[500] or statuses[503] or "Traceback" in server.log:
            problems.append(f"the server failed:\n{server.log[server.log.find('Traceback') :][:3000]}")
        if left := server.metric("live_handles") - handles:
            problems.append(f"{left} native objects are left over")
        return {
            "requests": dict(kinds),
            "statuses": statuses,
            "cancelled": int(server.metric("requests_cancelled_total")),
            "seconds": round(time.perf_counter() - started),
            "resident_mib": resident,
            "threads": process.num_threads(),
            "problems": problems,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    report = soak(args.requests, args.clients, questions=200)
    growth = report["resident_mib"][-1] - report["resident_mib"][WARM_UP_ROUNDS - 1]
    if growth > MOST_GROWTH_MIB:
        report["problems"].append(f"resident memory grew by {growth:.1f} MiB after round {WARM_UP_ROUNDS}")
    for name, value in report.items():
        print(f"{name}: {value}")
    sys.exit(bool(report["problems"]))


if __name__ == "__main__":
    main()
