"""Events as the dictionaries of llama-server's own completion API."""

from contextlib import closing

from .._core.events import Done, Events, Start, Text, Usage
from .openai import Chunks, Json, timings


def completion(events: Events, truncated: bool) -> Json:
    """`truncated` says that a part of the input was left out."""
    chunks = list(completion_chunks(events, truncated))
    return chunks[-1] | {"content": "".join([chunk["content"] for chunk in chunks])}


def completion_chunks(events: Events, truncated: bool) -> Chunks:
    with closing(events):
        for event in events:
            match event:
                case Start():
                    model = event.model
                case Text():
                    yield {"index": 0, "content": event.text, "stop": False}
                case Done():
                    usage = event.usage or Usage()
                    yield {
                        "index": 0,
                        "content": "",
                        "stop": True,
                        "model": model,
                        "stop_type": "limit" if event.reason != "stop" else "word" if event.stop else "eos",
                        "stopping_word": event.stop or "",
                        "truncated": truncated,
                        "tokens_evaluated": usage.prompt_tokens,
                        "tokens_predicted": usage.completion_tokens,
                    } | timings(event)
