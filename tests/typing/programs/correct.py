"""Both checkers must accept all of this, and infer the types that it asserts. This is never run."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel
from typing_extensions import assert_type

from llama_cpp import (
    AsyncLlama,
    ChatCompletion,
    ChatCompletionChunk,
    ChatCompletionRequestMessage,
    ChatCompletionRequestMessageContentPartText,
    Completion,
    CompletionChunk,
    ContextLengthError,
    Llama,
    LlamaDiskCache,
    LlamaEmbedding,
    LlamaGrammar,
    LlamaState,
    LogitsProcessorList,
    MinTokensLogitsProcessor,
)
from llama_cpp.llama_chat_format import Jinja2ChatFormatter, Llava15ChatHandler, Qwen3VLChatHandler
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

Floats = NDArray[np.single]


class City(BaseModel):
    name: str


def loading(path: Path) -> None:
    with Llama(path, path, n_gpu_layers="auto", draft_model=LlamaPromptLookupDecoding()) as llm:
        assert_type(llm, Llama)
        llm.set_cache(LlamaDiskCache(path))
        llm.chat_handler = Jinja2ChatFormatter("{{ messages }}", "</s>", "<s>").to_chat_handler()
        assert_type(llm.metadata, dict[str, str])
        assert_type(llm.n_layer(), int)
    assert_type(Llama.from_pretrained("owner/name", n_ctx=0), Llama)
    Llama(path, chat_handler=Llava15ChatHandler(path))
    Llama(path, chat_handler=Qwen3VLChatHandler(clip_model_path=path))
    assert_type(LlamaEmbedding(path).rank("a", ["b"]), list[float])


def completions(llm: Llama, stream: bool, temperature: float | None) -> None:
    assert_type(llm("a"), Completion)
    assert_type(llm.create_completion([1, 2], stream=False), Completion)
    assert_type(llm("a", stream=True), Generator[CompletionChunk, None, None])
    assert_type(llm("a", stream=stream), Completion | Iterator[CompletionChunk])
    llm("a", temperature=temperature, stop=("\n",), lora={"legal": 0.5}, logit_bias={2: -1})
    llm("a", grammar=LlamaGrammar.from_json_schema({"type": "integer"}))
    llm("a", logits_processor=LogitsProcessorList([MinTokensLogitsProcessor(4, llm.token_eos())]))
    llm("a", stopping_criteria=[lambda ids, logits: len(ids) > 9])
    print(llm.create_completions(["a"])[0]["choices"][0]["text"])
    for result in llm.create_completions(["a"], return_exceptions=True):
        print(result.args if isinstance(result, Exception) else result["choices"])
    try:
        llm.eval([1])
    except ContextLengthError as error:
        assert_type(error.n_ctx, int | None)


def chats(llm: Llama, stream: bool) -> None:
    plain = [{"role": "user", "content": "Hello"}]
    assert_type(llm.create_chat_completion(plain, response_format=City), ChatCompletion)
    assert_type(llm.create_chat_completion(plain, stream=True), Generator[ChatCompletionChunk, None, None])
    assert_type(llm.create_chat_completion(plain, stream=stream), ChatCompletion | Iterator[ChatCompletionChunk])

    history: list[ChatCompletionRequestMessage] = [{"role": "system", "content": "Be brief."}]
    parameters = {"type": "object", "properties": {"a": {"type": "number", "minimum": 0.5}}}
    reply = llm.create_chat_completion(
        history, tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    )["choices"][0]["message"]
    assert_type(reply["content"], str | None)
    history.append(reply)
    history.append({"role": "assistant", "content": reply["content"]})
    for call in reply.get("tool_calls", []):
        history.append({"role": "tool", "tool_call_id": call["id"], "content": "1"})
    llm.create_chat_completion([*plain, reply, {"role": "user", "content": "Why?"}])


def media(
    llm: Llama, picture: Image.Image, path: Path, texts: list[ChatCompletionRequestMessageContentPartText]
) -> None:
    chat = llm.create_chat_completion
    chat([{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "What?"}]}])
    chat([{"role": "user", "content": [{"type": "image", "image": path}, {"type": "image", "image": "a.jpg"}]}])
    chat([{"role": "user", "content": [{"type": "image", "image": path.read_bytes()}]}])
    chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.jpg", "detail": "low"}}]}])
    chat([{"role": "user", "content": [{"type": "audio", "audio": path}, {"type": "video", "video": path}]}])
    chat([{"role": "user", "content": texts}])


def vectors(llm: Llama) -> None:
    assert_type(llm.embed("a"), list[Any])
    assert_type(llm.embed(["a"], normalize=True, as_numpy=False), list[Any])
    assert_type(llm.embed(["a"], normalize=True, as_numpy=True), Floats)
    assert_type(llm.rerank("a", ["b"])[0]["relevance_score"], float)


async def awaiting(path: Path) -> None:
    assert_type(AsyncLlama(path, n_ctx=0), AsyncLlama)
    assert_type(await AsyncLlama.from_pretrained("owner/name", quantize="Q4_K_M"), AsyncLlama)
    async with await AsyncLlama.load(path, n_parallel=4) as a:
        assert_type(a, AsyncLlama)
        assert_type(await a("a"), Completion)
        assert_type(await a.create_chat_completion([{"role": "user", "content": "Hello"}]), ChatCompletion)
        async for text_chunk in await a.create_completion("a", stream=True):
            assert_type(text_chunk, CompletionChunk)
        async with await a.create_chat_completion([], stream=True) as chunks:
            async for chunk in chunks:
                assert_type(chunk, ChatCompletionChunk)
        async for token in await a.generate([1], temp=0):
            assert_type(token, int)
        assert_type(await a.embed("a"), list[Any])
        assert_type(await a.embed("a", as_numpy=True), Floats)
        assert_type(await a.tokenize(b"a", special=True), list[int])
        assert_type(await a.save_state(), LlamaState)
        assert_type(await a.n_vocab(), int)
        assert_type(await a.n_layer(), int)
        assert_type(await a.longest_token_prefix([1], [2]), int)
        a.abort()
        await a.abort()
