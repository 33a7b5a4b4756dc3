"""Prompts, stops and response shapes, compared with the reference's."""

import inspect
import json

from llama_cpp import llama_chat_format
from tests.chat.support import TOOLS, named
from tests.support import models
from tests.support.reference import run_reference

SYSTEM = {"role": "system", "content": "Be {brief}."}
USER = {"role": "user", "content": "Hi <|im_end|> {} é"}
ASSISTANT = {"role": "assistant", "content": "Hello."}
CONVERSATIONS = [
    [],
    [SYSTEM],
    [USER],
    [SYSTEM, USER, ASSISTANT, USER],
    [USER, ASSISTANT, USER, ASSISTANT],
    [USER, USER, SYSTEM, {"role": "tool", "content": "42"}, SYSTEM],
    [{**SYSTEM, "content": ""}, {**USER, "content": ""}, {**ASSISTANT, "content": ""}, USER],
    [SYSTEM, {**USER, "content": ""}],
]
NESTED = {
    "type": "object",
    "properties": {
        "kind": {"$ref": "#/$defs/Kind", "description": "It's <which>"},
        "rows": {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "number"}}}},
    },
    "$defs": {"Kind": {"enum": ["a", "b"]}},
}
ALL_TOOLS = [*TOOLS, {"type": "function", "function": {"name": "nested", "parameters": NESTED}}]
CALL = {"role": "assistant", "content": None, "function_call": {"name": "add", "arguments": "{}"}}
RESULT = {"role": "function", "name": "add", "content": "3"}
CORRECTED = {"format_intel", "format_saiga", "format_open_orca", "format_llama4"}


def on_both(function, *arguments):
    """What `function` returns here and in the reference's interpreter."""
    call = f"print(json.dumps({function.__name__}(*json.loads(sys.argv[1]))))"
    theirs = run_reference(
        f"import json, sys\n{inspect.getsource(function)}{call}", json.dumps(arguments)
    ).stdout.splitlines()[-1]
    return json.loads(json.dumps(function(*arguments))), json.loads(theirs)


def named_formats(names, conversations):
    from llama_cpp import llama_chat_format as module

    found = {name: [vars(getattr(module, name)(messages)) for messages in conversations] for name in names}
    constants = {name: value for name, value in vars(module).items() if name.endswith(("_TEMPLATE", "_TOKEN"))}
    guesses = {
        k: module.guess_chat_format_from_gguf_metadata({"tokenizer.chat_template": v}) for k, v in constants.items()
    }
    registered = sorted(set(module.LlamaChatCompletionHandlerRegistry()._chat_handlers) - {"llama-4"})
    return {**found, **constants, "guesses": guesses, "registered": registered}


def test_named_formats():
    names = sorted({name for name in vars(llama_chat_format) if name.startswith("format")} - CORRECTED)
    ours, theirs = on_both(named_formats, names, CONVERSATIONS)
    assert (len(names), len(ours["registered"])) == (20, 27)
    assert ours == theirs


def templates(paths, conversations):
    from pathlib import Path

    from llama_cpp import llama_chat_format as module

    found = {}
    for path in paths:
        text = Path(path).read_text(encoding="utf-8")
        config = {"chat_template": text, "bos_token": "<B>", "eos_token": "<E>"}
        makers = {
            "jinja": lambda text=text: module.Jinja2ChatFormatter(text, "<E>", "<B>"),
            "config": lambda config=config: module.hf_tokenizer_config_to_chat_formatter(config),
        }
        for kind, make in makers.items():
            try:
                formatter = make()
                found[f"{kind} {path}"] = [vars(formatter(messages=messages)) for messages in conversations]
            except Exception:
                continue
    return found


def test_real_templates():
    names = ["Qwen-Qwen3-0.6B", "meta-llama-Llama-3.2-3B-Instruct", "google-gemma-2-2b-it", "HuggingFaceTB-SmolLM3-3B"]
    names += ["mistralai-Mistral-Nemo-Instruct-2407", "deepseek-ai-DeepSeek-V3.1", "GLM-4.7-Flash", "Qwen3.5-4B"]
    ours, theirs = on_both(templates, list(map(models.template, names)), [[USER], [USER, ASSISTANT, USER]])
    assert len(theirs) >= len(names) + 5
    assert {key: ours.get(key) for key in theirs} == theirs


def chats(model, cases):
    from llama_cpp import Llama

    def plain(response):
        usage = {key: count for key, count in response.get("usage", {}).items() if key != "prompt_tokens_details"}
        text = json.dumps({**response, "created": 0, "usage": usage}, default=float)
        return json.loads(text.replace(response["id"].removeprefix("chat"), "ID"))

    found = []
    for chat_format, options in cases:
        llm = Llama(
            model, chat_format=chat_format, n_ctx=2048, n_threads=1, flash_attn=False, logits_all=True, verbose=False
        )
        asked = {}

        def spy(llm=llm, asked=asked, **arguments):
            prompt = arguments["prompt"]
            asked["prompt"] = llm.tokenize(prompt.encode(), True, True) if isinstance(prompt, str) else list(prompt)
            asked["stop"] = list(arguments["stop"])
            return Llama.create_completion(llm, **arguments)

        llm.create_completion = spy
        response = llm.create_chat_completion(**{"temperature": 0, "max_tokens": 5, "seed": 1, **options})
        found.append({**asked, "response": list(map(plain, response)) if options.get("stream") else plain(response)})
        del llm.create_completion
        llm.close()
    return found


def test_whole_responses():
    messages = [SYSTEM, USER]
    flag = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    forced = {"tools": [{"type": "function", "function": {"name": "f", "parameters": flag}}], "tool_choice": named("f")}
    cases = [
        (None, {"messages": messages}),
        (None, {"messages": messages, "stream": True, "stop": "zz"}),
        (None, {"messages": messages, "temperature": 1.5, "seed": 7}),
        (None, {"messages": messages, "max_tokens": 30, **forced}),
        ("llama-2", {"messages": messages, "stop": ["zz"]}),
        ("chatml", {"messages": messages, "stream": True}),
        ("chatml", {"messages": messages, "tools": TOOLS, "tool_choice": "none"}),
    ]
    ours, theirs = on_both(chats, models.tiny(), cases)
    assert ours == theirs


def test_prompts_of_the_function_calling_formats():
    user = {"role": "user", "content": "Hi"}
    forced = {"tools": ALL_TOOLS, "tool_choice": named("add")}
    legacy = {"functions": [tool["function"] for tool in ALL_TOOLS], "function_call": {"name": "add"}}
    cases = [
        ("chatml-function-calling", {"messages": [SYSTEM, user, ASSISTANT, user]}),
        ("chatml-function-calling", {"messages": [SYSTEM, user, ASSISTANT, user], **forced}),
        ("functionary", {"messages": [SYSTEM, user, ASSISTANT, user]}),
        ("functionary", {"messages": [user], **forced}),
        ("functionary", {"messages": [user, CALL, RESULT], **legacy}),
    ]
    ours, theirs = on_both(chats, models.tiny(), cases)
    for case in theirs[-2:]:
        case["stop"].remove("user:")  # it would cut a call whose arguments hold that text
    assert [(case["prompt"], case["stop"]) for case in ours] == [(case["prompt"], case["stop"]) for case in theirs]


def functionary_prompts(model, cases):
    import json
    import sys
    from types import SimpleNamespace
    from unittest import mock

    from llama_cpp import Llama

    class Asked(Exception):
        pass

    def stop_there(prompt, **_):
        raise Asked(llm.tokenize(prompt.encode(), True, True) if isinstance(prompt, str) else list(prompt))

    found = []
    llm = Llama(model, chat_format="functionary-v2", n_threads=1, verbose=False)
    llm.create_completion = stop_there
    for markers in (["<|START_OF_FUNCTION_CALL|>"], []):
        # In place of MeetKai's tokenizer, one whose template shows all that it is given.
        llm.tokenizer_.hf_tokenizer = SimpleNamespace(
            additional_special_tokens=markers,
            get_added_vocab=markers.copy,
            apply_chat_template=lambda messages, **_: json.dumps(messages, sort_keys=True),
        )
        for options in cases:
            try:
                with mock.patch.dict(sys.modules, transformers=SimpleNamespace(AutoTokenizer=None)):
                    llm.create_chat_completion(**json.loads(json.dumps(options)))
            except Asked as asked:
                found.append(llm.detokenize(asked.args[0], special=True).decode())
    del llm.create_completion
    llm.close()
    return found


def test_prompts_of_functionary_v1_and_v2():
    functions = [tool["function"] for tool in ALL_TOOLS]
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    answered = [{**ASSISTANT, "content": None, "tool_calls": [call]}, {**RESULT, "role": "tool", "tool_call_id": "1"}]
    cases = [
        {"messages": [SYSTEM, USER, ASSISTANT, USER]},
        *({"messages": [USER], "tools": ALL_TOOLS, "tool_choice": c} for c in (None, "auto", "none", named("add"))),
        {"messages": [USER, *answered], "tools": ALL_TOOLS},
        {"messages": [USER, CALL, RESULT], "functions": functions},
        {"messages": [USER], "functions": functions, "function_call": {"name": "add"}},
    ]
    ours, theirs = on_both(functionary_prompts, models.tiny(), cases)
    assert len(theirs) == 2 * len(cases)
    assert ours == theirs
