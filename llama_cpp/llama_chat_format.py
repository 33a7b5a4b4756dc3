"""Chat formats, formatters and handlers."""

# ruff: noqa: I001

from functools import partial
from typing import Any

from ._chat.tools import chatml
from ._chat.tools import functionary
from ._chat.templates.formats import (
    CHATML_CHAT_TEMPLATE as CHATML_CHAT_TEMPLATE,
    FORMATS,
    LLAMA3_INSTRUCT_CHAT_TEMPLATE as LLAMA3_INSTRUCT_CHAT_TEMPLATE,
    MISTRAL_INSTRUCT_CHAT_TEMPLATE as MISTRAL_INSTRUCT_CHAT_TEMPLATE,
    MIXTRAL_INSTRUCT_CHAT_TEMPLATE as MIXTRAL_INSTRUCT_CHAT_TEMPLATE,
    guess_chat_format_from_gguf_metadata as guess_chat_format_from_gguf_metadata,
)
from ._chat.templates.formatter import (
    ChatFormatter as ChatFormatter,
    ChatFormatterResponse as ChatFormatterResponse,
    Jinja2ChatFormatter as Jinja2ChatFormatter,
)
from ._chat.handler import (
    LlamaChatCompletionHandler as LlamaChatCompletionHandler,
    LlamaChatCompletionHandlerNotFoundException as LlamaChatCompletionHandlerNotFoundException,
    LlamaChatCompletionHandlerRegistry as LlamaChatCompletionHandlerRegistry,
    as_handler,
    chat_formatter_to_chat_completion_handler as chat_formatter_to_chat_completion_handler,
    get_chat_completion_handler as get_chat_completion_handler,
    register_chat_completion_handler as register_chat_completion_handler,
    register_chat_format as register_chat_format,
)
from ._chat.hugging_face import (
    hf_autotokenizer_to_chat_completion_handler as hf_autotokenizer_to_chat_completion_handler,
    hf_autotokenizer_to_chat_formatter as hf_autotokenizer_to_chat_formatter,
    hf_tokenizer_config_to_chat_completion_handler as hf_tokenizer_config_to_chat_completion_handler,
    hf_tokenizer_config_to_chat_formatter as hf_tokenizer_config_to_chat_formatter,
)
from ._chat.request import gbnf_of, schema_of
from ._chat.responses import convert_completion_to_chat as _convert_completion_to_chat  # noqa: F401
from ._chat.responses import convert_completion_to_chat_function as _convert_completion_to_chat_function  # noqa: F401
from ._chat.turn import Planner, take_turn
from .llama_grammar import LlamaGrammar
from .llama_multimodal import *  # noqa: F403

CHATML_BOS_TOKEN = MISTRAL_INSTRUCT_BOS_TOKEN = "<s>"
CHATML_EOS_TOKEN = "<|im_end|>"
MISTRAL_INSTRUCT_EOS_TOKEN = "</s>"


def _grammar_for_response_format(response_format: Any, verbose: bool = False) -> LlamaGrammar | None:
    schema = schema_of(response_format)
    return None if schema is None else LlamaGrammar.from_string(gbnf_of(schema), verbose=verbose)


def _format(name: str) -> ChatFormatter:
    return register_chat_format(name)(FORMATS[name])


def _handler(plan: Planner, *names: str) -> LlamaChatCompletionHandler:
    handler = as_handler(partial(take_turn, plan=plan))
    for name in names:
        register_chat_completion_handler(name)(handler)
    return handler


format_llama2 = _format("llama-2")
format_llama3 = _format("llama-3")
format_llama4 = _format("llama-4")
format_alpaca = _format("alpaca")
format_qwen = _format("qwen")
format = _format("vicuna")
format_oasst_llama = _format("oasst_llama")
format_baichuan2 = _format("baichuan-2")
format_baichuan = _format("baichuan")
format_openbuddy = _format("openbuddy")
format_redpajama_incite = _format("redpajama-incite")
format_snoozy = _format("snoozy")
format_phind = _format("phind")
format_intel = _format("intel")
format_open_orca = _format("open-orca")
format_mistrallite = _format("mistrallite")
format_zephyr = _format("zephyr")
format_pygmalion = _format("pygmalion")
format_chatml = _format("chatml")
format_mistral_instruct = _format("mistral-instruct")
format_chatglm3 = _format("chatglm3")
format_openchat = _format("openchat")
format_saiga = _format("saiga")
format_gemma = _format("gemma")

functionary_chat_handler = _handler(functionary.plan_first_version, "functionary")
functionary_v1_v2_chat_handler = _handler(functionary.plan_v1_or_v2, "functionary-v2", "functionary-v1")
chatml_function_calling = _handler(chatml.plan, "chatml-function-calling")
