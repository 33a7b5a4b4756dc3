"""`Llama` as this package sees it: what programs assign to it or replace on it, and so must be read at each call."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from .._call import Call, MediaAccess
from .._core.backend import Backend, Tokenizer
from .._core.local import LocalBackend
from .._engine.state import LlamaState
from .._errors import InvalidArgumentError
from .._native.sampler import SamplingOptions
from ..llama_cache import BaseLlamaCache
from ..llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from .detour import current_call, is_replaced


class Host(Tokenizer, Protocol):
    model_path: str
    verbose: bool
    n_threads_batch: int
    last_n_tokens_size: int
    spm_infill: bool
    cache: BaseLlamaCache | None
    draft_model: Any
    tokenizer_: BaseLlamaTokenizer
    chat_format: str | None
    chat_handler: Any
    _chat_handlers: dict[str, Any]
    _chat_templates: dict[str, str]
    _options: dict[str, Any]
    _stack: ExitStack
    _seed: int
    _media_access: MediaAccess | None
    # The sampler that a program assigned, or else the options of the last generation.
    _latest_sampler: SamplingOptions | Any

    @property
    def _backend(self) -> Backend: ...
    @property
    def _ctx(self) -> Any: ...
    @property
    def generate(self) -> Callable[..., Any]: ...
    def set_seed(self, seed: int) -> None: ...
    def save_state(self) -> LlamaState: ...
    def load_state(self, state: LlamaState) -> None: ...


def begin(llama: Host, call: Call | None) -> Call:
    """The call that was passed in, that of the hook which is calling, or a new one. `abort` reaches it from now on."""
    call = llama._backend.watch(call or current_call() or Call(llama._media_access))
    llama._backend.check_callable()
    return call


def tokenizer_of(llama: Host) -> Tokenizer:
    replaced = is_replaced(llama, "tokenize") or is_replaced(llama, "detokenize")
    return llama if replaced or type(llama.tokenizer_) is not LlamaTokenizer else llama.tokenizer_


def drafter_of(llama: Host) -> Any:
    """`draft_model`, or its backend if it is a `Llama`."""
    backend = getattr(llama.draft_model, "_backend", None)
    if backend and (llama._options["isolated"] or llama.draft_model._options["isolated"]):
        raise InvalidArgumentError("With isolated=True on either side, give draft_model as a path, not as a Llama.")
    return backend if isinstance(backend, LocalBackend) else llama.draft_model
