"""The routes that llama-server's own clients use."""

import json

import pytest
from fastapi.testclient import TestClient

from llama_cpp.server.app import create_app
from llama_cpp.server.settings import Settings
from tests.chat.support import ADD
from tests.server.conftest import GREEDY, QUESTION, answered, error_of, greedy_chat
from tests.server.test_agent_routes import picture
from tests.support import models
from tests.support.server import QUIET
from tests.support.tiny_text import TEXT_TEMPLATE

PREFIX, SUFFIX, MIDDLE, REPOSITORY, SEPARATOR = range(1, 6)


def served(**settings):
    return TestClient(create_app(Settings(**settings, **QUIET)))


def infilling(*names):
    overrides = [f"tokenizer.ggml.fim_{name}_token_id=int:{token}" for token, name in enumerate(names, 1)]
    return served(model=models.tiny(), kv_overrides=overrides, n_ctx=512)


def test_tokenize_and_detokenize(server):
    def tokens(content="Zü<|im_end|>", **options):
        return answered(server.post("/tokenize", content=content, **options))["tokens"]

    bos, *plain = answered(server.post("/extras/tokenize", input="Zü<|im_end|>"))["tokens"]
    assert (tokens(), tokens(add_special=True)) == (plain, [bos, *plain])
    assert tokens(parse_special=False) == list("Zü<|im_end|>".encode())
    pieces = ["Z", [0xC3], [0xBC], "<|im_end|>"]
    assert tokens(with_pieces=True) == [{"id": id_, "piece": piece} for id_, piece in zip(plain, pieces, strict=True)]
    assert answered(server.post("/detokenize", tokens=plain)) == {"content": "Zü<|im_end|>"}
    assert error_of(server.post("/detokenize", tokens=[10**6]))["code"] == "invalid_token"


def test_apply_template_gives_the_prompt_that_a_chat_gets(server):
    prompt = answered(server.post("/apply-template", messages=QUESTION, tools=[ADD], stream=True))["prompt"]
    assert "The sum of two numbers" in prompt
    ids = answered(server.post("/tokenize", content=prompt))["tokens"]
    continued = answered(server.post("/v1/completions", prompt=ids, **GREEDY))
    expected = greedy_chat(server, QUESTION, tools=[ADD])
    assert (continued["choices"][0]["text"], continued["usage"]["prompt_tokens"]) == expected

    typed = {"messages": [{"role": "user", "content": "a<|im_end|>"}], "literal_special_tokens": True}
    assert "user\na<|im_end|><|im_end|>" in answered(server.post("/apply-template", **typed))["prompt"]


def test_props_and_the_place_of_a_picture(server):
    props = answered(server.http.get("/props"))
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (2048, 4)
    assert (props["chat_template"], props["eos_token"], props["model_path"]) == (TEXT_TEMPLATE, "<|im_end|>", "tiny")
    assert props["modalities"] == {"vision": False, "audio": False}

    model, mmproj = models.tiny_vision()
    with served(model=model, mmproj_path=mmproj) as http:
        assert answered(http.get("/props"))["modalities"] == {"vision": True, "audio": False}
        parts = [
            {"type": "image_url", "image_url": f"data:;base64,{picture('red')}"},
            {"type": "text", "text": "What?"},
        ]
        prompt = answered(http.post("/apply-template", json={"messages": [{"role": "user", "content": parts}]}))
    assert "user\n<__media__>What?<|im_end|>" in prompt["prompt"]


@pytest.mark.parametrize("knows_files", [False, True])
def test_infill_lays_out_the_files_that_fit(knows_files):
    with infilling("pre", "suf", "mid", *["rep", "sep"] * knows_files) as http:

        def tokens(text):
            return answered(http.post("/tokenize", json={"content": text}))["tokens"]

        if knows_files:
            files = [REPOSITORY, *tokens("myproject\n"), SEPARATOR, *tokens("b.py\nB"), SEPARATOR, *tokens("tmp\nC")]
            files += [SEPARATOR, *tokens("filename\n")]
        else:
            files = [token for text in "BC" for token in (*tokens("\n\n--- snippet ---\n\n"), *tokens(text))]
        ids = [*tokens("<s>"), *files, PREFIX, *b"xy", SUFFIX, *b"z", MIDDLE]
        expected = answered(http.post("/v1/completions", json={"prompt": ids, **GREEDY}))["choices"][0]["text"]

        extra = [{"filename": "b.py", "text": "B"}, {"text": "C"}]
        body = {"input_prefix": "x", "prompt": "y", "input_suffix": "z", "n_predict": 16, "temperature": 0}
        for too_long in ([], [{"text": "A" * 500}]):
            reply = answered(http.post("/infill", json=body | {"input_extra": too_long + extra}))
            assert (reply["content"], reply["tokens_evaluated"]) == (expected, len(ids))
            assert (reply["stop_type"], reply["truncated"]) == ("limit", bool(too_long))


def test_infill_streams_stops_and_refuses(server):
    body = {"input_prefix": "x", "input_suffix": "z", "n_predict": 16, "temperature": 0}
    assert error_of(server.post("/infill", **body))["code"] == "model_not_supported"
    with infilling("pre", "suf", "mid") as http:
        warming = answered(http.post("/infill", json=body | {"n_predict": 0}))
        assert (warming["content"], warming["tokens_predicted"]) == ("", 0)
        whole = answered(http.post("/infill", json=body))
        assert whole["timings"].items() >= {"cache_n": 6, "prompt_n": 0, "predicted_n": 16}.items()
        assert whole["timings"]["predicted_per_second"] > 0
        label = json.dumps(models.tiny(), ensure_ascii=False)
        assert f"generated_tokens_total{{model={label}}} 16.0" in http.get("/metrics").text

        stop = whole["content"][8:12]
        frames = http.post("/infill", json=body | {"stream": True, "stop": [stop]}).text.split("\n\n")[:-1]
        *chunks, last = [json.loads(frame.removeprefix("data: ")) for frame in frames]
        assert "".join(chunk["content"] for chunk in chunks) == whole["content"].partition(stop)[0]
        assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", stop)

        assert error_of(http.post("/infill", json=body | {"prompt": "x" * 600}))["code"] == "context_length_exceeded"
        assert "input_extra[0]" in error_of(http.post("/infill", json=body | {"input_extra": [{}]}))["message"]
