"""What each route asks of the model. These functions block, and run in the request's thread."""

import base64
import re
from typing import Any

from .. import llama_cpp as raw
from .._call import Call
from .._compat.detour import call_method
from .._core.backend import Task
from .._core.embedding import as_batch, best_first, unit_length
from .._core.options import RANDOM_SEED, is_random
from .._engine.callbacks import LogitsProcessorList, MinTokensLogitsProcessor
from .._errors import ClosedError, EngineError
from .._native.context import Floats
from .._wire.openai import embedding_response
from ..llama_grammar import LlamaGrammar
from . import types
from ._apis import Json
from ._failures import Failure
from ._queue import Loaded

_NOT_FOR_LLAMA = {"best_of", "logit_bias_type", "min_tokens", "user"}
# Without pooling an input has a vector for each token, so few are held at a time.
_UNPOOLED_AT_ONCE = 16
_KNOWS_THINKING = re.compile("think|thought|reasoning", re.IGNORECASE)


def complete(body: types.CreateCompletionRequest, loaded: Loaded, call: Call) -> Any:
    prompt, *more = as_batch(body.prompt) or [""]
    if more:
        raise Failure(400, "A request takes one prompt. Send several requests; they are batched.", param="prompt")
    return call_method(loaded.llama, "create_completion", call, **_keywords(body, loaded) | {"prompt": prompt})


def chat(body: types.CreateChatCompletionRequest, loaded: Loaded, call: Call) -> Any:
    keywords = _keywords(body, loaded)
    keywords["reasoning_format"] = body.reasoning_format or loaded.settings.reasoning_format
    keywords["top_logprobs"] = body.top_logprobs or 0
    # OpenAI's newer name for the system role. Many templates drop or refuse it, even some that use the word.
    keywords["messages"] = [m | {"role": "system"} if m.get("role") == "developer" else m for m in body.messages]
    if body.reasoning_effort:
        variables = body.chat_template_kwargs or {}
        keywords["chat_template_kwargs"] = {"reasoning_effort": body.reasoning_effort, **variables}
    return call_method(loaded.llama, "create_chat_completion", call, **keywords)


def _keywords(body: types.CreateCompletionRequest | types.CreateChatCompletionRequest, loaded: Loaded) -> Json:
    llama = loaded.llama
    keywords = body.model_dump(exclude=_NOT_FOR_LLAMA) | _for_generating(body, loaded)
    # The metrics need the counts, whether or not the client gets them.
    keywords["stream_options"] = {"include_usage": True} if body.stream else None
    keywords["grammar"] = LlamaGrammar.from_string(body.grammar) if body.grammar else None
    if body.logit_bias and body.logit_bias_type == "tokens":
        keywords["logit_bias"] = {
            token: bias
            for text, bias in body.logit_bias.items()
            for token in llama.tokenize(text.encode(), add_bos=False, special=True)
        }
    if body.min_tokens:
        bans = (MinTokensLogitsProcessor(body.min_tokens, token) for token in llama._backend.model.end_tokens)
        keywords["logits_processor"] = LogitsProcessorList(bans)
    return keywords


def with_sampling(keywords: Json, body: types._AgentRequest, loaded: Loaded) -> Json:
    """The keywords that a wire format has read, under those of our own fields that the client has set."""
    ours = body.model_dump(include=set(types._AgentRequest.model_fields), exclude_none=True)
    variables = keywords["chat_template_kwargs"] | ours.get("chat_template_kwargs", {})
    # A grammar that leaves room for thoughts is a trap for a model that never learnt to end them.
    templates = loaded.llama._chat_templates.values()
    thinks = loaded.settings.reasoning_format == "auto" or any(map(_KNOWS_THINKING.search, templates))
    thinking: Json = {"reasoning_format": "auto"} if thinks else {"reasoning_budget": None}
    return keywords | thinking | ours | {"chat_template_kwargs": variables} | _for_generating(body, loaded)


def _for_generating(body: types._Sampling, loaded: Loaded) -> Json:
    _require("generate", loaded, "This model cannot generate text.")
    # Without a seed of its own, it would follow from the seed of another client's request.
    seed = RANDOM_SEED if body.seed is None and is_random(loaded.settings.seed) else body.seed
    return {"model": _shown_name(body.model, loaded), "seed": seed}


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
