"""A small real job for each client library. They run in the clients' venv; test_clients.py judges what they yield."""

import contextlib
import json
from typing import Literal

import pydantic

import llama_cpp

PROMPT = "The capital of France is"
QUESTION = "What is the capital of France?"
OPTIONS = {"n_threads": 1, "n_threads_batch": 1, "verbose": False}


class City(pydantic.BaseModel):
    """Record a city."""

    name: Literal["Paris", "Rome"]
    is_capital: bool


def load(paths, **options):
    return contextlib.closing(llama_cpp.Llama(paths["smollm"], n_ctx=1024, **OPTIONS, **options))


def program_environment(paths):
    import importlib.util

    yield "package", llama_cpp.__file__
    yield "torch", importlib.util.find_spec("torch") is not None


def program_langchain(paths):
    from langchain_community.chat_models import ChatLlamaCpp
    from langchain_community.embeddings import LlamaCppEmbeddings
    from langchain_community.llms import LlamaCpp

    options = {"model_path": paths["smollm"], "temperature": 0, "n_threads": 1, "verbose": False, "n_batch": 512}
    llm = LlamaCpp(**options, max_tokens=4)
    yield "text", llm.invoke(PROMPT)
    yield "pieces", list(llm.stream(PROMPT))
    yield "tokens", llm.get_num_tokens(PROMPT)
    yield "constrained", LlamaCpp(**options, grammar='root ::= " Lyon"').invoke(PROMPT)
    chat = ChatLlamaCpp(**options, max_tokens=32, n_ctx=1024)
    yield "chat", chat.invoke(QUESTION, max_tokens=10).content
    yield "city", chat.with_structured_output(City).invoke(QUESTION).model_dump()
    embedder = LlamaCppEmbeddings(model_path=paths["minilm"], n_threads=1, verbose=False)
    yield "documents", embedder.embed_documents(["Stocks fell on Monday.", "A kitten naps on the sofa."])
    yield "query", embedder.embed_query("sleeping cat")


def program_llama_index(paths):
    from llama_index.llms.llama_cpp import LlamaCPP

    llm = LlamaCPP(
        model_path=paths["smollm"], temperature=0, max_new_tokens=4, context_window=512, model_kwargs={**OPTIONS}
    )
    yield "text", llm.complete(PROMPT, formatted=True).text
    yield "pieces", [response.delta for response in llm.stream_complete(PROMPT, formatted=True)]
    yield "window", llm.metadata.context_window


def program_outlines(paths):
    import outlines
    from outlines.types import CFG, Regex

    with load(paths) as llm:
        model = outlines.from_llamacpp(llm)
        options = {"temperature": 0, "max_tokens": 32}
        yield "city", json.loads(model(QUESTION, City, **options))
        yield "digits", "".join(model.stream("Pick a number.", Regex(r"[0-9]{3}"), **options))
        yield "choice", model("Is Paris in France?", CFG('start: "yes" | "no"'), **options)


def program_guidance(paths):
    import guidance

    with load(paths, logits_all=True) as llm:
        model = guidance.models.LlamaCpp(llm, echo=False, enable_monitoring=False)
        model += PROMPT + " " + guidance.select(["Rome", "Paris"], name="city")
        model += ". Its population is " + guidance.gen("digits", regex=r"[0-9]{3}", temperature=0)
        yield "city", model["city"]
        yield "digits", model["digits"]


def program_instructor(paths):
    import instructor

    with load(paths) as llm:
        request = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 48}
        for mode in (instructor.Mode.TOOLS, instructor.Mode.JSON_SCHEMA):
            create = instructor.patch(create=llm.create_chat_completion_openai_v1, mode=mode)
            yield mode.name, create(response_model=City, max_retries=1, **request).model_dump()
        create = instructor.patch(create=llm.create_chat_completion_openai_v1, mode=instructor.Mode.TOOLS)
        *_, last = create(response_model=instructor.Partial[City], stream=True, **request)
        yield "streamed", last.model_dump()


def program_haystack(paths):
    from haystack.dataclasses import ChatMessage
    from haystack.tools import Tool
    from haystack_integrations.components.generators.llama_cpp import LlamaCppChatGenerator

    generator = LlamaCppChatGenerator(
        paths["smollm"], n_ctx=1024, model_kwargs={**OPTIONS}, generation_kwargs={"temperature": 0, "max_tokens": 10}
    )
    generator.warm_up()
    with contextlib.closing(generator):
        messages, chunks = [ChatMessage.from_user(QUESTION)], []
        reply = generator.run(messages)["replies"][0]
        yield "text", reply.text
        yield "usage", reply.meta["usage"]
        generator.run(messages, streaming_callback=chunks.append)
        yield "pieces", [chunk.content for chunk in chunks]
        tool = Tool(name="record", description="Record a city.", parameters=City.model_json_schema(), function=City)
        forced = {"tool_choice": {"type": "function", "function": {"name": "record"}}, "max_tokens": 48}
        call = generator.run(messages, tools=[tool], generation_kwargs=forced)["replies"][0].tool_call
        yield "call", [call.tool_name, call.arguments]


def program_lm_format_enforcer(paths):
    from lmformatenforcer import JsonSchemaParser
    from lmformatenforcer.integrations.llamacpp import build_llamacpp_logits_processor

    with load(paths) as llm:
        enforcer = build_llamacpp_logits_processor(llm, JsonSchemaParser(City.model_json_schema()))
        processors = llama_cpp.LogitsProcessorList([enforcer])
        completion = llm("France's capital, as JSON:", logits_processor=processors, temperature=0, max_tokens=80)
        yield "city", json.loads(completion["choices"][0]["text"])
