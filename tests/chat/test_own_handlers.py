"""Handlers that programs build from the module's parts, private ones included."""

import json

from llama_cpp import llama_chat_format as formats
from tests.chat.support import QUESTION, WEATHER, ZURICH, calls, load, named, prompt_of, say, say_both_ways, source
from tests.chat.test_template_tools import CITY


def test_a_handler_made_of_the_private_converters():
    def handler(llama, messages, tool_choice, response_format, logits_processor, stream, **_):
        grammar = formats._grammar_for_response_format(response_format, verbose=False)
        options = {"grammar": grammar, "logits_processor": logits_processor, "stream": stream, "max_tokens": 40}
        result = llama.create_completion(messages[0]["content"], **options)
        if tool_choice:
            return formats._convert_completion_to_chat_function(tool_choice["function"]["name"], result, stream)
        return formats._convert_completion_to_chat(result, stream=stream)

    response_format = {"type": "json_object", "schema": WEATHER["function"]["parameters"]}
    with load(chat_handler=handler) as llm:
        choice = say_both_ways(llm, CITY.replace("city", "ciao"), response_format=response_format)
        assert json.loads(choice["message"]["content"]) == ZURICH[1]
        choice = say_both_ways(llm, CITY, tool_choice=named("get_weather"))
        assert (calls(choice), choice["finish_reason"]) == ([ZURICH], "tool_calls")


def test_a_wrapped_default_handler_passes_its_keywords_to_the_template():
    with load(template="Qwen-Qwen3-0.6B") as llm:
        default = llm._chat_handlers["chat_template.default"]
        llm.chat_handler = lambda **keywords: default(**keywords, enable_thinking=False)
        for options in ({}, {"tools": [WEATHER]}):
            assert prompt_of(llm, QUESTION, **options).endswith("</think>\n\n")


def test_a_handler_from_a_tokenizer_config():
    config = {"chat_template": source("google-gemma-2-2b-it"), "bos_token": "<bos>", "eos_token": "<eos>"}
    with load(chat_handler=formats.hf_tokenizer_config_to_chat_completion_handler(config)) as llm:
        assert prompt_of(llm, QUESTION).startswith("<bos><start_of_turn>user\nWeather")
        assert say(llm, "Sunny.<eos>more")["choices"][0]["message"]["content"] == "Sunny."
