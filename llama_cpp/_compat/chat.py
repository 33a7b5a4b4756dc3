"""A chat on a `Llama`: which handler answers it."""

import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from .._call import Call
from .._chat.templates.formats import guess_chat_format_from_gguf_metadata
from .._core.events import Done, Events, Start, Timings, Usage
from .._core.overflow import drops_oldest
from .._errors import ArgumentTypeError, CancelledError, InvalidArgumentError, LlamaError
from .._native.log import warn_of_loss
from .._native.params import flash_attn_type
from .._native.preflight import ProjectorNeeds
from .._native.process import dismiss_threads
from .._native.projector import ProjectorFile
from .._wire.openai import chat_events, closing_if_possible
from .detour import Detour, call_method, is_replaced
from .handlers import Handler, Jinja2ChatFormatter, as_reply, get_chat_completion_handler
from .host import Host, begin
from .keywords import FurtherChat, as_keywords

_DEFAULT_TEMPLATE = "chat_template.default"
_DEFAULTS = {"max_tokens": None, "presence_penalty": 0.0, "repeat_penalty": 1.0, "stop": ()}


def projector_file(options: Mapping[str, Any], handler: object) -> ProjectorFile | None:
    """The projector that the constructor names, itself or through its handler."""
    defaults, path = {"use_gpu": True, "image_min_tokens": -1, "image_max_tokens": -1}, options["mmproj_path"]
    if path is None:
        path = getattr(handler, "clip_model_path", None)
        given = {name: getattr(handler, name, default) for name, default in defaults.items()}
    else:
        given = {**defaults, **options, **(options["chat_handler_kwargs"] or {})}
    if path is None:
        return None
    bounds = given["image_min_tokens"] or -1, given["image_max_tokens"] or -1
    return ProjectorFile.checked(path, bool(given["use_gpu"]), flash_attn_type(options["flash_attn"]), *bounds)


def projector_needs(options: Mapping[str, Any], handler: object) -> ProjectorNeeds:
    with suppress(LlamaError):  # loading the projector reports it
        if file := projector_file(options, handler):
            return file.needs()
    return ProjectorNeeds()


def set_up(llama: Host, options: Mapping[str, Any]) -> None:
    """Give the model a handler for each of its templates, and choose the one that answers."""
    drops_oldest(options["overflow"])
    model, override = llama._backend.model, options["chat_template"]
    if not isinstance(override, (str, type(None))):
        raise ArgumentTypeError(f"chat_template must be Jinja text, not {type(override).__name__}.")
    llama._chat_templates = model.chat_templates | ({_DEFAULT_TEMPLATE: override} if override else {})
    eos, bos = model.token_text(model.eos), model.token_text(model.bos)
    llama._chat_handlers = {
        name: Jinja2ChatFormatter(source, eos, bos, stop_token_ids=[model.eos]).to_chat_handler()
        for name, source in llama._chat_templates.items()
    }
    if options["mmproj_path"] is not None:
        from .multimodal.gguf import MTMDChatHandler

        if llama.chat_handler is not None:
            warn_of_loss("mmproj_path replaces the chat_handler that was passed beside it.")
        keywords = {name: options[name] for name in ("image_min_tokens", "image_max_tokens") if options[name]}
        keywords |= {"verbose": llama.verbose, **(options["chat_handler_kwargs"] or {})}
        llama.chat_handler = MTMDChatHandler(clip_model_path=options["mmproj_path"], **keywords)
        llama.chat_handler._init_mtmd_context(llama)
        dismiss_threads()
    elif llama.chat_format is None and llama.chat_handler is None:
        guess = None if override else guess_chat_format_from_gguf_metadata(model.metadata)
        llama.chat_format = (guess or _DEFAULT_TEMPLATE) if _DEFAULT_TEMPLATE in llama._chat_templates else "llama-2"


def load_projector(llama: Host) -> None:
    """That of `chat_handler`, if this is one of ours that has any."""
    if isinstance(llama.chat_handler, Handler) and hasattr(llama.chat_handler, "_projectors"):
        handler: Any = llama.chat_handler
        with handler._projectors.lock:
            handler._begin_turn(llama)
            handler._init_mtmd_context(llama)
        dismiss_threads()


def handler_of(llama: Host) -> Any:
    name = llama.chat_format or ""
    return llama.chat_handler or llama._chat_handlers.get(name) or get_chat_completion_handler(name)


def answer(llama: Host, keywords: Mapping[str, Any], call: Call) -> Any:
    """One choice of `create_chat_completion`: the response, or its chunks."""
    handler, keywords = handler_of(llama), _for_handler(llama, keywords)
    try:
        if not _is_ours(handler):
            return Detour(call).run_lazily_too(handler, llama=llama, **keywords)
        return as_reply(handler._reply_events(llama, keywords, call), keywords)
    except CancelledError:
        llama._backend.check_open()
        if not call.cancelled:
            raise
    # It was aborted while its media was being read.
    timings = Timings(0, 0, 0.0, 0, 0.0) if keywords.get("timings") else None
    nothing = Start(keywords["model"] or llama.model_path), Done("abort", Usage(), timings=timings)
    return as_reply((event for event in nothing), keywords)


def reply_events(llama: Host, options: Mapping[str, Any], call: Call) -> Events:
    """`create_chat_completion(**options)` with one choice, for a wire format other than its own."""
    handler, options = handler_of(llama), {**options, "stream_options": {"include_usage": True}}
    if _is_ours(handler) and not is_replaced(llama, "create_chat_completion"):
        keywords = _for_handler(llama, as_keywords(FurtherChat, _DEFAULTS | options))
        events: Events = handler._reply_events(llama, keywords, begin(llama, call))
        return events
    result = call_method(llama, "create_chat_completion", call, **options)
    return chat_events([result] if isinstance(result, dict) else result)


class Preview(NamedTuple):
    text: str
    n_tokens: int


def preview(llama: Host, options: Mapping[str, Any], call: Call | None, *, bounded: bool = True) -> Preview:
    """The prompt of `create_chat_completion(**options)`, and its length with tools and media. Nothing is evaluated.

    It need not fit, but if `bounded`, one of more than twice the context may be refused.
    """
    if not _is_ours(handler := handler_of(llama)):
        raise InvalidArgumentError("This model's chat handler makes its own prompts, which cannot be seen or counted.")
    keywords = _for_handler(llama, as_keywords(FurtherChat, {**_DEFAULTS, **options}))
    room = 2 * llama._backend.capacity if bounded else sys.maxsize
    turn, prompt = handler._prepare(llama, keywords, begin(llama, call), room)
    turn.release()
    prompt.close()
    return Preview(turn.prompt, len(prompt.ids))


def _is_ours(handler: Any) -> bool:
    return isinstance(handler, Handler) and not is_replaced(handler, "__call__")


def _for_handler(llama: Host, given: Mapping[str, Any]) -> dict[str, Any]:
    keywords = {name: value for name, value in given.items() if name != "on_progress"}
    if not isinstance(of_call := keywords.pop("chat_template_kwargs", {}), Mapping):
        raise ArgumentTypeError("chat_template_kwargs must be a dict of template variables.")
    if variables := {**(llama._options["chat_template_kwargs"] or {}), **of_call}:
        keywords["chat_template_kwargs"] = variables
    if drops_oldest(keywords.pop("overflow", llama._options["overflow"])):
        keywords["overflow"] = "drop_oldest"
    if isinstance(tools := keywords.get("tools"), (list, tuple)) and any(map(callable, tools)):
        from .._agent.functions import FunctionTool

        keywords["tools"] = [FunctionTool(tool).definition if callable(tool) else tool for tool in tools]
    if isinstance(keywords["stop"], tuple):
        keywords["stop"] = list(keywords["stop"])  # handlers add their own with `+`
    return keywords


def as_openai_objects(create: Callable[[], Any]) -> Any:
    try:
        from openai.types.chat import ChatCompletion, ChatCompletionChunk
    except ImportError:
        raise ImportError("create_chat_completion_openai_v1 needs `pip install openai`.") from None
    result = create()

    def as_object(kind: Any, response: dict[str, Any]) -> Any:
        # OpenAI's types know no "abort", so such a response is built without validation.
        aborted = any(choice["finish_reason"] == "abort" for choice in response["choices"])
        return kind.construct(**response) if aborted else kind(**response)

    def chunks() -> Generator[Any, None, None]:
        with closing_if_possible(result):
            for chunk in result:
                yield as_object(ChatCompletionChunk, chunk)

    return as_object(ChatCompletion, result) if isinstance(result, dict) else chunks()
