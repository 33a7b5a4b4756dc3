"""A loaded model: its weights, metadata and vocabulary."""

import ctypes
import os
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_void_p

from .. import llama_cpp as raw
from .._environment import share_environment
from .._errors import (
    AdapterLoadError,
    AdapterMemoryError,
    ArgumentTypeError,
    EngineError,
    InvalidTokenError,
    ModelLoadError,
    load_error,
)
from .bridge import Flag, Function, Interrupted, take_text
from .files import checked_gguf, fingerprint
from .handle import Handle
from .preflight import preflight_adapter
from .process import start_backend

_load = Function("shim_model_load", c_void_p, c_char_p, c_void_p, c_void_p)
_learned_positions = Function("shim_model_learned_positions", c_void_p)
_rank_scores = Function("shim_model_rank_scores", c_void_p)
_implies_ranking = Function("shim_model_implies_ranking", c_void_p)
_lacks_pooler = Function("shim_model_lacks_pooler", c_void_p)
_has_window = Function("shim_model_has_window", c_void_p)
_tokenize = Function("shim_tokenize", c_void_p, c_char_p, c_int64, c_void_p, c_int32, c_bool, c_bool, c_void_p)
_pieces = Function("shim_pieces", c_void_p, c_void_p, c_int64, c_bool)
_end_tokens = Function("shim_end_tokens", c_void_p)
_load_lora = Function("shim_lora_load", c_void_p, c_void_p, c_char_p, c_void_p)

_TEMPLATE_KEY = "tokenizer.chat_template"


def load_watched(load: Callable[..., object], flag: Flag) -> Callable[..., None]:
    """A load that a signal interrupted starts again if the signal's handler lets the program go on."""

    def run(*arguments: object) -> None:
        while True:
            try:
                load(*arguments, flag.address)
                return
            except Interrupted:
                if flag:
                    return  # the owner is closing, which the next use of the handle reports

    return run


class Model:
    def __init__(self, path: str, params: raw.llama_model_params, parent: Handle | None = None) -> None:
        self._start_library()
        self.path = checked_gguf(path, "Model")
        self.params = params  # llama.cpp keeps pointers into them
        self.closing = Flag()
        try:
            self.handle = Handle.create(
                "model",
                load_watched(_load, self.closing),
                os.fsencode(self.path),
                ctypes.addressof(params),
                free=raw.llama_model_free,
                parent=parent,
                interrupt=self.closing.set,
            )
        except EngineError as error:
            hint = " This is a projector: pass it as mmproj_path." if "CLIP" in str(error).upper().split() else ""
            raise load_error(error, f"Failed to load model from file: {self.path}. {error}.{hint}") from None
        try:
            self._read_facts()
            # Now, since the file may be moved or replaced later.
            self.fingerprint = "" if params.no_alloc else self._fingerprint()
        except BaseException:
            self.close()
            raise

    def _start_library(self) -> None:
        share_environment()
        start_backend()

    def _read_facts(self) -> None:
        model, vocab = self.handle.pointer, self.vocab
        self.vocab_only = bool(self.params.vocab_only)
        self.n_vocab = raw.llama_vocab_n_tokens(vocab)
        self.n_ctx_train = raw.llama_model_n_ctx_train(model)
        self.n_embd = raw.llama_model_n_embd(model)
        self.n_embd_inp = raw.llama_model_n_embd_inp(model)
        self.n_embd_out = raw.llama_model_n_embd_out(model)
        self.n_swa = raw.llama_model_n_swa(model)
        self.n_params = raw.llama_model_n_params(model)
        self.size = raw.llama_model_size(model)
        self.is_recurrent = raw.llama_model_is_recurrent(model) or raw.llama_model_is_hybrid(model)
        self.has_encoder = raw.llama_model_has_encoder(model)
        self.learned_positions = _learned_positions(self.handle)
        self.has_window = bool(_has_window(self.handle))
        self.n_rank_scores = _rank_scores(self.handle)
        self.score_labels = [raw.llama_model_cls_label(model, i) or b"" for i in range(self.n_rank_scores)]
        self.implies_ranking, self.lacks_pooler = bool(_implies_ranking(self.handle)), bool(_lacks_pooler(self.handle))
        self.bos, self.eos = raw.llama_vocab_bos(vocab), raw.llama_vocab_eos(vocab)
        self.sep, self.nl = raw.llama_vocab_sep(vocab), raw.llama_vocab_nl(vocab)
        self.infill = raw.llama_vocab_fim_pre(vocab), raw.llama_vocab_fim_suf(vocab), raw.llama_vocab_fim_mid(vocab)
        self.infill_files = raw.llama_vocab_fim_rep(vocab), raw.llama_vocab_fim_sep(vocab)
        self.adds_bos, self.adds_eos = raw.llama_vocab_get_add_bos(vocab), raw.llama_vocab_get_add_eos(vocab)
        self.adds_sep = raw.llama_vocab_get_add_sep(vocab)
        self.has_tokenizer = raw.llama_vocab_type(vocab) != raw.LLAMA_VOCAB_TYPE_NONE
        self.end_tokens = frozenset(array("i", take_text(_end_tokens(self.handle))))
        self.metadata = {
            self._meta(raw.llama_model_meta_key_by_index, i): self._meta(raw.llama_model_meta_val_str_by_index, i)
            for i in range(raw.llama_model_meta_count(model))
        }
        self.has_experts = self.metadata.get(f"{self.metadata.get('general.architecture')}.expert_count", "0") != "0"

    def _meta(self, read: Callable[..., int], index: int) -> str:
        buffer = array("B", bytes(max(read(self.handle.pointer, index, None, 0), 0) + 1))
        read(self.handle.pointer, index, c_char_p(buffer.buffer_info()[0]), len(buffer))
        return buffer[:-1].tobytes().decode(errors="replace")

    @property
    def vocab(self) -> int:
        with self.handle.lock:
            return raw.llama_model_get_vocab(self.handle.pointer) or 0

    def ask(self, getter: Callable[..., int], *, of_vocab: bool = False) -> int:
        """The result of a raw getter that takes only the model, or only its vocabulary."""
        with self.handle.lock:
            return getter(self.vocab if of_vocab else self.handle.pointer)

    def hyperparameter(self, getter: Callable[..., int], key: str = "") -> int:
        """`ask`, for what llama.cpp reads only with the weights. Without them it gives 0, or aborts."""
        if self.ask(raw.llama_model_n_layer):
            return self.ask(getter)
        value = self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}", "")
        if not value.isdecimal():
            raise EngineError("The metadata does not hold this number. Load the model without vocab_only=True.")
        return int(value)

    @property
    def chat_templates(self) -> dict[str, str]:
        """By the names that `chat_format` takes: "chat_template.default", and "chat_template.NAME"."""
        return {
            "chat_template" + (key.removeprefix(_TEMPLATE_KEY) or ".default"): text
            for key, text in self.metadata.items()
            if key == _TEMPLATE_KEY or key.startswith(_TEMPLATE_KEY + ".")
        }

    def _fingerprint(self) -> str:
        return fingerprint(self.path, f"{self.n_vocab} {self.n_params} {self.size}")

    def checked_tokens(self, tokens: Iterable[int]) -> "array[int]":
        try:
            ids = array("i", iter(tokens))
        except TypeError as error:
            raise ArgumentTypeError(f"Tokens must be a sequence of integers: {error}.") from None
        except OverflowError:
            raise self.invalid_token("beyond 32 bits") from None
        if ids and not 0 <= min(ids) <= max(ids) < self.n_vocab:
            raise self.invalid_token(min(ids) if min(ids) < 0 else max(ids))
        return ids

    def invalid_token(self, token: object) -> InvalidTokenError:
        return InvalidTokenError(f"Token id {token} is outside the vocabulary, which has ids 0 to {self.n_vocab - 1}.")

    def tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]:
        if not isinstance(text, (bytes, bytearray, memoryview)):
            raise ArgumentTypeError(f"The text to tokenize must be bytes, not {type(text).__name__}. Use .encode().")
        text = bytes(text)
        capacity = min(len(text), 2**26) + 8
        while True:
            tokens = array("i", [0]) * capacity
            out, watch = tokens.buffer_info()[0], self.closing.address
            # It starts again if a signal's handler lets the program go on. After a close, that raises.
            with self.handle.lock, suppress(Interrupted):
                count = _tokenize(self.handle, text, len(text), out, capacity, add_bos, special, watch)
                if count <= capacity:
                    return tokens[:count].tolist()
                capacity = count

    def detokenize(self, tokens: Iterable[int], special: bool = False) -> bytes:
        ids = self.checked_tokens(tokens)
        with self.handle.lock:
            text = take_text(_pieces(self.handle, *ids.buffer_info(), special))
        return text.removeprefix(b" ") if ids and ids[0] == self.bos else text

    def piece(self, token: int, special: bool = False) -> bytes:
        return self.detokenize((token,), special)

    def token_text(self, token: int) -> str:
        """The token as the vocabulary spells it; "" for -1, which stands for a special token that it lacks."""
        if token == -1 or not self.has_tokenizer:
            return ""
        with self.handle.lock:
            text = raw.llama_vocab_get_text(self.vocab, self.checked_tokens((token,))[0])
        return (text or b"").decode(errors="replace")

    def load_lora(self, path: str) -> Handle:
        failure = f"Failed to initialize LoRA adapter from lora path: {path}."
        try:
            name = checked_gguf(path, "LoRA", AdapterLoadError)
            preflight_adapter(name)
            return Handle.create(
                "lora",
                load_watched(_load_lora, self.closing),
                self.handle,
                os.fsencode(name),
                free=raw.llama_adapter_lora_free,
                parent=self.handle,
            )
        except (EngineError, ModelLoadError) as error:
            self.handle.check_open()
            kind = AdapterMemoryError if isinstance(error, MemoryError) else AdapterLoadError
            raise kind(f"{failure} {error}") from None

    def close(self) -> None:
        self.handle.close()
