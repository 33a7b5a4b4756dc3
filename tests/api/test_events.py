"""The way between `Llama` and its backend: what crosses, and when a call takes a detour."""

import dataclasses
import functools
import inspect
import pickle
import threading

import pytest
from fastapi.testclient import TestClient

from llama_cpp import ContextLengthError, Llama, LlamaGrammar, ModelLoadError, llama_chat_format
from llama_cpp._call import Call
from llama_cpp._compat import detour
from llama_cpp._compat.chat import handler_of
from llama_cpp._compat.completion import completion_events
from llama_cpp._core.events import Done, Start, Text, ToolCall
from llama_cpp._core.local import LocalBackend
from llama_cpp._native.sampling_options import SamplingOptions
from llama_cpp.llama_multimodal import MTMDChatHandler
from llama_cpp.server.app import Settings, create_app
from llama_cpp.server.types import CreateChatCompletionRequest
from tests.chat import support as chats
from tests.media import chatting
from tests.media.samples import encoded, noise, part, user
from tests.support import models
from tests.support.llamas import complete, load, say, scripted


def test_a_completion_ends_with_the_stop_string_that_it_matched():
    options = {"stop": ["XY", "CD"], "logits_processor": scripted(b"ABCDE"), "stream": True}
    start, *texts, done = completion_events(load(), "abc", options, Call())
    assert (type(start), texts) == (Start, [Text("A", (65,)), Text("B", (66,)), Text("", (67,))])
    assert (done.reason, done.stop, done.usage) == ("stop", "CD", (4, 4, 0))


def test_a_chat_with_tools_ends_with_its_stop_string_or_its_call():
    def events(text):
        keywords = {"messages": chats.QUESTION, "tools": chats.TOOLS, "stop": "END", "temperature": 0}
        keywords["logits_processor"] = chats.Script(llm, text)
        return list(handler_of(llm)._reply_events(llm, keywords, Call()))[1:]

    with chats.load() as llm:
        text, done = events("Sunny.END of it")
        assert (text.text, done.reason, done.stop) == ("Sunny.", "stop", "END")
        call, done = events('<tool_call>\n{"name": "get_weather", "arguments": {"city": "END"}}\n</tool_call>')
        assert (type(call), call.name, call.arguments) == (ToolCall, "get_weather", '{"city": "END"}')
        assert (type(done), done.reason, done.stop) == (Done, "tool_calls", None)


@pytest.mark.in_process
def test_what_crosses_to_the_backend_and_back_can_be_pickled():
    class Pickling(LocalBackend):
        def run(self, generation, call):
            for step in super().run(pickle.loads(pickle.dumps(generation)), call):
                crossed.append(step)
                yield pickle.loads(pickle.dumps(step))

    llm, crossed = load(), []
    llm._backend.__class__ = Pickling
    grammar = LlamaGrammar.from_string("root ::= [a-z]{6}")
    options = {"logprobs": 2, "echo": True, "grammar": grammar, "logit_bias": {98: 2}, "lora": []}
    assert complete(llm, "abc", **options)["choices"] == complete(load(), "abc", **options)["choices"]
    assert crossed[-1].token in llm._engine.model.end_tokens


def test_errors_keep_their_fields_in_a_pickle():
    with pytest.raises(ContextLengthError) as too_long, load(n_ctx=256) as llm:
        say(llm, "a" * 299)
    with pytest.raises(ModelLoadError) as missing:
        Llama("absent.gguf")
    first, second = pickle.loads(pickle.dumps([too_long.value, missing.value]))
    assert (first.n_tokens, first.n_ctx, second.missing_path) == (300, 256, "absent.gguf")


@pytest.mark.parametrize("hook", [None, "generate", "create_completion"])
def test_a_chat_takes_a_detour_only_through_what_was_replaced(hook):
    seen = []
    note = [lambda _ids, scores: seen.append(detour.current.get() is not None) or scores]
    with chatting.load() as llm:
        usual = chatting.answer(llm, user(part(noise())))
        if hook:
            real = getattr(llm, hook)
            setattr(llm, hook, functools.wraps(real)(lambda *args, **kwargs: real(*args, **kwargs)))
        assert chatting.answer(llm, user(part(noise())), logits_processor=note) == usual
        assert set(seen) == {bool(hook)}


def test_a_wrapper_may_pass_a_chat_on_from_another_thread(tmp_path):
    def elsewhere(**keywords):
        results = []
        thread = threading.Thread(target=lambda: results.append(Llama.create_completion(llm, **keywords)))
        thread.start()
        thread.join()
        return results[0]

    with chats.load(chats.write_model(tmp_path / "m.gguf", ["<tool_call>", "</tool_call>"])) as llm:
        llm.create_completion = elsewhere
        text = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
        assert chats.calls(chats.say_both_ways(llm, text, tools=chats.TOOLS)) == [chats.SUM]


@pytest.mark.parametrize("way", ["handler", "loader"])
def test_a_served_request_keeps_its_media_policy_on_the_threads_of_a_hook(way, tmp_path, monkeypatch):
    def own(llama, messages, **_):
        def read():
            try:
                if way == "loader":
                    stock._load_image(str(tmp_path / "secret.png"))
                else:
                    stock(llama=llama, messages=messages, max_tokens=1)
            except ValueError as error:
                errors.append(str(error))

        thread = threading.Thread(target=read)
        thread.start()
        thread.join()
        return stock(llama=llama, messages=user("Hi"), max_tokens=1)

    (tmp_path / "secret.png").write_bytes(encoded(noise()))
    pair, errors = models.tiny_vision(), []
    stock = MTMDChatHandler(pair.mmproj)
    monkeypatch.setitem(llama_chat_format.LlamaChatCompletionHandlerRegistry._chat_handlers, "own", own)
    with TestClient(create_app(Settings(model=pair.model, chat_format="own", verbose=False))) as http:
        response = http.post("/v1/chat/completions", json={"messages": user(part(str(tmp_path / "secret.png")))})
    assert response.status_code == 200
    assert ["local files are not allowed" in error for error in errors] == [True]
    assert stock._load_image(str(tmp_path / "secret.png")) == encoded(noise())


def test_each_sampling_option_is_a_keyword_and_a_field_of_the_server():
    names = {field.name for field in dataclasses.fields(SamplingOptions)}
    for method in (Llama.create_completion, Llama.__call__, Llama.create_chat_completion):
        assert names <= inspect.signature(method).parameters.keys()
        assert not {"_call", "further"} & inspect.signature(method).parameters.keys()
    assert names <= CreateChatCompletionRequest.model_fields.keys()


@pytest.mark.parametrize("method", ["create_completion", "__call__", "create_chat_completion"])
def test_an_unknown_keyword_is_refused(method):
    with load() as llm, pytest.raises(TypeError, match="unexpected keyword argument 'temperatur'"):
        getattr(llm, method)([], temperatur=1)
