"""`Llama`: its signatures, and what each parameter means. The work is done in `_compat` and below."""

from __future__ import annotations

import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np
from typing_extensions import Self, Unpack

from . import _internals
from . import llama_cpp as raw
from . import llama_types as types
from ._call import Call, MediaAccess
from ._compat import batch, chat, completion, contexts, fork, reloading, stateful
from ._compat.choices import with_choices
from ._compat.detour import call_method
from ._compat.handlers import LlamaChatCompletionHandler
from ._compat.host import begin, drafter_of, tokenizer_of
from ._compat.keywords import (
    ChatKeywords,
    CompletionKeywords,
    Criteria,
    Further,
    FurtherChat,
    Overflow,
    ParseKeywords,
    Processors,
    ToolLoopKeywords,
    Tools,
    public_signature,
    with_further,
)
from ._compat.residence import Residence, members_wake_it
from ._core import drafting, embedding, footprint, hidden
from ._core.backend import Backend
from ._core.footprint import DeviceMemory, MemoryUsage
from ._core.options import checked_seed
from ._core.recipe import Recipe
from ._engine.callbacks import (
    LogitsProcessor,
    LogitsProcessorList,
    MinTokensLogitsProcessor,
    StoppingCriteria,
    StoppingCriteriaList,
)
from ._engine.engine import Engine
from ._engine.logprobs import log_softmax
from ._engine.sequence import common_prefix
from ._engine.state import LlamaState
from ._errors import no_pointer
from ._locks import cached_property
from ._native import log
from ._native.context import Floats, Ids
from ._native.handle import Handle
from ._native.params import whole_number
from ._native.preflight import ProjectorNeeds
from ._native.sampler import SamplingOptions
from ._wire.openai import embedding_response
from .llama_cache import BaseLlamaCache, LlamaCache, LlamaDiskCache, LlamaRAMCache
from .llama_grammar import LlamaGrammar
from .llama_speculative import LlamaDraftModel, SpecConfig
from .llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from .llama_types import *  # noqa: F403  programs import the response types from here

__all__ = [
    "BaseLlamaCache",
    "BaseLlamaTokenizer",
    "DeviceMemory",
    "Llama",
    "LlamaCache",
    "LlamaDiskCache",
    "LlamaDraftModel",
    "LlamaGrammar",
    "LlamaRAMCache",
    "LlamaState",
    "LlamaTokenizer",
    "LogitsProcessor",
    "LogitsProcessorList",
    "MemoryUsage",
    "MinTokensLogitsProcessor",
    "StoppingCriteria",
    "StoppingCriteriaList",
    "estimate_memory",
]  # fmt: skip

_Path = str | os.PathLike[str]
_Prompt = str | Sequence[int]
# Type checkers infer dict[str, str] for a text message in a variable without an annotation.
_Messages = Sequence[types.ChatCompletionRequestMessage | dict[str, str]]
_Answer = TypeVar("_Answer")
_Inputs = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
_WORK_IN_SLEEP = {"abort", "close", "is_sleeping", "list_loras", "memory_usage", "set_cache", "set_seed", "sleep"}
_WORK_IN_SLEEP |= {"unload_lora", "worker_pid"}
_WAKE_IT_THEMSELVES = {"ctx", "model"}


@members_wake_it(but=_WORK_IN_SLEEP | _WAKE_IT_THEMSELVES)
class Llama:
    """A model and its context. Any number of threads may share one; `close()`, `with` or `del` frees it.

    Attributes:
        metadata: The GGUF's keys and values, without its arrays.
        model_path: The file that was loaded.
        chat_format: The name of the format that answers chats, unless `chat_handler` is set. It may be assigned.
        chat_handler: The handler that answers chats. It may be assigned.
        draft_model: As the constructor's parameter. It may be assigned, but not to a path.
        cache: What `set_cache` was given.
        n_parallel: How many requests run at once.
    """

    # What a call may read if it brings no policy of its own. A server sets it, for the threads that hooks start.
    _media_access: MediaAccess | None = None
    _latest_sampler: SamplingOptions | Any = None
    _chat_handlers: dict[str, Any]
    _chat_templates: dict[str, str]

    def __init__(
        self,
        model_path: _Path,
        mmproj_path: _Path | None = None,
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
        lora_path: _Path | None = None,
        numa: bool | int = False,
        chat_format: str | None = None,
        chat_handler: LlamaChatCompletionHandler | None = None,
        draft_model: LlamaDraftModel | Llama | _Path | None = None,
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
        overflow: Overflow = "error",
        idle_timeout: float | None = None,
        isolated: bool = False,
        **kwargs: Any,
    ) -> None:
        """Load a GGUF model and, with `mmproj_path`, the projector that lets it see or hear.

        Args:
            model_path: A GGUF file, or the first of a split one.
            mmproj_path: The projector, for pictures and sound. It is loaded now, and becomes the chat handler.
            n_gpu_layers: Layers to offload. "all" or -1 offloads all; "auto" as many as leave 1 GiB free on each
                device, beside the projector and the draft model.
            split_mode: How layers are spread over devices: 0 not at all, 1 by layer, 2 by row.
            main_gpu: The device for a model that is not split.
            tensor_split: Each device's share of the model.
            vocab_only: Load no weights, and only tokenize.
            use_mmap: Map the file instead of reading it.
            use_mlock: Keep the weights from being paged out.
            kv_overrides: Metadata to replace, by key.
            seed: With a seed, the calls that pass none repeat from run to run. The default, None and -1 are random.
            n_ctx: Tokens that the context holds, for all running requests together, rounded up to a multiple of 256.
                0 takes the trained length.
            n_batch: The most tokens in one call of the model.
            n_ubatch: The most tokens in one pass of its graph. Both grow to hold a picture that needs one pass.
            n_threads: Threads for one token. None takes the physical cores within the affinity mask and cgroup quota.
            n_threads_batch: Threads for batches and the projector, likewise.
            rope_scaling_type: -1 the model's own, 0 none, 1 linear, 2 YaRN, 3 LongRoPE.
            pooling_type: How a text's vectors become one: -1 the model's way, 0 not at all, 1 their mean, 2 the first,
                3 the last, 4 a reranker's score.
            attention_type: For embeddings: -1 the model's own, 0 causal, 1 not causal.
            rope_freq_base: RoPE's base frequency. 0 is the model's own.
            rope_freq_scale: RoPE's frequency scale. 0 is the model's own.
            yarn_ext_factor: YaRN's extrapolation mix. Negative is the model's own.
            yarn_attn_factor: YaRN's magnitude scale.
            yarn_beta_fast: YaRN's low correction dimension.
            yarn_beta_slow: YaRN's high correction dimension.
            yarn_orig_ctx: The context that YaRN scales from. 0 is the model's own.
            logits_all: Keep every token's logits in `scores`. `logprobs` works without it.
            embedding: Allow `embed` and `rerank`.
            offload_kqv: Keep the KV cache on the GPU.
            flash_attn: None uses flash attention where the backend has it. True and False are obeyed.
            op_offload: Let a GPU compute with tensors that lie in host memory. None is on.
            swa_full: False shrinks a sliding-window model's cache to its window. None is on.
            no_perf: Turn off llama.cpp's timers.
            last_n_tokens_size: How far back the repetition penalties look, unless a call says otherwise.
            lora_base: Has no effect.
            lora_scale: The strength of the adapter in `lora_path`.
            lora_path: A LoRA adapter, which gets the name "default".
            numa: True, or the number of one of ggml's NUMA strategies.
            chat_format: A named format, such as "chatml", in place of the GGUF's template.
            chat_handler: What answers chats, in place of any format.
            draft_model: Guesses tokens for the model to check: a `LlamaDraftModel`, or a small model of the same
                vocabulary as a `Llama` or a path.
            tokenizer: A tokenizer to use in place of the GGUF's.
            type_k: The type of the key cache, as ggml's number or a name such as "q8_0". None is f16.
            type_v: The type of the value cache, likewise.
            spm_infill: Put the suffix before the prefix in infill prompts.
            verbose: True logs everything, and False only errors and lost input. It holds for the whole process.
            verbosity: In place of `verbose`: 0 to 5, or "none", "error", "warn", "info", "trace" or "debug".
            n_parallel: Requests that run at once, in the same batches.
            chat_handler_kwargs: Keywords for the handler that `mmproj_path` makes, such as `use_gpu`.
            chat_template: Jinja text that replaces the GGUF's template.
            chat_template_kwargs: Variables for the template, in every chat.
            image_min_tokens: The fewest tokens for a picture, where the projector lets that vary.
            image_max_tokens: The most tokens for a picture, likewise.
            cpu_moe: Keep the experts of all layers on the CPU.
            n_cpu_moe: Keep the experts of the first so many layers on the CPU.
            rpc_servers: Remote workers to offload to, as "host:port,host:port" or a list.
            progress_callback: Is called with 0 to 1 during the load. Returning False cancels it.
            speculative: Chooses one of llama.cpp's drafters, in place of `draft_model`.
            load_mtp: Load the model's prediction heads. `speculative` does so when it needs them.
            n_rs_seq: Drafted tokens that a recurrent model can take back without a checkpoint.
            jump_forward: Evaluate the text that a grammar forces in batches. None is on, unless `flash_attn` is False.
            overflow: What a chat does when it outgrows the context, unless its call says otherwise: "error" raises,
                and "drop_oldest" leaves out the oldest turns.
            idle_timeout: Seconds without a call after which the model goes to `sleep`. None keeps it awake.
            isolated: Run the model in a worker process, whose death raises `WorkerError` and spares this one. What
                needs a pointer, such as `ctx`, then raises.
            **kwargs: The fork's `embeddings`, `flash_attn_type`, `load_mode`, `log_filters`, `ctx_checkpoints` and
                `n_keep`. Any other is logged and ignored.

        Raises:
            ModelLoadError: A file is missing or damaged, or does not fit the memory.
            InvalidArgumentError: An option has a value that cannot work.
        """
        self._stack = ExitStack()
        self._residence = Residence(self._stack, idle_timeout)
        # What unpickling passes here again.
        self._options: dict[str, Any] = dict(  # noqa: C408
            model_path=model_path, mmproj_path=mmproj_path, n_gpu_layers=n_gpu_layers, split_mode=split_mode,
            main_gpu=main_gpu, tensor_split=tensor_split, vocab_only=vocab_only, use_mmap=use_mmap, use_mlock=use_mlock,
            kv_overrides=kv_overrides, seed=seed, n_ctx=n_ctx, n_batch=n_batch, n_ubatch=n_ubatch, n_threads=n_threads,
            n_threads_batch=n_threads_batch, rope_scaling_type=rope_scaling_type, pooling_type=pooling_type,
            attention_type=attention_type, rope_freq_base=rope_freq_base, rope_freq_scale=rope_freq_scale,
            yarn_ext_factor=yarn_ext_factor, yarn_attn_factor=yarn_attn_factor, yarn_beta_fast=yarn_beta_fast,
            yarn_beta_slow=yarn_beta_slow, yarn_orig_ctx=yarn_orig_ctx, logits_all=logits_all, embedding=embedding,
            offload_kqv=offload_kqv, flash_attn=flash_attn, op_offload=op_offload, swa_full=swa_full, no_perf=no_perf,
            last_n_tokens_size=last_n_tokens_size, lora_base=lora_base, lora_scale=lora_scale, lora_path=lora_path,
            numa=numa, chat_format=chat_format, type_k=type_k, type_v=type_v, spm_infill=spm_infill, verbose=verbose,
            verbosity=verbosity, n_parallel=n_parallel, chat_handler_kwargs=chat_handler_kwargs,
            chat_template=chat_template, chat_template_kwargs=chat_template_kwargs, image_min_tokens=image_min_tokens,
            image_max_tokens=image_max_tokens, cpu_moe=cpu_moe, n_cpu_moe=n_cpu_moe, rpc_servers=rpc_servers,
            speculative=speculative, load_mtp=load_mtp, n_rs_seq=n_rs_seq, jump_forward=jump_forward, overflow=overflow,
            idle_timeout=idle_timeout, isolated=isolated,
        )  # fmt: skip
        log.set_verbosity(bool(verbose) if verbosity is None else verbosity)
        fork.take_other_keywords(kwargs, self._options, Llama.__init__)
        self.verbose, self.tensor_split, self.kv_overrides = verbose, tensor_split, kv_overrides
        self.lora_base, self.lora_scale, self.lora_path = lora_base, lora_scale, lora_path
        self.last_n_tokens_size, self.spm_infill = last_n_tokens_size, spm_infill
        self.chat_format, self.chat_handler, self.draft_model = chat_format, chat_handler, draft_model
        self.cache: BaseLlamaCache | None = None
        self.set_seed(raw.LLAMA_DEFAULT_SEED if seed is None else seed)
        options = {**self._options, "progress_callback": progress_callback}
        config = self._options["speculative"] = drafting.take_config(options, draft_model)
        try:
            recipe = Recipe(options, config, drafter_of(self), chat.projector_needs(options, chat_handler))
            backend, reload = reloading.load(recipe)
            self._residence.settle(backend, reload, self._after_waking)
            model = backend.model
            self._vocabulary = _internals.LlamaModel._wrap(model)
            self.model_path, self.metadata, self.numa = model.path, model.metadata, int(numa or 0)
            self.model_params, self.context_params = backend.model_params, backend.context_params
            self.n_batch: int = backend.context_params.n_batch
            self.n_threads: int = backend.context_params.n_threads
            self.n_threads_batch: int = backend.context_params.n_threads_batch
            self.n_parallel, self._n_vocab, self._n_ctx = backend.n_parallel, model.n_vocab, backend.n_ctx
            self._token_nl, self._token_eos = model.nl, model.eos
            self.tokenizer_: BaseLlamaTokenizer = tokenizer or LlamaTokenizer(self)
            chat.set_up(self, options)
            self._own_handler = None if mmproj_path is None else self.chat_handler
            self._residence.start_timer()
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        additional_files: list[str] | None = None,
        local_dir: _Path | None = None,
        local_dir_use_symlinks: bool | Literal["auto"] = "auto",
        cache_dir: _Path | None = None,
        *,
        mmproj_filename: str | None = None,
        revision: str | None = None,
        quantize: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load a model from the Hugging Face Hub, converting it once if the repository has no GGUF.

        Args:
            repo_id: The repository, as "owner/name".
            filename: A name or glob that matches one of its GGUF files. None takes the only one.
            additional_files: Names or globs of further files to download.
            local_dir: A folder to put the files in, in place of the Hub's cache.
            local_dir_use_symlinks: Has no effect.
            cache_dir: Where the Hub's cache is.
            mmproj_filename: A name or glob for the projector.
            revision: A branch, tag or commit.
            quantize: What safetensors are converted to, such as "Q4_K_M". It makes the model smaller and faster.
            **kwargs: The constructor's options.
        """
        from ._hub import resolve

        files = resolve(
            repo_id, filename, mmproj_filename=mmproj_filename, additional_files=additional_files, local_dir=local_dir,
            cache_dir=cache_dir, revision=revision, quantize=quantize,
        )  # fmt: skip
        wants_projector = files.mmproj and not (kwargs.get("chat_handler") or kwargs.get("vocab_only"))
        projector: dict[str, Any] = {"mmproj_path": files.mmproj} if wants_projector else {}
        return cls(model_path=files.model, **{**files.options, **projector, **kwargs})

    def close(self) -> None:
        """Free the projector, the context and the model. Calls in flight on other threads raise `ClosedError`."""
        self._residence.close()

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            if hasattr(self, "_residence"):
                self.close()
        except Exception:
            # An exit has freed the model already, and may have emptied the modules that `close` needs.
            if not _is_finalizing():
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments: unpickling loads the model again."""
        state = self._options | {"seed": self._seed, "chat_format": self.chat_format, "draft_model": self.draft_model}
        if self.chat_handler is not self._own_handler:
            state |= {"chat_handler": self.chat_handler, "mmproj_path": None}
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Llama.__init__(self, **state)

    def abort(self) -> None:
        """End every call in progress or waiting, from any thread.

        Completions return their text so far, with the `finish_reason` "abort". Other calls raise `CancelledError`.
        """
        self._residence.abort()

    @public_signature()
    def sleep(self, *, _call: Call | None = None) -> None:
        """Free the weights, the context and the projector, until `wake` or the next call.

        The settings and adapters stay, and so does what was evaluated, up to `limits.sleep_bytes`. It waits until no
        call runs and no stream is open.

        Raises:
            EngineError: One of those belongs to the calling thread.
        """
        self._residence.sleep(_call or Call())

    def wake(self) -> None:
        """Load a sleeping model now, and not at its next call. If that fails it sleeps on, and can be tried again.

        It also replaces an isolated model's dead worker, however many have died before.

        Raises:
            ModelLoadError: A file is gone or has changed, or does not fit the memory.
        """
        self._backend.revive(forgive=True)

    @property
    def worker_pid(self) -> int | None:
        """The process that runs an isolated model. None while there is none, as in sleep or after its death."""
        return self._residence.backend.worker_pid

    @property
    def is_sleeping(self) -> bool:
        """Whether the next call has to load the model."""
        return self._residence.kept is not None

    def memory_usage(self) -> MemoryUsage:
        """The bytes that this model holds on each device, once its context has been filled.

        `estimate_memory` gives the same before a load. A handler's projector counts while it is loaded. A sleeping
        model is not woken, and has only the `cache` that it keeps.
        """
        if (kept := self._residence.kept) is not None:
            return footprint.of_sleeper(kept.evaluated.n_bytes)
        return self._residence.run(lambda: self._backend.memory_usage())

    @overload
    def create_completion(
        self, prompt: _Prompt, *, stream: Literal[False] = False, **options: Unpack[CompletionKeywords]
    ) -> types.Completion: ...
    @overload
    def create_completion(
        self, prompt: _Prompt, *, stream: Literal[True], **options: Unpack[CompletionKeywords]
    ) -> Generator[types.CompletionChunk]: ...
    @overload
    def create_completion(
        self, prompt: _Prompt, *, stream: bool, **options: Unpack[CompletionKeywords]
    ) -> types.Completion | Iterator[types.CompletionChunk]: ...
    @public_signature(Further)
    def create_completion(
        self,
        prompt: _Prompt,
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float | None = 0.8,
        top_p: float | None = 0.95,
        min_p: float | None = 0.05,
        typical_p: float | None = 1.0,
        logprobs: int | None = None,
        echo: bool | None = False,
        stop: str | Sequence[str] | None = (),
        frequency_penalty: float | None = 0.0,
        presence_penalty: float | None = 0.0,
        repeat_penalty: float | None = 1.0,
        top_k: int | None = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float | None = 1.0,
        mirostat_mode: int | None = 0,
        mirostat_tau: float | None = 5.0,
        mirostat_eta: float | None = 0.1,
        model: str | None = None,
        stopping_criteria: Criteria = None,
        logits_processor: Processors = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        *,
        _call: Call | None = None,
        **further: Any,
    ) -> types.Completion | Iterator[types.CompletionChunk]:
        """Continue a text. Calling the instance does the same.

        None stands for an option's default.

        Args:
            prompt: A text, or token ids, which are taken as they are.
            suffix: Text that follows the answer, on a model with infill tokens.
            max_tokens: The most tokens to generate. None or 0 fills the context.
            logprobs: Give each token's log-probability, with so many alternatives. They are the model's own, before
                any bias or sampler.
            echo: Repeat the prompt before the answer, and with `logprobs` score it too.
            stopping_criteria: Functions from `(input_ids, logits)` to whether to stop.
            stream: Return an iterator of chunks. Closing or dropping it ends the request.
            stream_options: `{"include_usage": True}` adds a last chunk, with `usage` and no choices.
            stop: Strings that end the answer and are left out of it. The earliest match counts.
            max_completion_tokens: Another name for `max_tokens`, which it wins over.
            seed: Makes the sampling repeat. -1 is random, and None goes on from the last seed.
            n: How many choices, up to 128. Choice i has the seed `seed + i`, and a stream gives them one after another.
            model: The name in the response. By default it is the model's path.
            temperature: Higher is more varied. 0 takes the likeliest token, and below 0 draws from all, unfiltered.
            top_k: Keep so many of the best tokens. 0 keeps all.
            top_p: Keep the best tokens that make up this much probability.
            min_p: Drop tokens less likely than this share of the best one's probability.
            typical_p: Keep the most typical tokens that make up this much probability. 1 is off.
            repeat_penalty: Lower tokens that were recently generated by this factor. 1 is off.
            frequency_penalty: Subtract this from a token's logit for each time that it was recently generated.
            presence_penalty: Subtract this once from the logit of each recently generated token.
            mirostat_mode: 1 or 2 samples with that version of Mirostat, in place of the filters.
            mirostat_tau: The surprise that Mirostat aims at.
            mirostat_eta: Mirostat's learning rate.
            tfs_z: Has no effect.
            grammar: What the text must follow.
            logits_processor: Functions from `(input_ids, scores)` to new scores. Media reads as token 0.
            logit_bias: Amounts to add, by token id, after the processors.
            lora: The adapters to use: a name, a list of names, or names with scales. By default each has the scale that
                it was loaded with.
            on_progress: Is called with `(done, total)` as the prompt is evaluated, from 0 up to `prompt_tokens`.
            timings: Add llama-server's `timings` of this request to the reply, or to the chunk that ends it.
            ignore_eos: Ban the tokens that end a text.
            penalty_last_n: How far back the penalties look. The default is the constructor's `last_n_tokens_size`.
            min_keep: The fewest tokens that the filters by probability leave.
            top_n_sigma: Keep logits within so many standard deviations of the best. The default, -1, is off.
            dynatemp_range: Move the temperature up or down by up to this, by the entropy.
            dynatemp_exponent: The power of the entropy in that. The default is 1.
            xtc_probability: How often to drop all but the last of the tokens above `xtc_threshold`.
            xtc_threshold: That probability. The default is 0.1.
            dry_multiplier: Lower a token that would extend a repetition by this. The default, 0, is off.
            dry_base: The factor by which that grows with each repeated token. The default is 1.75.
            dry_allowed_length: The length from which a repetition counts. The default is 2.
            dry_penalty_last_n: How far back to look for one. The default is 64, and -1 is all.
            dry_seq_breakers: Strings that end a repetition. By default a line break, a colon, a quote and an asterisk.
            reasoning_budget: Close a block of thoughts after so many tokens. 0 closes it at once, and -1 never.
            reasoning_start: The text that opens such a block. The default is `"<think>"`.
            reasoning_end: The text that closes it, or a list of such. The default is `"</think>"`.
            reasoning_budget_message: Is said before the closing text when the budget runs out.
            reasoning_start_in_prompt: The prompt has already opened the block.
            present_penalty: The fork's name for `presence_penalty`.
            active_loras: The fork's form of `lora`: a list of `{"name": ..., "scale": ...}`.

        Returns:
            A dictionary in the shape of OpenAI's API or, with `stream`, an iterator of its chunks.

        Raises:
            ContextLengthError: The prompt does not fit `n_ctx`.
        """
        keywords = with_further(
            Further, further, prompt=prompt, suffix=suffix, max_tokens=max_tokens, temperature=temperature, top_p=top_p,
            min_p=min_p, typical_p=typical_p, logprobs=logprobs, echo=echo, stop=stop,
            frequency_penalty=frequency_penalty, presence_penalty=presence_penalty, repeat_penalty=repeat_penalty,
            top_k=top_k, stream=stream, seed=seed, tfs_z=tfs_z, mirostat_mode=mirostat_mode, mirostat_tau=mirostat_tau,
            mirostat_eta=mirostat_eta, model=model, stopping_criteria=stopping_criteria,
            logits_processor=logits_processor, grammar=grammar, logit_bias=logit_bias,
        )  # fmt: skip
        result: types.Completion = with_choices(self, completion.answer, keywords, _call)
        return result

    if TYPE_CHECKING:
        __call__ = create_completion
    else:

        def __call__(self, *args, _call=None, **kwargs):
            """The same as `create_completion`."""
            # Programs wrap `create_completion` on the instance, and expect keywords there.
            _, *named = Llama.__call__.__signature__.bind(self, *args, **kwargs).arguments.items()
            return call_method(self, "create_completion", _call, **dict(named))

        def _create_completion(self, *args, **kwargs):
            result = Llama.create_completion(self, *args, **kwargs)
            return iter([result]) if isinstance(result, dict) else result

        __call__.__signature__ = _create_completion.__signature__ = create_completion.__signature__

    @overload
    def create_chat_completion(
        self, messages: _Messages, *, stream: Literal[False] = False, **options: Unpack[ChatKeywords]
    ) -> types.ChatCompletion: ...
    @overload
    def create_chat_completion(
        self, messages: _Messages, *, stream: Literal[True], **options: Unpack[ChatKeywords]
    ) -> Generator[types.ChatCompletionChunk]: ...
    @overload
    def create_chat_completion(
        self, messages: _Messages, *, stream: bool, **options: Unpack[ChatKeywords]
    ) -> types.ChatCompletion | Iterator[types.ChatCompletionChunk]: ...
    @public_signature(FurtherChat)
    def create_chat_completion(
        self,
        messages: _Messages,
        functions: Sequence[types.ChatCompletionFunction] | None = None,
        function_call: types.ChatCompletionRequestFunctionCall | None = None,
        tools: Tools | None = None,
        tool_choice: types.ChatCompletionToolChoiceOption | None = None,
        temperature: float | None = 0.2,
        top_p: float | None = 0.95,
        top_k: int | None = 40,
        min_p: float | None = 0.05,
        typical_p: float | None = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = (),
        seed: int | None = None,
        response_format: types.ChatCompletionRequestResponseFormat | type | None = None,
        max_tokens: int | None = None,
        presence_penalty: float | None = 0.0,
        frequency_penalty: float | None = 0.0,
        repeat_penalty: float | None = 1.0,
        tfs_z: float | None = 1.0,
        mirostat_mode: int | None = 0,
        mirostat_tau: float | None = 5.0,
        mirostat_eta: float | None = 0.1,
        model: str | None = None,
        logits_processor: Processors = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        *,
        _call: Call | None = None,
        **further: Any,
    ) -> types.ChatCompletion | Iterator[types.ChatCompletionChunk]:
        """Answer a conversation.

        None stands for an option's default.

        Args:
            messages: Each has a `role` and a `content`: a text, or a list of parts such as
                `{"type": "image", "image": "photo.jpg"}`.
            tools: Functions that the model may call, as `{"type": "function", "function": {...}}` or as Python
                functions, whose signatures and docstrings give the schemas.
            tool_choice: "auto" (the default with `tools`), "required", "none", one tool by name, or "allowed_tools".
            functions: The older form of `tools`.
            function_call: The older form of `tool_choice`.
            parallel_tool_calls: False allows one call in a reply at most.
            response_format: Makes the content JSON: `{"type": "json_object"}`, with or without a "schema"; OpenAI's
                "json_schema" form; or a Pydantic model class.
            max_tokens: The most tokens to generate. None or 0 fills the context.
            logprobs: Give each token's bytes and its log-probability, before any bias or sampler.
            top_logprobs: How many alternatives to list for each token.
            chat_template_kwargs: Variables for the template. They win over the constructor's.
            reasoning_format: With "auto", thoughts go to `reasoning_content`. By default they stay in `content`.
            assistant_prefill: Continue the last message, which must be the assistant's. The reply holds only new text.
            add_generation_prompt: False ends the prompt with the last message.
            literal_special_tokens: Keep a control token that is typed in a message as text. Use it for untrusted input.
            overflow: "drop_oldest" leaves out the oldest turns of a chat that leaves no room for the reply, and counts
                their messages in the reply's `dropped_messages`. "error" raises. The default is the constructor's.
            stream: Return an iterator of chunks. Closing or dropping it ends the request.
            stream_options: `{"include_usage": True}` adds a last chunk, with `usage` and no choices.
            stop: Strings that end the answer and are left out of it. The earliest match counts.
            max_completion_tokens: Another name for `max_tokens`, which it wins over.
            seed: Makes the sampling repeat. -1 is random, and None goes on from the last seed.
            n: How many choices, up to 128. Choice i has the seed `seed + i`, and a stream gives them one after another.
            model: The name in the response. By default it is the model's path.
            temperature: Higher is more varied. 0 takes the likeliest token, and below 0 draws from all, unfiltered.
            top_k: Keep so many of the best tokens. 0 keeps all.
            top_p: Keep the best tokens that make up this much probability.
            min_p: Drop tokens less likely than this share of the best one's probability.
            typical_p: Keep the most typical tokens that make up this much probability. 1 is off.
            repeat_penalty: Lower tokens that were recently generated by this factor. 1 is off.
            frequency_penalty: Subtract this from a token's logit for each time that it was recently generated.
            presence_penalty: Subtract this once from the logit of each recently generated token.
            mirostat_mode: 1 or 2 samples with that version of Mirostat, in place of the filters.
            mirostat_tau: The surprise that Mirostat aims at.
            mirostat_eta: Mirostat's learning rate.
            tfs_z: Has no effect.
            grammar: What the text must follow.
            logits_processor: Functions from `(input_ids, scores)` to new scores. Media reads as token 0.
            logit_bias: Amounts to add, by token id, after the processors.
            lora: The adapters to use: a name, a list of names, or names with scales. By default each has the scale that
                it was loaded with.
            on_progress: Is called with `(done, total)` as the prompt is evaluated, from 0 up to `prompt_tokens`.
            timings: Add llama-server's `timings` of this request to the reply, or to the chunk that ends it.
            ignore_eos: Ban the tokens that end a text.
            penalty_last_n: How far back the penalties look. The default is the constructor's `last_n_tokens_size`.
            min_keep: The fewest tokens that the filters by probability leave.
            top_n_sigma: Keep logits within so many standard deviations of the best. The default, -1, is off.
            dynatemp_range: Move the temperature up or down by up to this, by the entropy.
            dynatemp_exponent: The power of the entropy in that. The default is 1.
            xtc_probability: How often to drop all but the last of the tokens above `xtc_threshold`.
            xtc_threshold: That probability. The default is 0.1.
            dry_multiplier: Lower a token that would extend a repetition by this. The default, 0, is off.
            dry_base: The factor by which that grows with each repeated token. The default is 1.75.
            dry_allowed_length: The length from which a repetition counts. The default is 2.
            dry_penalty_last_n: How far back to look for one. The default is 64, and -1 is all.
            dry_seq_breakers: Strings that end a repetition. By default a line break, a colon, a quote and an asterisk.
            reasoning_budget: Close a block of thoughts after so many tokens. 0 closes it at once, and -1 never.
            reasoning_start: The text that opens such a block. The default is `"<think>"`.
            reasoning_end: The text that closes it, or a list of such. The default is `"</think>"`.
            reasoning_budget_message: Is said before the closing text when the budget runs out.
            reasoning_start_in_prompt: The prompt has already opened the block.
            present_penalty: The fork's name for `presence_penalty`.
            active_loras: The fork's form of `lora`: a list of `{"name": ..., "scale": ...}`.

        Returns:
            A dictionary in the shape of OpenAI's API or, with `stream`, an iterator of its chunks.

        Raises:
            ContextLengthError: The conversation does not fit `n_ctx`.
            MediaError: A picture, sound or video cannot be read.
            ChatTemplateError: The template refuses the messages.
        """
        keywords = with_further(
            FurtherChat, further, messages=messages, functions=functions, function_call=function_call, tools=tools,
            tool_choice=tool_choice, temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p,
            typical_p=typical_p, stream=stream, stop=stop, seed=seed, response_format=response_format,
            max_tokens=max_tokens, presence_penalty=presence_penalty, frequency_penalty=frequency_penalty,
            repeat_penalty=repeat_penalty, tfs_z=tfs_z, mirostat_mode=mirostat_mode, mirostat_tau=mirostat_tau,
            mirostat_eta=mirostat_eta, model=model, logits_processor=logits_processor, grammar=grammar,
            logit_bias=logit_bias, logprobs=logprobs, top_logprobs=top_logprobs,
        )  # fmt: skip
        result: types.ChatCompletion = with_choices(self, chat.answer, keywords, _call)
        return result

    @public_signature()
    def create_chat_completion_openai_v1(self, *args: Any, _call: Call | None = None, **kwargs: Any) -> Any:
        """`create_chat_completion`, returning the objects of the `openai` package.

        Args:
            *args: As for `create_chat_completion`.
            **kwargs: As for `create_chat_completion`.
        """
        return chat.as_openai_objects(lambda: call_method(self, "create_chat_completion", _call, *args, **kwargs))

    @public_signature()
    def run_tools(
        self, messages: _Messages, tools: Sequence[Callable[..., Any]], max_rounds: int = 8, *,
        _call: Call | None = None, **options: Unpack[ToolLoopKeywords],
    ) -> list[Any]:  # fmt: skip
        """Let the model call Python functions until it answers in words. Needs the `agent` extra.

        Arguments are validated before a function runs. Wrong ones, and a function's exception, go back to the model as
        the result. A result that is no string is written as JSON.

        Args:
            messages: The conversation so far. It is not changed.
            tools: The functions. They run one after another, on the calling thread.
            max_rounds: The most replies, the answer included.
            **options: Those of `create_chat_completion`. `tool_choice` holds for the first reply.

        Returns:
            The whole conversation: `messages`, each call and its result, and the answer last.

        Raises:
            RoundLimitError: The last reply still called a tool. This and our other errors have the `messages` so far.
            IncompleteReplyError: `max_tokens` or the end of the context cut a call.
        """
        from ._agent.loop import ToolLoop

        call = begin(self, _call)
        loop = ToolLoop(messages, tools, max_rounds, options, call)
        return loop.run(partial(call_method, self, "create_chat_completion", call))

    @public_signature()
    def parse(
        self, messages: _Messages, answer_type: type[_Answer], *, _call: Call | None = None,
        **options: Unpack[ParseKeywords],
    ) -> _Answer:  # fmt: skip
        """Answer a conversation with an object. Needs the `agent` extra.

        Args:
            messages: The conversation. The model does not see the type, so say what you want.
            answer_type: A Pydantic model, a dataclass, a `TypedDict`, a list of those, or whatever else Pydantic's
                `TypeAdapter` has a JSON schema for.
            **options: Those of `create_chat_completion`.

        Raises:
            IncompleteReplyError: `max_tokens` or the end of the context cut the answer.
            pydantic.ValidationError: One of the type's own validators refuses the answer.
        """
        from ._agent.answers import TypedAnswer

        typed = TypedAnswer(answer_type, options)
        answer: _Answer = typed.read(
            call_method(self, "create_chat_completion", _call, messages=messages, **typed.options)
        )
        return answer

    @public_signature()
    def render_chat(self, messages: _Messages, *, _call: Call | None = None, **options: Unpack[ChatKeywords]) -> str:
        """The prompt that `create_chat_completion` would evaluate, with `<__media__>` for each picture or sound.

        Args:
            messages: The conversation. It need not fit the context.
            **options: Those of `create_chat_completion`.
        """
        return chat.preview(self, {**options, "messages": messages}, _call, bounded=False).text

    @public_signature()
    def count_tokens(self, messages: _Messages, *, _call: Call | None = None, **options: Unpack[ChatKeywords]) -> int:
        """The `prompt_tokens` that `create_chat_completion` would report, tools and media included.

        Args:
            messages: The conversation. It need not fit the context, and is not evaluated.
            **options: Those of `create_chat_completion`.
        """
        return chat.preview(self, {**options, "messages": messages}, _call, bounded=False).n_tokens

    @public_signature()
    def create_completions(
        self, prompts: Iterable[_Prompt], *, return_exceptions: bool = False, progress: bool = False,
        _call: Call | None = None, **options: Unpack[CompletionKeywords],
    ) -> list[types.Completion | Any]:  # fmt: skip
        """`create_completion` for each prompt, `n_parallel` at a time, with the results in input order.

        Args:
            prompts: Any iterable. It is read only as sequences come free. After `abort()` only a list or a tuple is
                read to its end.
            return_exceptions: An item that fails gives its exception in place of a result. By default the first
                error cancels the rest, and is raised.
            progress: Show a bar.
            **options: Those of `create_completion`, but for `stream`.
        """
        return batch.for_each(self, "create_completion", prompts, options, return_exceptions, progress, _call)

    @public_signature()
    def create_chat_completions(
        self, conversations: Iterable[_Messages], *, return_exceptions: bool = False, progress: bool = False,
        _call: Call | None = None, **options: Unpack[ChatKeywords],
    ) -> list[types.ChatCompletion | Any]:  # fmt: skip
        """`create_chat_completion` for each list of messages, `n_parallel` at a time, with the results in input order.

        Args:
            conversations: Any iterable, read as `create_completions` reads its prompts.
            return_exceptions: An item that fails gives its exception in place of a result.
            progress: Show a bar.
            **options: Those of `create_chat_completion`, but for `stream`.
        """
        return batch.for_each(
            self, "create_chat_completion", conversations, options, return_exceptions, progress, _call
        )

    @overload
    def embed(
        self, input: _Inputs, normalize: bool = ..., truncate: bool = ..., *, as_numpy: Literal[False] = False
    ) -> list[Any]: ...
    @overload
    def embed(
        self, input: _Inputs, normalize: bool = ..., truncate: bool = ..., *, as_numpy: Literal[True]
    ) -> Floats: ...
    @overload
    def embed(
        self,
        input: _Inputs,
        normalize: bool = ...,
        truncate: bool = ...,
        return_count: bool = ...,
        *,
        as_numpy: bool = ...,
    ) -> Any: ...
    @public_signature()
    def embed(
        self, input: _Inputs, normalize: bool = False, truncate: bool = True, return_count: bool = False, *,
        as_numpy: bool = False, _call: Call | None = None,
    ) -> Any:  # fmt: skip
        """A vector for each input or, without pooling, for each of its tokens. It needs `embedding=True`.

        Args:
            input: A text or a list of token ids, which gives its result alone; or a list of either.
            normalize: Scale each vector to length 1.
            truncate: Cut an input that is too long, with a warning. False raises `ContextLengthError` instead.
            return_count: Return a pair, whose second part is the number of tokens read.
            as_numpy: Return an array in place of lists. Several inputs without pooling give a list of arrays.
        """
        arrays, n_tokens = embedding.embed(self._backend, tokenizer_of(self), input, truncate, begin(self, _call))
        arrays = list(map(embedding.unit_length, arrays)) if normalize else arrays
        result: Any = arrays if as_numpy else [array.tolist() for array in arrays]
        if embedding.is_single(input):
            result = result[0]
        elif as_numpy and self.pooling_type() != raw.LLAMA_POOLING_TYPE_NONE:
            result = np.stack(arrays) if arrays else np.empty((0, self._backend.model.n_embd_out), np.single)
        return (result, n_tokens) if return_count else result

    @public_signature()
    def create_embedding(
        self, input: _Inputs, model: str | None = None, *, _call: Call | None = None
    ) -> types.CreateEmbeddingResponse:
        """`embed`, in the shape of OpenAI's API.

        Args:
            input: A text or a list of token ids, or a list of either.
            model: The name in the response. By default it is the model's path.
        """
        vectors, n_tokens = call_method(self, "embed", _call, embedding.as_batch(input), return_count=True)
        return embedding_response(vectors, n_tokens, self.model_path if model is None else model)

    @public_signature()
    def rerank(
        self, query: str, documents: Sequence[str], top_n: int | None = None, *, _call: Call | None = None
    ) -> list[types.RerankResult]:
        """Each document's `index` and `relevance_score`, best first. It needs a reranker and `embedding=True`.

        Args:
            query: What the documents should answer.
            documents: The texts to score.
            top_n: How many results to keep. None keeps all.
        """
        count = None if top_n is None else whole_number("top_n", top_n, 0)
        return embedding.best_first(self._relevance(query, documents, _call)[0], count)

    @public_signature()
    def hidden_states(
        self, text_or_tokens: _Prompt, layer: int = -1, special: bool = True, *, _call: Call | None = None
    ) -> Floats:
        """A float32 array with a row for each token, as in transformers' `hidden_states[layer]`.

        It needs no `embedding=True`, and leaves the evaluated prompt and running requests as they are.

        Args:
            text_or_tokens: A text, which gets the tokens that the model wants around it, such as BOS; or token ids,
                which are taken as they are.
            layer: 0 is the embeddings, and i the output of the i-th layer. The last, or -1, comes after the final norm.
                Image models take -2.
            special: Read the spelling of a control token as that token.

        Raises:
            ContextLengthError: The input does not fit `n_ctx`.
        """
        return hidden.hidden_states(
            self._backend, tokenizer_of(self), text_or_tokens, layer, special, begin(self, _call)
        )

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        """The token ids of a text.

        Args:
            text: UTF-8 bytes.
            add_bos: Add the tokens that the model wants around a text, such as BOS.
            special: Read the spelling of a control token as that token.
        """
        return self.tokenizer_.tokenize(text, add_bos, special)

    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        """The UTF-8 bytes of token ids. They may end inside a character.

        Args:
            tokens: The ids.
            prev_tokens: Those that come before, for tokenizers that spell a token by its context.
            special: Spell control tokens too.
        """
        return self.tokenizer_.detokenize(tokens, prev_tokens=prev_tokens, special=special)

    def tokenizer(self) -> LlamaTokenizer:
        """The GGUF's own tokenizer."""
        return LlamaTokenizer(self)

    @public_signature()
    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40, top_p: float = 0.95, min_p: float = 0.05, typical_p: float = 1.0, temp: float = 0.80,
        repeat_penalty: float = 1.0, reset: bool = True, frequency_penalty: float = 0.0, presence_penalty: float = 0.0,
        tfs_z: float = 1.0, mirostat_mode: int = 0, mirostat_tau: float = 5.0, mirostat_eta: float = 0.1,
        penalize_nl: bool = True, logits_processor: Processors = None, stopping_criteria: Criteria = None,
        grammar: LlamaGrammar | None = None, *, _call: Call | None = None,
    ) -> Generator[int, Sequence[int] | None, None]:  # fmt: skip
        """Yield the tokens that follow `tokens`, until the caller stops. Tokens passed to `send` join the text.

        If a program replaces this method, completions take their tokens from the replacement.

        Args:
            tokens: The prompt's ids.
            reset: False makes them follow what has been evaluated. By default they replace it.
            stopping_criteria: Functions from `(input_ids, logits)` to whether to stop.
            temp: Higher is more varied. 0 takes the likeliest token, and below 0 draws from all, unfiltered.
            top_k: Keep so many of the best tokens. 0 keeps all.
            top_p: Keep the best tokens that make up this much probability.
            min_p: Drop tokens less likely than this share of the best one's probability.
            typical_p: Keep the most typical tokens that make up this much probability. 1 is off.
            repeat_penalty: Lower tokens that were recently generated by this factor. 1 is off.
            frequency_penalty: Subtract this from a token's logit for each time that it was recently generated.
            presence_penalty: Subtract this once from the logit of each recently generated token.
            mirostat_mode: 1 or 2 samples with that version of Mirostat, in place of the filters.
            mirostat_tau: The surprise that Mirostat aims at.
            mirostat_eta: Mirostat's learning rate.
            tfs_z: Has no effect.
            grammar: What the text must follow.
            logits_processor: Functions from `(input_ids, scores)` to new scores. Media reads as token 0.
            penalize_nl: Has no effect.
        """
        yield from stateful.generate(
            self, tokens, reset, logits_processor, stopping_criteria, _call,
            top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p, temperature=temp, repeat_penalty=repeat_penalty,
            frequency_penalty=frequency_penalty, presence_penalty=presence_penalty, mirostat_mode=mirostat_mode,
            mirostat_tau=mirostat_tau, mirostat_eta=mirostat_eta, grammar=grammar,
        )  # fmt: skip

    @public_signature()
    def eval(self, tokens: Sequence[int], *, _call: Call | None = None) -> None:
        """Evaluate tokens after the first `n_tokens` of `input_ids`.

        Args:
            tokens: Their ids.
        """
        stateful.evaluate(self, tokens, _call)

    def sample(
        self,
        top_k: int = 40, top_p: float = 0.95, min_p: float = 0.05, typical_p: float = 1.0, temp: float = 0.80,
        repeat_penalty: float = 1.0, frequency_penalty: float = 0.0, presence_penalty: float = 0.0, tfs_z: float = 1.0,
        mirostat_mode: int = 0, mirostat_eta: float = 0.1, mirostat_tau: float = 5.0, penalize_nl: bool = True,
        logits_processor: Processors = None, grammar: LlamaGrammar | None = None, idx: int | None = None,
    ) -> int:  # fmt: skip
        """Pick a token to follow the last evaluated one.

        Args:
            idx: With `logits_all`, the place of an earlier token to follow instead.
            temp: Higher is more varied. 0 takes the likeliest token, and below 0 draws from all, unfiltered.
            top_k: Keep so many of the best tokens. 0 keeps all.
            top_p: Keep the best tokens that make up this much probability.
            min_p: Drop tokens less likely than this share of the best one's probability.
            typical_p: Keep the most typical tokens that make up this much probability. 1 is off.
            repeat_penalty: Lower tokens that were recently generated by this factor. 1 is off.
            frequency_penalty: Subtract this from a token's logit for each time that it was recently generated.
            presence_penalty: Subtract this once from the logit of each recently generated token.
            mirostat_mode: 1 or 2 samples with that version of Mirostat, in place of the filters.
            mirostat_tau: The surprise that Mirostat aims at.
            mirostat_eta: Mirostat's learning rate.
            tfs_z: Has no effect.
            grammar: What the text must follow.
            logits_processor: Functions from `(input_ids, scores)` to new scores. Media reads as token 0.
            penalize_nl: Has no effect.
        """
        return stateful.sample(
            self, idx, logits_processor,
            top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p, temperature=temp, repeat_penalty=repeat_penalty,
            frequency_penalty=frequency_penalty, presence_penalty=presence_penalty, mirostat_mode=mirostat_mode,
            mirostat_tau=mirostat_tau, mirostat_eta=mirostat_eta, grammar=grammar,
        )  # fmt: skip

    def reset(self) -> None:
        """Forget all that was evaluated."""
        self._backend.history.reset()

    def save_state(self) -> LlamaState:
        """A copy of what has been evaluated, and of the seed. It can be pickled."""
        return self._backend.save_state(self._seed)

    def load_state(self, state: LlamaState) -> None:
        """Go back to a saved state.

        Args:
            state: What `save_state` of this model returned, in any process.

        Raises:
            StateError: It is damaged, or belongs to another model.
        """
        self._backend.load_state(state)
        self.set_seed(state.seed)

    def set_cache(self, cache: BaseLlamaCache | None) -> None:
        """Store the state after each completion, and start each from the stored one that shares the longest prefix.

        Args:
            cache: A `LlamaRAMCache` or `LlamaDiskCache`, or None for no cache. It is used only with `n_parallel=1`.
        """
        if cache is not None and self.n_parallel > 1:
            log.warn_of_loss("With n_parallel above 1 the sequences share prefixes, and the cache is not used.")
        self.cache = cache

    def set_seed(self, seed: int) -> None:
        """Make the calls that pass no seed repeat from here on.

        Args:
            seed: Any integer. -1 is random.
        """
        self._seed = checked_seed(seed)

    def load_lora(self, name: str, path: _Path, scale: float = 0.0) -> None:
        """Load an adapter, for requests to choose with `lora=`.

        Args:
            name: What requests call it.
            path: Its GGUF file.
            scale: Its strength in the requests that choose none.
        """
        self._backend.load_lora(name, path, scale)

    def unload_lora(self, name: str) -> None:
        """Free an adapter. A request that is using it raises `ClosedError`.

        Args:
            name: As given to `load_lora`.
        """
        if not self._residence.drop_adapter_if_asleep(name):
            self._residence.run(lambda: self._backend.unload_lora(name))

    def list_loras(self) -> list[str]:
        """The names of the loaded adapters."""
        kept = self._residence.kept
        return list(kept.adapters) if kept else self._residence.backend.lora_names()

    @property
    def last_speculative_stats(self) -> dict[str, float]:
        """How the drafts of the latest request did."""
        return self._backend.draft_summary()

    @property
    def n_tokens(self) -> int:
        """How many of `input_ids` have been evaluated. Lower it to rewind."""
        return self._backend.history.length()

    @n_tokens.setter
    def n_tokens(self, count: int) -> None:
        self._backend.history.set_length(whole_number("n_tokens", count, 0, self._n_ctx))

    @property
    def input_ids(self) -> Ids:
        """The ids of sequence 0, of which the first `n_tokens` count. Media takes negative ones."""
        return self._backend.history.ids()

    @input_ids.setter
    def input_ids(self, ids: Ids) -> None:
        if ids is not None:  # programs assign None to drop the buffer
            self._backend.history.set_ids(np.ravel(ids)[: self._n_ctx])

    @property
    def scores(self) -> Floats:
        """With `logits_all`, row i holds the logits that follow token i."""
        return self._backend.history.scores()

    @scores.setter
    def scores(self, rows: Floats) -> None:
        if rows is not None and self._logits_all:
            self._backend.history.set_scores(rows)

    @property
    def eval_tokens(self) -> deque[int]:
        """A copy of the evaluated ids."""
        return deque(self._input_ids.tolist(), self._n_ctx)

    @property
    def eval_logits(self) -> deque[list[float]]:
        """The logits after each token or, without `logits_all`, after the last."""
        if self._logits_all:
            return deque(self._scores.tolist(), self._n_ctx)
        return deque([stateful.last_logits(self._backend).tolist()] if self.n_tokens else [], 1)

    @property
    def model(self) -> int:
        """The `llama_model *`, for the raw API."""
        return self._pointer(lambda engine: engine.model.handle)

    @property
    def ctx(self) -> int:
        """The `llama_context *`, for the raw API."""
        return self._pointer(lambda engine: engine.context.handle)

    @property
    def is_hybrid(self) -> bool:
        """Whether going back in the history takes a checkpoint, as in recurrent models."""
        return self._backend.is_hybrid

    def n_ctx(self) -> int:
        """How many tokens the context holds."""
        self._backend.check_open()
        return self._n_ctx

    def pooling_type(self) -> int:
        """The pooling in use, as one of the `LLAMA_POOLING_TYPE_` constants."""
        self._backend.check_open()
        return self._backend.pooling_type

    def n_vocab(self) -> int:
        """The number of tokens in the vocabulary."""
        return self._backend.model.ask(raw.llama_vocab_n_tokens, of_vocab=True)

    def n_params(self) -> int:
        """The number of weights."""
        return self._backend.model.ask(raw.llama_model_n_params)

    def n_ctx_train(self) -> int:
        """The context that the model was trained on."""
        return self._backend.model.hyperparameter(raw.llama_model_n_ctx_train, "context_length")

    def n_embd(self) -> int:
        """The width of the hidden state."""
        return self._backend.model.hyperparameter(raw.llama_model_n_embd, "embedding_length")

    def n_embd_inp(self) -> int:
        """The width of an input embedding."""
        return self._backend.model.hyperparameter(raw.llama_model_n_embd_inp)

    def n_embd_out(self) -> int:
        """The width of a vector from `embed`."""
        return self._backend.model.hyperparameter(raw.llama_model_n_embd_out)

    def n_layer(self) -> int:
        """The number of layers."""
        return self._backend.model.hyperparameter(raw.llama_model_n_layer, "block_count")

    def n_head(self) -> int:
        """The first layer's attention heads."""
        return self._backend.model.hyperparameter(raw.llama_model_n_head, "attention.head_count")

    def n_head_kv(self) -> int:
        """The first layer's heads for keys and values."""
        return self._backend.model.hyperparameter(raw.llama_model_n_head_kv, "attention.head_count_kv")

    def n_swa(self) -> int:
        """The sliding window in tokens."""
        return self._backend.model.hyperparameter(raw.llama_model_n_swa, "attention.sliding_window")

    def token_bos(self) -> int:
        """The id that begins a text, or -1."""
        return self._backend.model.ask(raw.llama_vocab_bos, of_vocab=True)

    def token_eos(self) -> int:
        """The id that ends a text, or -1."""
        return self._backend.model.ask(raw.llama_vocab_eos, of_vocab=True)

    def token_eot(self) -> int:
        """The id that ends a turn, or -1."""
        return self._backend.model.ask(raw.llama_vocab_eot, of_vocab=True)

    def token_nl(self) -> int:
        """The id of a line break, or -1."""
        return self._backend.model.ask(raw.llama_vocab_nl, of_vocab=True)

    def token_sep(self) -> int:
        """The id that separates two texts, or -1."""
        return self._backend.model.ask(raw.llama_vocab_sep, of_vocab=True)

    def token_pad(self) -> int:
        """The id of padding, or -1."""
        return self._backend.model.ask(raw.llama_vocab_pad, of_vocab=True)

    def token_mask(self) -> int:
        """The id of a masked token, or -1."""
        return self._backend.model.ask(raw.llama_vocab_mask, of_vocab=True)

    set_verbosity = staticmethod(log.set_verbosity)
    get_verbosity = staticmethod(log.get_verbosity)

    @staticmethod
    def logits_to_logprobs(logits: Floats | list[Any], axis: int = -1) -> Floats:
        """The logarithm of the softmax.

        Args:
            logits: One row of logits, or several.
            axis: The one that runs over the vocabulary.
        """
        return log_softmax(logits, axis)

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        """How many leading tokens two sequences share.

        Args:
            a: Token ids.
            b: Other token ids.
        """
        return common_prefix(list(a), list(b))

    def _relevance(self, query: str, documents: Sequence[str], call: Call | None) -> tuple[list[float], int]:
        return self._residence.run(
            lambda: embedding.relevance(self._backend, tokenizer_of(self), query, documents, begin(self, call))
        )

    @property
    def _backend(self) -> Backend:
        return self._residence.awake()

    @property
    def _engine(self) -> Engine:
        if self._options["isolated"]:  # no worker is started only to say so
            raise no_pointer()
        return self._backend.engine

    def _pointer(self, handle_of: Callable[[Engine], Handle]) -> int:
        if self._options["isolated"]:
            raise no_pointer()
        return self._residence.run(lambda: handle_of(self._engine).pointer)

    def _after_waking(self, had_projector: bool) -> None:
        self._vocabulary._adopt(self._backend.model, False)
        self.model_params = self._backend.model_params
        if not self._options["isolated"]:
            self._engine.context.params = self.context_params  # programs edit it, as to turn on embeddings
        vars(self._vocabulary).pop("_exit_stack", None)
        vars(self).pop("_ctx", None)
        if had_projector:
            chat.load_projector(self)

    # The rest are private names of llama-cpp-python or its fork, which programs reach for.

    _input_ids = property(lambda self: self.input_ids[: self.n_tokens])
    _scores = property(lambda self: self.scores[: self.n_tokens])
    _is_recurrent = property(lambda self: self._backend.model.ask(raw.llama_model_is_recurrent))
    _is_hybrid = property(lambda self: self._backend.model.ask(raw.llama_model_is_hybrid))
    _hybrid_cache_mgr = property(lambda self: fork.Checkpoints(self._engine) if self.is_hybrid else None)

    @property
    def _model(self) -> _internals.LlamaModel:
        if self._options["isolated"]:
            raise no_pointer()
        own = contexts.NextModel(self) if self._residence.may_wait else self._vocabulary
        found: _internals.LlamaModel = vars(self).get("_model", own)
        return found

    @_model.setter
    def _model(self, model: _internals.LlamaModel) -> None:
        vars(self)["_model"] = model  # clean-up code assigns None

    @_model.deleter
    def _model(self) -> None:
        vars(self).pop("_model", None)

    _ctx = contexts.CurrentContext()

    @cached_property
    def _batch(self) -> _internals.LlamaBatch:
        if not self.is_sleeping:
            self._engine.check_open()
        n_seq_max = self._residence.backend.engine.context.n_seq_max
        return _internals.LlamaBatch(n_tokens=self.n_batch, embd=0, n_seq_max=n_seq_max)

    @property
    def _logits_all(self) -> bool:
        return self._backend.history.keeps_all_logits()

    @_logits_all.setter
    def _logits_all(self, wanted: bool) -> None:
        self._backend.history.keep_all_logits(bool(wanted))

    @property
    def _requires_eval(self) -> bool:
        return self._engine.sequence.logits is None

    @_requires_eval.setter
    def _requires_eval(self, stale: bool) -> None:
        if stale:
            self._engine.sequence.logits = None
        else:
            self._backend.history.adopt_logits()

    @property
    def _sampler(self) -> Any:
        """The sampler that a program assigned, which `sample` then uses; or a new one like the last completion's."""
        if not isinstance(latest := self._latest_sampler, SamplingOptions):
            return latest
        if self.is_sleeping or self._engine.closed:
            return None
        return _internals.LlamaSampler._from_options(self._engine.model, latest, None)

    @_sampler.setter
    def _sampler(self, sampler: Any) -> None:
        self._latest_sampler = sampler

    def _init_sampler(
        self,
        top_k: int = 40, top_p: float = 0.95, min_p: float = 0.05, typical_p: float = 1.0, temp: float = 0.80,
        repeat_penalty: float = 1.0, frequency_penalty: float = 0.0, presence_penalty: float = 0.0, tfs_z: float = 1.0,
        mirostat_mode: int = 0, mirostat_eta: float = 0.1, mirostat_tau: float = 5.0, penalize_nl: bool = True,
        logits_processor: Processors = None, grammar: LlamaGrammar | None = None,
    ) -> _internals.LlamaSampler:  # fmt: skip
        return stateful.new_sampler(
            self, logits_processor,
            top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p, temperature=temp, repeat_penalty=repeat_penalty,
            frequency_penalty=frequency_penalty, presence_penalty=presence_penalty, mirostat_mode=mirostat_mode,
            mirostat_tau=mirostat_tau, mirostat_eta=mirostat_eta, grammar=grammar,
        )  # fmt: skip


def estimate_memory(model_path: _Path, mmproj_path: _Path | None = None, **options: Any) -> MemoryUsage:
    """The bytes that `Llama` would use on each device, given the same arguments. No weights are read.

    Args:
        model_path: A GGUF file, or the first of a split one.
        mmproj_path: The projector, for pictures and sound. That of a `chat_handler` counts too.
        **options: Those of `Llama`. The log level stays as it is, unless `verbose` or `verbosity` is among them.

    Raises:
        ModelLoadError: A file is missing or damaged.
        InvalidArgumentError: An option has a value that cannot work.
    """
    if options.get("verbosity") is not None or "verbose" in options:
        log.set_verbosity(bool(options["verbose"]) if options.get("verbosity") is None else options["verbosity"])
    bound = inspect.signature(Llama.__init__).bind(None, model_path, mmproj_path, **options)
    bound.apply_defaults()
    options = bound.arguments
    fork.take_other_keywords(options.pop("kwargs"), options, Llama.__init__)
    config = drafting.take_config(options, options["draft_model"])
    projector = chat.projector_file(options, options["chat_handler"])
    return reloading.estimate(Recipe(options, config, options["draft_model"], ProjectorNeeds()), projector)
