"""The routes that llama-server's own clients use: their bodies and their work."""

from typing import Any

from pydantic import Field, StrictInt

from .._call import Call
from .._chat.messages import require_text
from .._compat.chat import preview
from .._compat.completion import completion_events
from .._compat.host import begin, tokenizer_of
from .._compat.multimodal.handler import MultimodalHandler
from .._core.options import CompletionOptions
from .._core.prompts import completion_prompt
from .._limits import limits
from .._wire import llama_server
from .._wire.transcript import objects
from ..llama import Llama
from ._apis import Json
from ._failures import Failure
from ._queue import Loaded
from ._work import chat_keywords, for_generating, without_content
from .types import CreateChatCompletionRequest, _example, _List, _Object, _Request, _Sampling


class TokenizeRequest(_Request):
    model_config = _example(content="Count me.")

    content: str
    add_special: bool = False
    """Add the BOS and EOS that the model asks for."""
    parse_special: bool = True
    """Read the text of a special token as that token."""
    with_pieces: bool = False
    """Give each token as its id and its piece: a text, or else a list of bytes."""


class DetokenizeRequest(_Request):
    model_config = _example(tokens=[72, 105])

    tokens: _List[StrictInt]


class ModelRequest(_Request):
    model_config = _example(model="gpt-4o")

    model: str = Field(max_length=4096)
    """A name that /v1/models lists."""


class InfillRequest(_Sampling):
    model_config = _example(input_prefix="def add(a, b):\n", input_suffix="\n\nprint(add(1, 2))", n_predict=16)

    input_prefix: str
    input_suffix: str
    prompt: str = ""
    """Continues input_prefix."""
    input_extra: _List[_Object] = Field(default=[])
    """Other files, each a text with a filename. Where not all fit, the first are left out."""
    n_predict: int = Field(default=-1, ge=-1)
    """The most tokens to generate. -1 is no limit, and 0 only reads the prompt."""
    stop: str | _List[str] | None = None
    stream: bool = False
    repeat_penalty: float = Field(default=1.0, ge=0)


def tokenize_content(body: TokenizeRequest, loaded: Loaded, call: Call) -> Json:
    tokens = loaded.llama.tokenize(body.content.encode(), body.add_special, body.parse_special)
    if not body.with_pieces:
        return {"tokens": tokens}
    entries = {
        token: {"id": token, "piece": _shown(loaded.llama._backend.model.piece(token, True))} for token in {*tokens}
    }
    return {"tokens": [entries[token] for token in tokens]}


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def detokenize_content(body: DetokenizeRequest, loaded: Loaded, call: Call) -> Json:
    tokens = loaded.llama._backend.model.checked_tokens(body.tokens).tolist()
    return {"content": loaded.llama.detokenize(tokens, special=True).decode(errors="replace")}


def apply_template(body: CreateChatCompletionRequest, loaded: Loaded, call: Call) -> Json:
    return {"prompt": preview(loaded.llama, chat_keywords(body, loaded), call).text}


def properties(loaded: Loaded, call: Call) -> Json:
    llama, model = loaded.llama, loaded.llama._backend.model
    sees = hears = False
    if isinstance(llama.chat_handler, MultimodalHandler):
        projector = llama.chat_handler._projectors.current()
        sees, hears = projector.sees, projector.hears
    defaults = InfillRequest(input_prefix="", input_suffix="")
    params = defaults.model_dump(include={"temperature", "top_k", "top_p", "min_p", "typical_p", "n_predict"})
    return {
        "default_generation_settings": {"n_ctx": llama._backend.capacity, "params": params},
        "total_slots": llama.n_parallel,
        "model_alias": loaded.name,
        "model_path": loaded.name,  # an alias is there to hide the path
        "modalities": {"vision": sees, "audio": hears},
        "chat_template": llama._chat_templates.get("chat_template.default", ""),
        "bos_token": model.token_text(model.bos),
        "eos_token": model.token_text(model.eos),
    }


def infill(body: InfillRequest, loaded: Loaded, call: Call) -> Any:
    llama, backend = loaded.llama, loaded.llama._backend
    keywords = body.model_dump(include={*_Sampling.model_fields, "stop", "stream"}) | for_generating(body, loaded)
    if min(backend.model.infill) < 0:
        raise Failure(400, "This model has no tokens for filling in the middle.", "model_not_supported", param="model")
    options = CompletionOptions.of(
        {"suffix": body.input_suffix}, penalty_last_n=0, model="", spm_infill=llama.spm_infill
    )
    ids = completion_prompt(backend, tokenizer_of(llama), body.input_prefix + body.prompt, options).ids
    # The same for every n_predict up to that, so that a request with 0 prepares the prefix of those that follow.
    room = backend.capacity - len(ids) - max(body.n_predict, backend.capacity // 8)
    extra, truncated = _other_files(llama, body.input_extra, room)
    start = int(ids[0] == backend.model.bos)
    ids[start:start] = extra

    events = completion_events(
        llama, ids, keywords | {"max_tokens": body.n_predict or 1, "timings": True}, begin(llama, call)
    )
    events = events if body.n_predict else without_content(events)
    return (llama_server.completion_chunks if body.stream else llama_server.completion)(events, truncated)


def _other_files(llama: Llama, files: list[Json], room: int) -> tuple[list[int], bool]:
    """The last files that fit `room`, laid out as a repository if the model knows how; and whether any is left out."""
    repository, separator = llama._backend.model.infill_files

    def tokens(text: str) -> list[int]:
        return llama.tokenize(text.encode(), add_bos=False)

    def heading(name: str) -> list[int]:
        return [separator, *tokens(f"{name}\n")] if separator >= 0 else tokens("\n\n--- snippet ---\n\n")

    given = [
        (require_text({"filename": "tmp"} | file, "filename", where), require_text(file, "text", where))
        for file, where in objects(files, "input_extra")
    ]
    opening = [repository, *tokens("myproject\n")] if repository >= 0 else []
    closing = heading("filename") if separator >= 0 else []
    room -= len(opening) + len(closing)
    kept: list[list[int]] = []
    for name, text in reversed(given):
        if len(name) + len(text) > room * limits.prompt_characters_per_cell:
            break
        if len(file := heading(name) + tokens(text)) > room:
            break
        kept.append(file)
        room -= len(file)
    laid_out = [*opening, *(token for file in reversed(kept) for token in file), *closing]
    return laid_out if room >= 0 else [], len(kept) < len(given)
