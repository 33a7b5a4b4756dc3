"""Loading and closing a `Llama`, and what it knows of its model."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from .. import llama_cpp as raw
from .._engine.drafts import DraftCounts
from .._engine.engine import Engine
from .._engine.options import checked_seed
from .._errors import ArgumentTypeError
from .._native import loading, log
from .._native.context import Context
from .._native.process import dismiss_threads, return_free_memory
from ..llama_speculative import SpecConfig, SpeculativeType
from ..llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from . import drafting, fork

if TYPE_CHECKING:
    from typing_extensions import Self

    from ..llama import Llama
    from ..llama_cache import BaseLlamaCache
    from ..llama_chat_format import LlamaChatCompletionHandler
    from ..llama_multimodal import MTMDChatHandler
    from ..llama_speculative import LlamaDraftModel

    StrPath = str | os.PathLike[str]

_DEFAULT_TEMPLATE = "chat_template.default"
_PLAIN_ATTRIBUTES = "verbose tensor_split kv_overrides last_n_tokens_size lora_base lora_scale lora_path spm_infill"
_NOT_KEPT = ("self", "kwargs", "chat_handler", "draft_model", "tokenizer", "progress_callback")


class LlamaBase:
    verbose: bool
    tensor_split: list[float] | None
    kv_overrides: dict[str, bool | int | float | str] | None
    last_n_tokens_size: int
    lora_base: str | None
    lora_scale: float
    lora_path: StrPath | None
    spm_infill: bool

    def __init__(
        self,
        model_path: StrPath,
        mmproj_path: StrPath | None = None,
        *,
        n_gpu_layers: int | Literal["auto", "all"] = 0,
        split_mode: int = raw.LLAMA_SPLIT_MODE_LAYER,
        main_gpu: int = 0,
        tensor_split: list[float] | None = None,
        vocab_only: bool = False,
        use_mmap: bool = True,
        use_mlock: bool = False,
        kv_overrides: dict[str, bool | int | float | str] | None = None,
        seed: int | None = raw.LLAMA_DEFAULT_SEED,
        n_ctx: int = 512,
        n_batch: int = 512,
        n_ubatch: int = 512,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        rope_scaling_type: int | None = raw.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED,
        pooling_type: int = raw.LLAMA_POOLING_TYPE_UNSPECIFIED,
        attention_type: int = raw.LLAMA_ATTENTION_TYPE_UNSPECIFIED,
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0,
        yarn_attn_factor: float = 1.0,
        yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0,
        yarn_orig_ctx: int = 0,
        logits_all: bool = False,
        embedding: bool = False,
        offload_kqv: bool = True,
        flash_attn: bool | None = None,
        op_offload: bool | None = None,
        swa_full: bool | None = None,
        no_perf: bool = False,
        last_n_tokens_size: int = 64,
        lora_base: str | None = None,
        lora_scale: float = 1.0,
        lora_path: StrPath | None = None,
        numa: bool | int = False,
        chat_format: str | None = None,
        chat_handler: LlamaChatCompletionHandler | None = None,
        draft_model: LlamaDraftModel | Llama | StrPath | None = None,
        tokenizer: BaseLlamaTokenizer | None = None,
        type_k: int | str | None = None,
        type_v: int | str | None = None,
        spm_infill: bool = False,
        verbose: bool = True,
        verbosity: int | str | None = None,
        n_parallel: int = 1,
        chat_handler_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_min_tokens: int | None = None,
        image_max_tokens: int | None = None,
        cpu_moe: bool = False,
        n_cpu_moe: int = 0,
        rpc_servers: str | Sequence[str] | None = None,
        progress_callback: Callable[[float], bool | None] | None = None,
        speculative: SpecConfig | None = None,
        load_mtp: bool = False,
        n_rs_seq: int = 0,
        jump_forward: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Load a GGUF model and, with `mmproj_path`, the projector that lets it see or hear.

        The manual's API reference explains each option. Unknown keywords are logged and ignored.
        """
        options = dict(locals())
        self._stack = contextlib.ExitStack()
        self._closing = threading.RLock()
        log.set_verbosity(bool(verbose) if verbosity is None else verbosity)
        if unknown := fork.take_constructor_aliases(kwargs, options):
            log.logger.warning("Llama ignores these unknown keywords: %s", sorted(unknown))
        self._options = {name: value for name, value in options.items() if name not in _NOT_KEPT}
        self._spec_config = self._options["speculative"] = drafting.take_config(options)
        for name in _PLAIN_ATTRIBUTES.split():
            setattr(self, name, options[name])
        self.cache: BaseLlamaCache | None = None
        self.draft_model = draft_model
        self.set_seed(raw.LLAMA_DEFAULT_SEED if seed is None else seed)
        try:
            self._load(options)
            self.tokenizer_ = tokenizer or LlamaTokenizer(cast("Llama", self))
            self._set_up_chat(options)
            self._set_up_drafts(options)
            dismiss_threads()
        except BaseException:
            self.close()
            raise
        finally:
            options.clear()  # it holds `self`, and a traceback may hold it

    def _load(self, options: Mapping[str, Any]) -> None:
        context = loading.load(options)
        model = context.model
        self._stack.callback(return_free_memory)
        self._engine = self._engine_for(context, logits_all=bool(options["logits_all"]))
        if self.lora_path:
            self._engine.adapters.load("default", self.lora_path, self.lora_scale)
            adapters = self._engine.adapters.mix()
            self._engine.runner.use_adapters(adapters)
            self._engine.sequence.adapters = adapters.tag  # of whatever a program decodes through the raw API
        self.model_path, self.metadata = model.path, dict(model.metadata)
        self.model_params, self.context_params = model.params, context.params
        self.n_batch: int = context.params.n_batch
        self.n_threads: int = context.params.n_threads
        self.n_threads_batch: int = context.params.n_threads_batch
        self.n_parallel = self._engine.n_parallel
        self.numa = int(options["numa"] or 0)
        self._n_vocab, self._n_ctx = model.n_vocab, context.n_ctx
        self._token_nl, self._token_eos = model.nl, model.eos
        log.logger.info("%s", (raw.llama_print_system_info() or b"").decode(errors="replace"))

    def _set_up_chat(self, options: Mapping[str, Any]) -> None:
        from .._chat.defaults import guess_chat_format_from_gguf_metadata, handlers_for

        model, override = self._engine.model, options["chat_template"]
        if not isinstance(override, (str, type(None))):
            raise ArgumentTypeError(f"chat_template must be Jinja text, not {type(override).__name__}.")
        self._chat_templates = model.chat_templates | ({_DEFAULT_TEMPLATE: override} if override else {})
        bos_token, eos_token = model.token_text(model.bos), model.token_text(model.eos)
        self._chat_handlers = handlers_for(
            self._chat_templates, bos_token=bos_token, eos_token=eos_token, eos_id=model.eos
        )
        self.chat_format: str | None = options["chat_format"]
        self.chat_handler: LlamaChatCompletionHandler | None = options["chat_handler"]
        if options["mmproj_path"] is not None:
            self.chat_handler = self._own_handler = self._load_projector(options)
        elif self.chat_format is None and self.chat_handler is None:
            guess = None if override else guess_chat_format_from_gguf_metadata(self.metadata)
            self.chat_format = (guess or _DEFAULT_TEMPLATE) if _DEFAULT_TEMPLATE in self._chat_templates else "llama-2"

    def _load_projector(self, options: Mapping[str, Any]) -> MTMDChatHandler:
        from ..llama_multimodal import MTMDChatHandler

        if options["chat_handler"] is not None:
            log.logger.warning("mmproj_path replaces the chat_handler that was passed beside it.")
        keywords = {name: options[name] for name in ("image_min_tokens", "image_max_tokens") if options[name]}
        keywords |= {"verbose": self.verbose, **(options["chat_handler_kwargs"] or {})}
        handler = MTMDChatHandler(clip_model_path=options["mmproj_path"], **keywords)
        handler._init_mtmd_context(cast("Llama", self))
        return handler

    def _set_up_drafts(self, options: Mapping[str, Any]) -> None:
        self._drafting: Engine | None = None
        self._draft_counts = DraftCounts()
        # The size of a batch changes the rounding, and flash_attn=False asks for llama-cpp-python's numbers.
        is_exact = self.context_params.flash_attn_type == raw.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._jumps_forward = not is_exact if options["jump_forward"] is None else bool(options["jump_forward"])
        config = None if options["vocab_only"] else self._spec_config
        kind = config.spec_type if config else None
        if isinstance(self.draft_model, (str, os.PathLike)) or kind is SpeculativeType.DRAFT_SIMPLE:
            context = loading.load(drafting.draft_options(options, config, self._n_ctx))
            self._drafting = self._engine_for(context, logits_all=False)
            drafting.check_draft_model(self._engine, self._drafting)
        elif isinstance(self.draft_model, LlamaBase):
            drafting.check_draft_model(self._engine, self.draft_model._engine)
        elif config and kind in (SpeculativeType.DRAFT_MTP, SpeculativeType.DRAFT_EAGLE3):
            drafting.attach_heads(self._engine, drafting.draft_options(options, config, self._n_ctx), config)

    def _engine_for(self, context: Context, *, logits_all: bool) -> Engine:
        self._stack.callback(context.model.close)
        engine = Engine(context, int(self._options["n_parallel"]), logits_all)
        self._stack.callback(engine.close)
        return engine

    def _draft_source(self) -> object:
        if self._drafting and (self._spec_config or isinstance(self.draft_model, (str, os.PathLike))):
            return self._drafting
        return self.draft_model._engine if isinstance(self.draft_model, LlamaBase) else self.draft_model

    def close(self) -> None:
        """Free the projector, the context and the model. Calls in flight on other threads raise `ClosedError`."""
        if engine := getattr(self, "_engine", None):
            engine.stop()
        with self._closing:
            self._stack.close()

    def __del__(self) -> None:
        if hasattr(self, "_closing"):
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments: unpickling loads the model again."""
        state = self._options | {"seed": self._seed, "chat_format": self.chat_format, "draft_model": self.draft_model}
        if self.chat_handler is not getattr(self, "_own_handler", None):
            state |= {"chat_handler": self.chat_handler, "mmproj_path": None}
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        LlamaBase.__init__(self, **state)

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        additional_files: list[str] | None = None,
        local_dir: StrPath | None = None,
        local_dir_use_symlinks: bool | Literal["auto"] = "auto",  # the Hub's client ignores it too
        cache_dir: StrPath | None = None,
        *,
        mmproj_filename: str | None = None,
        revision: str | None = None,
        quantize: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load a model from the Hugging Face Hub, converting it once if the repository has no GGUF.

        `quantize`, such as "Q4_K_M", makes that conversion smaller and faster to run.
        """
        from .._hub import resolve

        files = resolve(
            repo_id,
            filename,
            mmproj_filename=mmproj_filename,
            additional_files=additional_files,
            local_dir=local_dir,
            cache_dir=cache_dir,
            revision=revision,
            quantize=quantize,
        )
        wants_projector = files.mmproj and not (kwargs.get("chat_handler") or kwargs.get("vocab_only"))
        projector: dict[str, Any] = {"mmproj_path": files.mmproj} if wants_projector else {}
        return cls(model_path=files.model, **{**files.options, **projector, **kwargs})

    def abort(self) -> None:
        """End every call in progress, from any thread. Completions return their text so far."""
        self._engine.abort()

    def set_seed(self, seed: int) -> None:
        self._seed = checked_seed(seed)

    def set_cache(self, cache: BaseLlamaCache | None) -> None:
        if cache is not None and self.n_parallel > 1:
            log.logger.warning("With n_parallel above 1 the sequences share prefixes, and the cache is not used.")
        self.cache = cache

    @property
    def last_speculative_stats(self) -> dict[str, float]:
        """How the drafts of the latest request did."""
        counts = self._draft_counts
        return {
            "drafted": counts.tokens,
            "accepted_draft_tokens": counts.accepted_tokens,
            "draft_token_acceptance_rate": counts.accepted_tokens / max(counts.tokens, 1),
            "generated_drafts": counts.drafts,
            "accepted_drafts": counts.accepted_drafts,
            "draft_batch_acceptance_rate": counts.accepted_drafts / max(counts.drafts, 1),
            "mean_accepted_length": 1 + counts.accepted_tokens / counts.drafts if counts.drafts else 0.0,
        }

    def load_lora(self, name: str, path: StrPath, scale: float = 0.0) -> None:
        """Load an adapter for requests to choose with `lora=`. Those that choose none get it at `scale`."""
        self._engine.exclusively(self._engine.adapters.load, name, path, scale)

    def unload_lora(self, name: str) -> None:
        """Free an adapter. A request that is using it raises `ClosedError`."""

        def unload() -> None:
            self._engine.runner.use_adapters(self._engine.adapters.mix([]))
            self._engine.adapters.unload(name)

        self._engine.exclusively(unload)

    def list_loras(self) -> list[str]:
        return self._engine.adapters.names()

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        return self.tokenizer_.tokenize(text, add_bos, special)

    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        return self.tokenizer_.detokenize(tokens, prev_tokens=prev_tokens, special=special)

    def tokenizer(self) -> LlamaTokenizer:
        return LlamaTokenizer(cast("Llama", self))

    @property
    def model(self) -> int:
        """The `llama_model *`, for the raw API."""
        return self._engine.model.handle.pointer

    @property
    def ctx(self) -> int:
        """The `llama_context *`, for the raw API."""
        return self._engine.context.handle.pointer

    def n_ctx(self) -> int:
        return self._open_engine().context.n_ctx

    def n_embd(self) -> int:
        return self._open_engine().model.n_embd

    def n_vocab(self) -> int:
        return self._open_engine().model.n_vocab

    def token_bos(self) -> int:
        return self._open_engine().model.bos

    def token_eos(self) -> int:
        return self._open_engine().model.eos

    def token_nl(self) -> int:
        return self._open_engine().model.nl

    def pooling_type(self) -> int:
        return self._open_engine().context.pooling_type

    def _open_engine(self) -> Engine:
        self._engine.check_open()
        return self._engine
