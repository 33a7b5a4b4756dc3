"""`LlamaContext`, which is also what `Llama._ctx` is. It refuses the arguments on which llama.cpp would abort."""

import ctypes
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from typing_extensions import Self

from .. import llama_cpp as raw
from .._errors import ArgumentTypeError, ContextLengthError, EngineError, InvalidArgumentError
from .._native.context import WHOLE_CONTEXT, Context
from .batch import LlamaBatch
from .model import LlamaModel
from .owner import Owner

_Result = TypeVar("_Result")
_LOWEST_ADDRESS = 2**16
_FORKS_N_BATCH = 2048


class _User(Protocol):
    def check_may_leave(self, context: Context) -> None: ...
    def move(self, old: Context, new: Context) -> None: ...


class LlamaContext(Owner):
    _user: _User | None = None

    def __init__(self, *, model: LlamaModel, params: raw.llama_context_params, verbose: bool = True) -> None:
        roomy = raw.llama_context_params.from_buffer_copy(params)
        if params.embeddings and params.pooling_type <= raw.LLAMA_POOLING_TYPE_NONE:
            # Only the last batch's rows can be read, and programs written for the fork count on its batch size.
            roomy.n_batch = max(params.n_batch, min(params.n_ctx or _FORKS_N_BATCH, _FORKS_N_BATCH))
            roomy.n_ubatch = min(params.n_ubatch or params.n_batch, params.n_batch)  # the compute buffer grows with it
        context = Context(model._native, roomy)
        context.params = params  # programs edit it, and make the next context from it
        self._adopt(context, model, verbose)

    @classmethod
    def _wrap(cls, context: Context, model: LlamaModel) -> Self:
        adapter = cls.__new__(cls)
        adapter._adopt(context, model, model.verbose)
        return adapter

    def _adopt(self, context: Context, model: LlamaModel, verbose: bool) -> None:
        self._native, self._handle = context, context.handle
        self.model, self.params, self.verbose = model, context.params, verbose

    @staticmethod
    def default_params() -> raw.llama_context_params:
        return raw.llama_context_default_params()

    @property
    def ctx(self) -> int | None:
        return self._address

    @ctx.setter
    def ctx(self, address: int | None) -> None:
        """The pointer that is replaced becomes the program's, which may have freed it already."""
        old, address = self._native, address.value if isinstance(address, ctypes.c_void_p) else address
        if address is None:
            self._handle.disown()
            return
        if address != self._address:
            self._check_can_own(address)
        elif not old.was_replaced():
            if self._user:
                self._user.move(old, old)  # it may still be a new one, of the same sizes
            return
        if self._user:
            self._user.check_may_leave(old)
        self._handle.disown()
        self._adopt(Context(old.model, self.params, address=address), self.model, self.verbose)
        if self.params.embeddings:  # llama.cpp cannot be asked, and a completion may have left them off
            self._call(raw.llama_set_embeddings, True)
        if self._user:
            self._user.move(old, self._native)

    def _check_can_own(self, address: int) -> None:
        if not isinstance(address, int) or not _LOWEST_ADDRESS <= address < 2**64:
            raise ArgumentTypeError(f"ctx must be a context's address from llama_init_from_model, not {address!r}.")
        model = self._native.model.handle
        if raw.llama_get_model(address) != model.pointer:
            raise InvalidArgumentError("ctx can be given another context only of the same model.")
        if model.owns(address):
            raise InvalidArgumentError("That context has an owner, which would free it too. Assign it to llm._ctx.")

    def close(self) -> None:
        super().close()
        self._handle.close()  # it may be another than the stack knows

    @property
    def memory(self) -> int | None:
        return None if self._handle.closed else self._call(raw.llama_get_memory)

    def n_ctx(self) -> int:
        return self._call(raw.llama_n_ctx)

    def pooling_type(self) -> int:
        return self._call(raw.llama_pooling_type)

    def get_state_size(self) -> int:
        return self._native.state_size(WHOLE_CONTEXT)

    def set_n_threads(self, n_threads: int, n_threads_batch: int) -> None:
        self._call(raw.llama_set_n_threads, n_threads, n_threads_batch)

    def reset_timings(self) -> None:
        self._call(raw.llama_perf_context_reset)

    def print_timings(self) -> None:
        self._call(raw.llama_perf_context_print)

    def memory_clear(self, data: bool = True) -> None:
        self._on_memory(raw.llama_memory_clear, data)

    def kv_cache_clear(self) -> None:
        self.memory_clear()

    def kv_cache_seq_rm(self, seq_id: int, p0: int, p1: int) -> bool:
        """A negative `seq_id` means sequence 0, as in llama-cpp-python, and not all of them."""
        return self._on_memory(raw.llama_memory_seq_rm, self._sequence(max(seq_id, 0)), p0, p1)

    def kv_cache_seq_cp(self, seq_id_src: int, seq_id_dst: int, p0: int, p1: int) -> None:
        source, target = self._sequence(seq_id_src), self._sequence(seq_id_dst)
        last_cell = self._call(raw.llama_n_ctx_seq) - 1
        if source != target and not self._native.made_with.kv_unified and (p0 > 0 or 0 < p1 < last_cell):
            raise InvalidArgumentError("Without kv_unified only whole sequences can be copied. Pass -1 for p0 and p1.")
        self._on_memory(raw.llama_memory_seq_cp, source, target, p0, p1)

    def kv_cache_seq_keep(self, seq_id: int) -> None:
        self._on_memory(raw.llama_memory_seq_keep, self._sequence(seq_id))

    def kv_cache_seq_shift(self, seq_id: int, p0: int, p1: int, shift: int) -> None:
        if not self._on_memory(raw.llama_memory_can_shift):
            raise EngineError("This model's memory cannot be shifted. Remove the tokens and evaluate them again.")
        self._on_memory(raw.llama_memory_seq_add, self._sequence(seq_id), p0, p1, shift)

    def _on_memory(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        with self._handle.lock:
            return function(raw.llama_get_memory(self._handle.pointer), *arguments)

    def _sequence(self, seq_id: int) -> int:
        if not 0 <= seq_id < self._native.n_seq_max:
            raise InvalidArgumentError(f"There is no sequence {seq_id}: n_seq_max is {self._native.n_seq_max}.")
        return seq_id

    def decode(self, batch: LlamaBatch) -> None:
        self._process(raw.llama_decode, batch)

    def encode(self, batch: LlamaBatch) -> None:
        self._process(raw.llama_encode, batch)

    def _process(self, function: Callable[..., int], batch: LlamaBatch) -> None:
        limit = "n_batch" if self._call(raw.llama_get_causal_attn) else "n_ubatch"
        if batch.n_tokens() > (room := getattr(self._native, limit)):
            raise ContextLengthError(f"The batch has {batch.n_tokens()} tokens, but {limit} is {room}. Split it.")
        if batch.embd not in (0, self._native.model.n_embd_inp):
            raise InvalidArgumentError(f"The model takes embeddings of width {self._native.model.n_embd_inp}.")
        if result := self._call(function, batch._opened()):
            raise EngineError(f"{function.__name__} returned {result}")

    def get_logits(self) -> Any:
        return self._call(raw.llama_get_logits)

    def get_logits_ith(self, i: int) -> Any:
        return self._call(raw.llama_get_logits_ith, i)

    def get_embeddings(self) -> Any:
        return self._call(raw.llama_get_embeddings)

    def get_embeddings_ith(self, i: int) -> Any:
        return self._call(raw.llama_get_embeddings_ith, i)

    def get_embeddings_seq(self, seq_id: int) -> Any:
        return self._call(raw.llama_get_embeddings_seq, seq_id)
