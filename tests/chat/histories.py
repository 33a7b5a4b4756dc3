"""Histories as agents send them, written with a letter for each message."""

import json
import re
from itertools import count

from tests.support import models

# These speak or translate one text, and hold no conversation.
NO_CHATS = re.compile("-tts|ASR|translategemma")
TEMPLATES = sorted(
    path.stem for path in (models.LLAMA_CPP_MODELS / "templates").glob("*.jinja") if not NO_CHATS.search(path.stem)
)
ROLES = {"s": "system", "d": "developer", "u": "user", "t": "tool", "g": "function", "j": "tool"}


def history(letters):
    """The messages, and the texts that a prompt must show.

    s, d, u, a and t are system, developer, user, assistant and tool; a capital has its text in two parts. The assistant
    also has c: a call, p: two in parallel, w: words and a call, r: those with reasoning, o: arguments as an object,
    n: empty arguments, e: no content, k: a thinking part, and f: a function_call, whose result is g. j is a result
    that is JSON data.
    """
    texts, messages, unanswered = [], [], []
    ids = (f"call_{number}" for number in count())

    def text():
        texts.append(f"Text{len(texts)}here")
        return texts[-1]

    def function(letter):
        arguments = "" if letter == "n" else {"city": {"names": [text()]} if letter == "o" else text()}
        return {"name": "get_weather", "arguments": arguments if letter in "on" else json.dumps(arguments)}

    for letter in letters:
        message = {"role": ROLES.get(letter.lower(), "assistant"), "content": None if letter in "cponef" else text()}
        if letter.isupper():
            message["content"] = [{"type": "text", "text": said} for said in (message["content"], text())]
        if letter == "k":
            message["content"] = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": message["content"]}]
        if letter == "r":
            message["reasoning_content"] = "Hm."
        if letter in "cponwr":
            unanswered = [next(ids) for _ in range(1 + (letter == "p"))]
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": function(letter)} for id_ in unanswered
            ]
        if letter == "f":
            message["function_call"] = function(letter)
        if letter == "g":
            message["name"] = "get_weather"
        if letter == "j":
            message["content"] = {"sky": [message["content"]]}
        if letter in "tTj":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else next(ids)
        messages.append(message)
    return messages, texts
