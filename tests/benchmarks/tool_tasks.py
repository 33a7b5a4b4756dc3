"""How many small tasks with tools a model finishes, served by this package and by llama-server.

The tasks and their answers are model-written. A task is finished if the model makes exactly the calls that it needs and
then gives the right answer in words.
"""

import argparse
import json
import re
from collections import Counter
from contextlib import closing

from tests.benchmarks import contenders
from tests.support import models

MOST_REPLIES = 4
TEMPERATURES = {"oslo": 4, "cairo": 37, "lima": 19, "tokyo": 23, "perth": 31}
STOCK = {"hammer": 58, "lamp": 213, "chair": 76, "kettle": 149}
HOMES = {"anna": "Oslo", "omar": "Cairo", "rosa": "Lima", "ken": "Tokyo"}
# Each has its description, its parameters' types, and what it does.
TOOLS = {
    "add": ("Add two numbers", {"a": "integer", "b": "integer"}, lambda a, b: a + b),
    "multiply": ("Multiply two numbers", {"a": "integer", "b": "integer"}, lambda a, b: a * b),
    "get_temperature": ("The temperature in a city now", {"city": "string"}, lambda city: TEMPERATURES[city.lower()]),
    "get_stock": ("How many of an item are in stock", {"item": "string"}, lambda item: STOCK[item.lower().rstrip("s")]),
    "get_home": ("The city in which a user lives", {"user": "string"}, lambda user: HOMES[user.lower()]),
}
# The question, the number of calls that it needs, and a word of the answer.
TASKS = [
    ("What is 1234 plus 4321? Use the add tool.", 1, "5555"),
    ("Add 8071 and 1946.", 1, "10017"),
    ("Use a tool to multiply 317 by 29.", 1, "9193"),
    ("What is 4812 times 73?", 1, "351276"),
    ("How warm is it in Cairo right now?", 1, "37"),
    ("Tell me the current temperature in Oslo.", 1, "4"),
    ("I am flying to Perth today. What is the temperature there?", 1, "31"),
    ("How many of the item lamp are in stock?", 1, "213"),
    ("Check the stock of the kettle, please.", 1, "149"),
    ("Do we still have a hammer in stock? How many?", 1, "58"),
    ("In which city does the user Rosa live?", 1, "lima"),
    ("Look up the home of the user Ken.", 1, "tokyo"),
    ("Add 512 and 377, then multiply the sum by 13. Use the tools.", 2, "11557"),
    ("Multiply 46 by 87, and then add 1905 to the result. Use the tools.", 2, "5907"),
    ("Find out where the user Omar lives, and then the temperature in that city.", 2, "37"),
    ("What is the temperature in the city where the user Rosa lives?", 2, "19"),
    ("Look up the home of Ken, then tell me how warm it is there.", 2, "23"),
    ("Get the stock of the chair, then multiply it by 41 with the tool.", 2, "3116"),
    ("Check the stock of the lamp, and then add 688 to it with the tool.", 2, "901"),
    ("Get the temperatures in Lima and in Tokyo, and tell me both.", 2, "23"),
    ("What is the capital of France?", 0, "paris"),
    ("Say hello to me.", 0, "hello"),
    ("Which planet is known as the red planet?", 0, "mars"),
    ("Who wrote Romeo and Juliet?", 0, "shakespeare"),
    ("What is the opposite of tall?", 0, "short"),
    ("Which colour do blue and yellow paint make?", 0, "green"),
    ("Translate the word cat into Spanish.", 0, "gato"),
    ("Which is the largest ocean?", 0, "pacific"),
    ("What do bees make?", 0, "honey"),
    ("Which day comes after Monday?", 0, "tuesday"),
]


def definitions():
    for name, (description, types, _) in TOOLS.items():
        properties = {key: {"type": kind} for key, kind in types.items()}
        parameters = {"type": "object", "properties": properties, "required": list(types)}
        yield {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def result_of(function):
    try:
        return str(TOOLS[function["name"]][2](**json.loads(function["arguments"])))
    except (KeyError, TypeError, ValueError) as error:
        return f"Error: {error!r}"


def converse(server, question):
    """The calls that were made, and the answer if one came."""
    messages, calls = [{"role": "user", "content": question}], []
    for _ in range(MOST_REPLIES):
        body = {
            "messages": messages,
            "tools": [*definitions()],
            "temperature": 0,
            "repeat_penalty": 1,
            "max_tokens": 80,
        }
        message = json.load(server.request("POST", "/v1/chat/completions", body))["choices"][0]["message"]
        if not message.get("tool_calls"):
            return calls, message["content"]
        messages.append(message)
        for call in message["tool_calls"]:
            calls.append(call["function"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result_of(call["function"])})
    return calls, ""


def measure(server):
    finished, asked = Counter(), Counter(n_calls for _, n_calls, _ in TASKS)
    for question, n_calls, word in TASKS:
        calls, answer = converse(server, question)
        passed = len(calls) == n_calls and word in re.findall(r"[a-z]+|\d+", answer.lower().replace(",", ""))
        finished[n_calls] += passed
        print(
            "  ok  " if passed else "  FAIL", repr(question), [call["name"] for call in calls], repr(answer), flush=True
        )
    print(server.name, *(f"{finished[count]} of {asked[count]} with {count} calls;" for count in asked))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["ours", "llama-server"])
    parser.add_argument("--peer", metavar="PROGRAM", help="a llama-server, in place of building the pinned one")
    args = parser.parse_args()
    setup = {"model": models.smollm_large("Q4_K_M"), "n_ctx": 2048, "n_parallel": 1}
    if args.only != "llama-server":
        with closing(contenders.our_server(setup)) as server:
            measure(server)
    if args.only != "ours":
        with closing(
            contenders.llama_server("llama-server", args.peer or contenders.pinned_llama_server(), setup)
        ) as server:
            measure(server)


if __name__ == "__main__":
    main()
