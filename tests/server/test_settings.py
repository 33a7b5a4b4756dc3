"""Flags, variables and config files, and that what they say reaches the model."""

import argparse
import json
import os
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest
from fastapi import HTTPException, WebSocket
from fastapi.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

import llama_cpp
from llama_cpp._native.process import usable_cores
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from llama_cpp.server.__main__ import main
from llama_cpp.server._config import settings_from
from llama_cpp.server._loading import load
from llama_cpp.server.app import create_app
from llama_cpp.server.cli import add_args_from_model, parse_model_from_args
from llama_cpp.server.settings import ModelSettings, ServerSettings, Settings
from tests.hub.conftest import cache, hub  # noqa: F401
from tests.server.conftest import QUESTION, error_of
from tests.support import models
from tests.support.process import ROOT
from tests.support.server import QUIET, as_flags, serving

YAML = "port: 9\nmodels:\n  - &first\n    model: é.gguf\n    n_ctx: 64\n  - <<: *first\n    model: b.gguf\n"
JSON = '{\n"port": 9,\n"models": [{"model": "é.gguf", "n_ctx": 64}, {"model": "b.gguf", "n_ctx": 64}]\n}\n'


def parsed(*flags):
    parser = argparse.ArgumentParser()
    add_args_from_model(parser, Settings)
    return parse_model_from_args(Settings, parser.parse_args(flags))


def loaded(*flags, model=None):
    return load(parsed("--model", model or models.tiny(), *as_flags(QUIET), *flags))


def refusal(*flags):
    with pytest.raises(SystemExit) as caught:
        main([*as_flags(QUIET), "--port", "0", *flags])
    return str(caught.value.code)


def test_flags_of_every_kind(monkeypatch):
    monkeypatch.setenv("N_CTX", "77")
    monkeypatch.setenv("N_BATCH", "5")
    monkeypatch.setenv("MEDIA_HOSTS", "a.test, 10.0.0.0/8")
    flags = "--model 7 --n_batch 6 --use_mmap OFF --embedding y --tensor_split 1 0.5 --numa 2 --n_gpu_layers auto"
    more = '--type_k 8 --type_v q8_0 --n_threads -1 --chat_template_kwargs {"a":[1]} --kv_overrides a=int:1 b=str:c'
    expected = {"model": "7", "n_ctx": 77, "n_batch": 6, "use_mmap": False, "embedding": True, "numa": 2}
    expected |= {"tensor_split": [1, 0.5], "n_gpu_layers": "auto", "type_k": 8, "type_v": "q8_0"}
    expected |= {"n_threads": usable_cores(), "chat_template_kwargs": {"a": [1]}}
    expected |= {"kv_overrides": ["a=int:1", "b=str:c"], "media_hosts": ["a.test", "10.0.0.0/8"]}
    assert parsed(*flags.split(), *more.split()).model_dump(exclude_unset=True) == expected


def test_variables_as_shells_and_containers_set_them(monkeypatch):
    variables = {"MODEL": models.tiny(), "MODELS": "/srv/models", "API_KEY": "k\r\n", "TYPE_K": "8", "TYPE_V": "q8_0"}
    for name, value in (variables | dict.fromkeys(["CLIP_MODEL_PATH", "DRAFT_MODEL", "FLASH_ATTN"], "")).items():
        monkeypatch.setenv(name, value)
    settings = settings_from(None, QUIET)
    assert settings.api_key == "k"
    with load(*settings.models) as llm:
        assert (llm.context_params.type_k, llm.context_params.type_v, llm.draft_model) == (8, 8, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("c.json", JSON), ("c.YAML", YAML)])
def test_a_config_file_as_windows_saves_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    settings = settings_from(str(tmp_path / name), {})
    assert (settings.port, [(m.model, m.n_ctx) for m in settings.models]) == (9, [("é.gguf", 64), ("b.gguf", 64)])


def test_flags_win_over_the_file_and_the_file_over_variables(tmp_path, monkeypatch):
    (tmp_path / "c.yml").write_text(YAML, encoding="utf-8")
    monkeypatch.setenv("N_CTX", "1")
    monkeypatch.setenv("N_BATCH", "2")
    assert [(m.n_ctx, m.n_batch) for m in settings_from(str(tmp_path / "c.yml"), {}).models] == [(64, 2)] * 2
    settings = settings_from(str(tmp_path / "c.yml"), {"port": 10, "n_ctx": 32, "model": "c.gguf"})
    assert (settings.port, [(m.model, m.n_ctx) for m in settings.models]) == (10, [("c.gguf", 32), ("b.gguf", 32)])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("models: [{model: a, n_ctxx: 1}]", "models[0].n_ctxx: unknown key; did you mean n_ctx?"),
        ("n_ctx: 1\nmodels: [{model: a}]", "n_ctx: unknown key; it belongs in an entry of models"),
        ("models: [{model: a, port: 1}]", "it belongs at the top level"),
        ("models: [{model: a, _env_file: b}]", "'_env_file'"),
        ("models: [{model: a, 1: b}]", "unknown key 1"),
        ("models: [{n_ctx: 1}]", "models[0].model: Field required"),
        ("models: [{model: a, model: b}]", "'model' is given twice"),
        ("models: [{model: a}, {model: a}]", "Two models are called 'a'"),
        ("api_key: 98765\nmodels: [{model: a}]", "api_key: Input should be a valid string; put it in quotes"),
        ("api_key: ''\nmodels: [{model: a}]", "api_key: "),
        ("api_key: ' '\nmodels: [{model: a}]", "api_key: "),
        ("models: a", "models: Input should be a valid list"),
        ("models: [", "line 1"),
        ("", "must hold a mapping"),
    ],
)
def test_a_wrong_config_file_is_explained(tmp_path, text, said):
    (tmp_path / "c.yaml").write_text(text)
    message = refusal("--config_file", str(tmp_path / "c.yaml"))
    assert said in message
    assert "98765" not in message.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--config_file absent.json", "absent.json not found"),
        ("--model absent.gguf", "does not exist: absent.gguf"),
        ("--cache true --n_parallel 2", "cache works only with n_parallel 1"),
        ("--chat_format llava-1-6", "needs mmproj_path"),
        ("--chat_format chatmll", "chatmll"),
        ("--kv_overrides a=1", "key=type:value"),
        ("--rpc_servers no-port", "rpc_servers takes host:port"),
        ("--ssl_certfile absent.pem", "absent.pem: [Errno 2] No such file"),
        ("--ssl_keyfile absent.pem", "needs ssl_certfile"),
        ("--media_root absent", "media_root: "),
        *((f"--media_hosts ::1 {entry}", repr(entry)) for entry in ("a.test:80", "http://a.test", "*.test", "::/200")),
    ],
)
def test_a_wrong_flag_stops_the_start(flags, said):
    assert said in refusal("--model", models.tiny(), *flags.split())


def test_the_defaults():
    with load(ModelSettings(model=models.tiny(), verbose=False)) as llm:
        assert (llm.n_parallel, llm.n_ctx(), llm._logits_all, llm.n_threads) == (4, 2048, False, usable_cores())
        assert llm.context_params.flash_attn_type == llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO


def test_flags_reach_the_model():
    flags = "--flash_attn false --n_ubatch 32 --type_k q8_0 --rope_freq_base 5 --draft_model prompt-lookup-decoding"
    more = "--draft_model_num_pred_tokens 3 --kv_overrides llama.context_length=int:99 general.name=str:a=b:c"
    with loaded(*flags.split(), *more.split(), "--lora_path", models.tiny_lora()) as llm:
        params = llm.context_params
        assert (params.flash_attn_type, params.n_ubatch, params.type_k, params.rope_freq_base) == (0, 32, 8, 5)
        assert (type(llm.draft_model), llm.draft_model.num_pred_tokens) == (LlamaPromptLookupDecoding, 3)
        assert (llm.n_ctx_train(), llm.kv_overrides["general.name"], llm.list_loras()) == (99, "a=b:c", ["default"])
    with loaded("--draft_model", models.tiny_moe()) as llm:
        assert (llm.draft_model, llama_cpp.live_handles()["model"]) == (models.tiny_moe(), 2)


def test_spec_type_chooses_a_drafter_of_llama_cpp():
    flags = ["--spec_type", "draft-eagle3", "--spec_draft_n_max", "2", "--draft_model"]
    with loaded(*flags, models.tiny_eagle()) as llm:
        llm("abc", max_tokens=20, temperature=0)
        assert 0 < llm.last_speculative_stats["drafted"] <= 2 * llm.last_speculative_stats["generated_drafts"]
    with pytest.raises(llama_cpp.InvalidArgumentError, match="Unknown spec_type"):
        loaded("--spec_type", "medusa")


@pytest.mark.parametrize(("kind", "expected"), [("ram", llama_cpp.LlamaRAMCache), ("disk", llama_cpp.LlamaDiskCache)])
def test_cache_brings_one_sequence_and_is_used(tmp_path, monkeypatch, kind, expected):
    monkeypatch.chdir(tmp_path)
    with loaded("--cache", "true", "--cache_type", kind) as llm:
        assert (llm.n_parallel, type(llm.cache)) == (1, expected)
        usages = [llm(prompt, max_tokens=1)["usage"] for prompt in ("1" * 40, "2" * 40, "1" * 40)]
        assert usages[2]["prompt_tokens_details"]["cached_tokens"] == 40


@pytest.mark.parametrize("template", ["Apertus-8B-Instruct", "Cohere2MoE", "openai-gpt-oss-120b"])
def test_the_developer_role_reaches_templates_that_use_the_word_otherwise(template):
    source = Path(models.template(template)).read_text(encoding="utf-8")
    with TestClient(create_app(Settings(model=models.tiny(), chat_template=source, **QUIET))) as http:

        def length(role):
            messages = [{"role": role, "content": "Be brief."}, *QUESTION]
            reply = http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
            return reply.json()["usage"]["prompt_tokens"]

        assert length("developer") == length("system")


def test_the_format_of_a_tokenizer_config(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": "123", "bos_token": "<s>", "eos_token": "</s>"}))
    with loaded("--chat_format", "hf-tokenizer-config", "--hf_tokenizer_config_path", str(tmp_path / "t.json")) as llm:
        assert llm.create_chat_completion(QUESTION, max_tokens=1)["usage"]["prompt_tokens"] == 3


def test_what_a_transformers_tokenizer_refuses_is_the_requests_fault():
    tokenizer = {"chat_format": "hf-autotokenizer", "hf_pretrained_model_name_or_path": models.SMOLLM}
    with TestClient(create_app(Settings(model=models.smollm(), **tokenizer, **QUIET))) as http:
        ask = {"messages": QUESTION, "max_tokens": 1}
        assert http.post("/v1/chat/completions", json=ask).status_code == 200
        for bad in ({"messages": []}, {"chat_template_kwargs": {"tokenize": True}}):
            assert "cannot render" in error_of(http.post("/v1/chat/completions", json=ask | bad))["message"]


@pytest.mark.parametrize("chat_format", [(), ("--chat_format", "mtmd")])
def test_a_model_and_its_projector_from_the_hub(hub, chat_format):  # noqa: F811
    pair = models.tiny_vision()
    hub.publish("acme/eyes", {"a.gguf": Path(pair.model).read_bytes(), "mmproj.gguf": Path(pair.mmproj).read_bytes()})
    with loaded("--hf_model_repo_id", "acme/eyes", "--clip_model_path", "mm*", *chat_format, model="a.*"):
        assert (sorted(hub.downloads), llama_cpp.live_handles()["projector"]) == (["a.gguf", "mmproj.gguf"], 1)


def test_create_app_in_each_of_its_ways(tmp_path, monkeypatch):
    def served(app):
        with TestClient(app) as http:
            assert llama_cpp.live_handles()["model"] == 1
            name = http.post("/v1/completions", json={"max_tokens": 1}).json()["model"]
        assert llama_cpp.live_handles()["model"] == 0
        return name

    model = {"model": models.tiny(), **QUIET}
    assert served(create_app(Settings(model_alias="a", **model))) == "a"
    assert served(create_app(None, ServerSettings(), [ModelSettings(model_alias="b", **model)])) == "b"
    with pytest.raises(ValueError, match="together"):
        create_app(server_settings=ServerSettings())
    for name, value in (model | {"model_alias": "c"}).items():
        monkeypatch.setenv(name.upper(), str(value))
    assert served(create_app()) == "c"
    (tmp_path / "c.json").write_text(json.dumps({"models": [{"model_alias": "d", **model}]}))
    monkeypatch.setenv("CONFIG_FILE", str(tmp_path / "c.json"))
    assert served(create_app(Settings(**model))) == "d"


def test_routes_that_a_program_adds_are_behind_the_key():
    app = create_app(Settings(model=models.tiny(), api_key="k", root_path="/llm", **QUIET))

    @app.get("/teapot")
    def teapot():
        raise HTTPException(418, {"brew": "tea"})

    @app.websocket("/socket")
    async def socket(connection: WebSocket):
        await connection.accept()
        await connection.send_text("in")

    with TestClient(app) as http:
        assert [http.get(path).status_code for path in ("/health", "/llm/health", "/llm/teapot")] == [200, 200, 401]
        with pytest.raises(WebSocketDisconnect), http.websocket_connect("/socket"):
            pass
        http.headers["authorization"] = "Bearer k"
        assert http.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]
        assert http.get("/llm/teapot").json()["detail"] == {"brew": "tea"}
        with http.websocket_connect("/socket") as connection:
            assert connection.receive_text() == "in"


def test_a_failure_of_the_server_is_logged_and_not_shown(caplog):
    def fail(**_):
        raise RuntimeError(f"{ROOT}\nforged")

    def fail_later(**_):
        yield {"choices": [{"delta": {}, "finish_reason": None}]}
        fail()

    handlers = llama_cpp.llama_chat_format.LlamaChatCompletionHandlerRegistry()
    handlers.register_chat_completion_handler("failing", lambda **k: (fail_later if k["stream"] else fail)(**k))
    try:
        with TestClient(create_app(Settings(model=models.tiny(), chat_format="failing", **QUIET))) as http:
            plain, streamed = (http.post("/v1/chat/completions", json={"stream": stream}) for stream in (False, True))
            assert http.post("/v1/completions", json={}).status_code == 200
    finally:
        handlers.unregister_chat_handler("failing")
    assert error_of(plain, 500)["type"] == "internal_server_error"
    assert streamed.text.endswith(f"data: {plain.text}\n\n")
    assert str(ROOT) not in plain.text
    assert caplog.text.count("\\nforged") - caplog.text.count("raise RuntimeError") == 2
    assert "\nforged" not in caplog.text


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_with_settings_from_the_environment(tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run(
        [*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, capture_output=True, check=True
    )
    variables = {"MODEL": models.tiny(), "SSL_KEYFILE": os.fspath(tmp_path / "key"), "PORT": "0"}
    variables["WEB_CONCURRENCY"] = "2"  # hosting services set it, and uvicorn reads it
    trust = ssl.create_default_context(cafile=tmp_path / "cert")
    with serving(env=variables, verify=trust, ssl_certfile=tmp_path / "cert", port=65536, **QUIET) as server:
        assert server.url.startswith("https://")
        assert server.post("/v1/completions", max_tokens=1).json()["model"] == models.tiny()
