"""Chat formats, formatters and handlers."""

# ruff: noqa: I001

from typing import Any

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
    StopAtTokens,  # noqa: F401  old pickles look for it here
)
from ._compat.handlers import (
    LlamaChatCompletionHandler as LlamaChatCompletionHandler,
    LlamaChatCompletionHandlerNotFoundException as LlamaChatCompletionHandlerNotFoundException,
    LlamaChatCompletionHandlerRegistry as LlamaChatCompletionHandlerRegistry,
    Jinja2ChatFormatter as Jinja2ChatFormatter,
    as_reply,
    chat_formatter_to_chat_completion_handler as chat_formatter_to_chat_completion_handler,
    get_chat_completion_handler as get_chat_completion_handler,
    register_chat_completion_handler as register_chat_completion_handler,
    register_chat_format as register_chat_format,
)
from ._compat.hugging_face import (
    hf_autotokenizer_to_chat_completion_handler as hf_autotokenizer_to_chat_completion_handler,
    hf_autotokenizer_to_chat_formatter as hf_autotokenizer_to_chat_formatter,
    hf_tokenizer_config_to_chat_completion_handler as hf_tokenizer_config_to_chat_completion_handler,
    hf_tokenizer_config_to_chat_formatter as hf_tokenizer_config_to_chat_formatter,
)
from ._chat.request import gbnf_of, schema_of
from ._chat.turn import Turn
from ._core.reply import read_reply
from ._wire.openai import completion_events
from .llama_grammar import LlamaGrammar
from .llama_multimodal import *  # noqa: F403

CHATML_BOS_TOKEN = MISTRAL_INSTRUCT_BOS_TOKEN = "<s>"
CHATML_EOS_TOKEN = "<|im_end|>"
MISTRAL_INSTRUCT_EOS_TOKEN = "</s>"


def _grammar_for_response_format(response_format: Any, verbose: bool = False) -> LlamaGrammar | None:
    schema = schema_of(response_format)
    return None if schema is None else LlamaGrammar.from_string(gbnf_of(schema), verbose=verbose)


def _convert_completion_to_chat(completion_or_chunks: Any, stream: bool = False) -> Any:
    """The completion's text as the assistant's content."""
    return _convert_completion_to_chat_function("", completion_or_chunks, stream)


def _convert_completion_to_chat_function(tool_name: str, completion_or_chunks: Any, stream: bool) -> Any:
    """The completion's text as the arguments of one call of `tool_name`."""
    events = read_reply(
        Turn("", forced=tool_name), completion_events(completion_or_chunks if stream else [completion_or_chunks])
    )
    reply = as_reply(events, {"stream": stream, "stream_options": {"include_usage": True}})
    return reply if stream else reply | {"usage": completion_or_chunks["usage"]}


format_llama2 = FORMATS["llama-2"]
format_llama3 = FORMATS["llama-3"]
format_llama4 = FORMATS["llama-4"]
format_alpaca = FORMATS["alpaca"]
format_qwen = FORMATS["qwen"]
format = FORMATS["vicuna"]
format_oasst_llama = FORMATS["oasst_llama"]
format_baichuan2 = FORMATS["baichuan-2"]
format_baichuan = FORMATS["baichuan"]
format_openbuddy = FORMATS["openbuddy"]
format_redpajama_incite = FORMATS["redpajama-incite"]
format_snoozy = FORMATS["snoozy"]
format_phind = FORMATS["phind"]
format_intel = FORMATS["intel"]
format_open_orca = FORMATS["open-orca"]
format_mistrallite = FORMATS["mistrallite"]
format_zephyr = FORMATS["zephyr"]
format_pygmalion = FORMATS["pygmalion"]
format_chatml = FORMATS["chatml"]
format_mistral_instruct = FORMATS["mistral-instruct"]
format_chatglm3 = FORMATS["chatglm3"]
format_openchat = FORMATS["openchat"]
format_saiga = FORMATS["saiga"]
format_gemma = FORMATS["gemma"]

functionary_chat_handler = get_chat_completion_handler("functionary")
functionary_v1_v2_chat_handler = get_chat_completion_handler("functionary-v2")
chatml_function_calling = get_chat_completion_handler("chatml-function-calling")
