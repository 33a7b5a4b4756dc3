"""What each route asks of the model. These functions block, and run in the request's thread."""

import base64
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, takewhile
from typing import Any

from .. import llama_cpp as raw
from .._call import Call
from .._compat import completion
from .._compat.choices import joined_prompt_streams, joined_prompts, with_choices
from .._compat.detour import call_method
from .._compat.keywords import Further, as_keywords
from .._core.backend import Task
from .._core.embedding import as_batch, best_first, unit_length
from .._core.events import Done, Events, Start
from .._core.options import RANDOM_SEED, is_random
from .._engine.callbacks import LogitsProcessorList, MinTokensLogitsProcessor
from .._errors import ClosedError, EngineError
from .._native.context import Floats
from .._pool import map_in_order
from .._wire.openai import closing_if_possible, embedding_response
from ..llama import Llama
from ..llama_grammar import LlamaGrammar
from . import types
from ._apis import Json
from ._failures import Failure
from ._queue import Loaded

_NOT_FOR_LLAMA = {"best_of", "logit_bias_type", "min_tokens", "prompt", "user"}
# Without pooling an input has a vector for each token, so few are held at a time.
_UNPOOLED_AT_ONCE = 16
_KNOWS_THINKING = re.compile("think|thought|reasoning", re.IGNORECASE)


def complete(body: types.CreateCompletionRequest, loaded: Loaded, call: Call) -> Any:
    keywords, prompts, n_choices = _keywords(body, loaded), as_batch(body.prompt) or [""], body.n or 1

    def answer(prompt: Any, own: Call) -> Any:
        return _complete(body, keywords | {"prompt": prompt} | _min_tokens(body, loaded), loaded.llama, own)

    if len(prompts) == 1:
        return answer(prompts[0], call)
    # The first is always answered, so that an interrupted stream has a chunk.
    wanted = chain(prompts[:1], takewhile(lambda _: not call.cancelled, prompts[1:]))
    if body.stream:
        return joined_prompt_streams((answer(prompt, call) for prompt in wanted), n_choices)
    return joined_prompts(map_in_order(answer, wanted, call, loaded.llama.n_parallel // n_choices))


def _complete(body: types.CreateCompletionRequest, keywords: Json, llama: Llama, call: Call) -> Any:
    scores_prompt = body.echo and body.logprobs is not None
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if only_scores := scores_prompt and most == 0:  # to the library, 0 is no limit
        keywords["stopping_criteria"] = lambda *_: True
    if scores_prompt and not isinstance(keywords["prompt"], str):
        # Evaluation harnesses find a token's score by its position. `create_completion` leaves some tokens out.
        keywords = as_keywords(Further, keywords) | {"_scores_every_token": True}
        result = with_choices(llama, completion.answer, keywords, call)
    else:
        result = call_method(llama, "create_completion", call, **keywords)
    if not only_scores:
        return result
    return _at_length(result) if isinstance(result, dict) else _each_at_length(result)


def _at_length(result: Json) -> Json:
    return result | {"choices": [c | {"finish_reason": c["finish_reason"] and "length"} for c in result["choices"]]}


def _each_at_length(chunks: Iterator[Json]) -> Iterator[Json]:
    with closing_if_possible(chunks):
        yield from map(_at_length, chunks)


def chat(body: types.CreateChatCompletionRequest, loaded: Loaded, call: Call) -> Any:
    return call_method(loaded.llama, "create_chat_completion", call, **chat_keywords(body, loaded))


def chat_keywords(body: types.CreateChatCompletionRequest, loaded: Loaded) -> Json:
    keywords = _keywords(body, loaded) | _min_tokens(body, loaded)
    keywords["reasoning_format"] = body.reasoning_format or loaded.settings.reasoning_format
    keywords["top_logprobs"] = body.top_logprobs or 0
    # OpenAI's newer name for the system role. Many templates drop or refuse it, even some that use the word.
    keywords["messages"] = [m | {"role": "system"} if m.get("role") == "developer" else m for m in body.messages]
    if body.reasoning_effort:
        variables = body.chat_template_kwargs or {}
        keywords["chat_template_kwargs"] = {"reasoning_effort": body.reasoning_effort, **variables}
    return keywords


def _keywords(body: types.CreateCompletionRequest | types.CreateChatCompletionRequest, loaded: Loaded) -> Json:
    llama = loaded.llama
    keywords = body.model_dump(exclude=_NOT_FOR_LLAMA) | for_generating(body, loaded)
    # The metrics need the counts, whether or not the client gets them.
    keywords["stream_options"] = {"include_usage": True} if body.stream else None
    keywords["grammar"] = LlamaGrammar.from_string(body.grammar) if body.grammar else None
    if body.logit_bias and body.logit_bias_type == "tokens":
        keywords["logit_bias"] = {
            token: bias
            for text, bias in body.logit_bias.items()
            for token in llama.tokenize(text.encode(), add_bos=False, special=True)
        }
    return keywords


def _min_tokens(body: types._Generation, loaded: Loaded) -> Json:
    """For one prompt, whose length the processors learn."""
    if not body.min_tokens:
        return {}
    bans = (MinTokensLogitsProcessor(body.min_tokens, token) for token in loaded.llama._backend.model.end_tokens)
    return {"logits_processor": LogitsProcessorList(bans)}


def with_sampling(keywords: Json, body: types._AgentRequest, loaded: Loaded) -> Json:
    """The keywords that a wire format has read, under those of our own fields that the client has set."""
    ours = body.model_dump(include=set(types._AgentRequest.model_fields), exclude_none=True)
    variables = keywords["chat_template_kwargs"] | ours.get("chat_template_kwargs", {})
    # A grammar that leaves room for thoughts is a trap for a model that never learnt to end them.
    templates = loaded.llama._chat_templates.values()
    thinks = loaded.settings.reasoning_format == "auto" or any(map(_KNOWS_THINKING.search, templates))
    thinking: Json = {"reasoning_format": "auto"} if thinks else {"reasoning_budget": None}
    return keywords | thinking | ours | {"chat_template_kwargs": variables} | for_generating(body, loaded)


def for_generating(body: types._Sampling, loaded: Loaded) -> Json:
    _require("generate", loaded, "This model cannot generate text.")
    # Without a seed of its own, it would follow from the seed of another client's request.
    seed = RANDOM_SEED if body.seed is None and is_random(loaded.settings.seed) else body.seed
    return {"model": _shown_name(body.model, loaded), "seed": seed}


def without_content(events: Events) -> Events:
    """Makes a reply of one token into one of none, since to the library a max_tokens of 0 is no limit."""
    with closing(events):
        for event in events:
            if isinstance(event, Start):
                yield event
            elif isinstance(event, Done):
                timings = event.timings and event.timings._replace(n_predicted=0)
                yield Done("length", event.usage and event.usage._replace(completion_tokens=0), timings=timings)


def embed(body: types.CreateEmbeddingRequest, loaded: Loaded, call: Call) -> Json:
    llama = loaded.llama
    _require("embed", loaded, "This model gives no embeddings. Load one that does, with embedding set to true.")
    if llama.pooling_type() == raw.LLAMA_POOLING_TYPE_RANK:
        raise Failure(400, "This model is a reranker. Use /v1/rerank.", "model_not_supported", param="model")
    if body.dimensions and body.dimensions > llama.n_embd_out():
        raise Failure(400, f"This model's vectors have only {llama.n_embd_out()} dimensions.", param="dimensions")
    inputs, vectors, n_tokens = as_batch(body.input), [], 0
    step = _UNPOOLED_AT_ONCE if llama.pooling_type() == raw.LLAMA_POOLING_TYPE_NONE else len(inputs) + 1
    for start in range(0, len(inputs), step):
        arrays, count = call_method(
            llama, "embed", call, inputs[start : start + step], return_count=True, as_numpy=True
        )
        vectors += [_as_asked(array, body) for array in arrays]
        n_tokens += count
    return dict(embedding_response(vectors, n_tokens, _shown_name(body.model, loaded)))


def _as_asked(array: Floats, body: types.CreateEmbeddingRequest) -> Any:
    vector = array.mean(axis=0) if array.ndim > 1 else array
    if body.dimensions:
        vector = unit_length(vector[: body.dimensions])
    if body.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()


def rerank(body: types.RerankRequest, loaded: Loaded, call: Call) -> Json:
    advice = "This model cannot rerank. Load a reranker, with embedding set to true."
    _require("rerank", loaded, advice)
    scores, n_tokens = loaded.llama._relevance(body.query, body.documents, call)
    results: list[Any] = best_first(scores, body.top_n)
    if body.return_documents:
        results = [result | {"document": {"text": body.documents[result["index"]]}} for result in results]
    usage = {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
    return {"object": "list", "model": _shown_name(body.model, loaded), "results": results, "usage": usage}


def tokenize(body: types.TokenizeInputRequest, loaded: Loaded, call: Call) -> Json:
    return {"tokens": loaded.llama.tokenize(body.input.encode(), special=True)}


def count_tokens(body: types.TokenizeInputRequest, loaded: Loaded, call: Call) -> Json:
    return {"count": len(tokenize(body, loaded, call)["tokens"])}


def detokenize(body: types.DetokenizeInputRequest, loaded: Loaded, call: Call) -> Json:
    tokens = loaded.llama._backend.model.checked_tokens(body.tokens).tolist()
    return {"text": loaded.llama.detokenize(tokens).decode(errors="replace")}


def _shown_name(requested: str | None, loaded: Loaded) -> str:
    return loaded.name if requested is None else requested


def _require(task: Task, loaded: Loaded, advice: str) -> None:
    """A model of the wrong kind is the request's fault; any later `EngineError` is the server's."""
    try:
        loaded.llama._backend.check_can(task)
    except ClosedError:
        raise
    except EngineError:
        raise Failure(400, advice, "model_not_supported", param="model") from None
