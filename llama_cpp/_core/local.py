"""The backend that runs a model in this process."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np

from .. import llama_cpp as raw
from .._call import Call
from .._engine import embeddings, hidden, keeping, snapshot
from .._engine.adapters import AdapterSource
from .._engine.drafts import DraftCounts, Speculation
from .._engine.engine import Engine
from .._engine.jump_forward import GrammarDrafter
from .._engine.memory import MOST_CHECKPOINTS
from .._engine.picker import Picker, with_bias
from .._engine.prompt import Prompt
from .._engine.request import Effort, Policy, Report
from .._engine.state import LlamaState
from .._errors import EngineError, InvalidArgumentError
from .._limits import limits
from .._native import loading
from .._native.context import Context, Floats
from .._native.log import logger
from .._native.process import dismiss_threads, return_free_memory
from .._native.projector import Bitmap, Projector, Text, projectors_of
from ..llama_speculative import SpeculativeType
from . import drafting, footprint
from .backend import Generation, Keepsake, Step, Task
from .history import History
from .recipe import Recipe

# With several sequences, a completion keeps its place in the batch while its reader is this many tokens behind.
_LOOKAHEAD = 32
_PORTION = 16
_CHECKS = {
    "generate": Engine.check_generates,
    "embed": embeddings.check_embeds,
    "rerank": embeddings.check_reranks,
    "hidden_states": hidden.check_reads_layers,
}


class LocalBackend:
    worker_pid = None

    def __init__(self, recipe: Recipe, is_waking: bool) -> None:
        """If it `is_waking`, `restore` brings the adapters. On failure nothing stays allocated."""
        options, config, draft_model, projector = recipe
        self._config, self._draft_engine = config, None
        self.draft_counts = DraftCounts()  # of the latest request
        with ExitStack() as stack:
            stack.callback(return_free_memory)
            reserved = projector.n_bytes + drafting.offloaded_bytes(config, draft_model)
            context = loading.load(options, projector.n_ubatch, reserved)
            self.engine = engine = _start(context, options, bool(options["logits_all"]), stack)
            self.n_parallel, self.history = engine.n_parallel, History(engine, bool(options["embedding"]))
            self._own_context = weakref.ref(context)
            self.model, self.capacity = engine.model, engine.runner.capacity
            engine.runner.n_keep = options.get("n_keep")
            engine.runner.memory.most_checkpoints = options.get("ctx_checkpoints", MOST_CHECKPOINTS)
            if options["lora_path"] and not is_waking:
                engine.adapters.load("default", options["lora_path"], options["lora_scale"])
                engine.runner.use_adapters(adapters := engine.adapters.mix())
                engine.sequence.adapters = adapters.tag  # of whatever a program decodes through the raw API
            # The size of a batch changes the rounding, and flash_attn=False asks for llama-cpp-python's numbers.
            is_exact = engine.context.params.flash_attn_type == raw.LLAMA_FLASH_ATTN_TYPE_DISABLED
            self._jumps_forward = not is_exact if options["jump_forward"] is None else bool(options["jump_forward"])

            kind = config.spec_type if config and not options["vocab_only"] else None
            if isinstance(draft_model, (str, os.PathLike)) or kind is SpeculativeType.DRAFT_SIMPLE:
                for_draft = drafting.draft_options(options, config, draft_model, engine.context.n_ctx)
                self._draft_engine = _start(loading.load(for_draft), for_draft, False, stack)
            elif config and kind in (SpeculativeType.DRAFT_MTP, SpeculativeType.DRAFT_EAGLE3):
                drafting.attach_heads(
                    engine, drafting.draft_options(options, config, None, engine.context.n_ctx), config
                )
            if isinstance(source := self._draft_source(draft_model), Engine):
                drafting.check_draft_model(engine, source)
            dismiss_threads()
            logger.info("%s", (raw.llama_print_system_info() or b"").decode(errors="replace"))
            self._stack = stack.pop_all()

    @property
    def model_params(self) -> raw.llama_model_params:
        return self.model.params

    @property
    def context_params(self) -> raw.llama_context_params:
        return self.engine.context.params

    @property
    def n_ctx(self) -> int:
        return self.engine.context.n_ctx

    @property
    def pooling_type(self) -> int:
        return self.engine.context.pooling_type

    @property
    def is_hybrid(self) -> bool:
        return self.engine.runner.memory.needs_checkpoints

    def revive(self, *, forgive: bool) -> None:
        self.check_open()

    def watch(self, call: Call) -> Call:
        return self.engine.watch(call)

    def check_open(self) -> None:
        self.engine.check_open()

    def check_callable(self) -> None:
        self.engine.check_callable()

    def load_projector(self, path: str, **settings: Any) -> Projector:
        return Projector.load(self.model, path, **settings)

    def check_can(self, task: Task) -> None:
        self.engine.check_callable()
        _CHECKS[task](self.engine)

    def tokenize(self, parts: Sequence[Text | Bitmap], projector: Projector) -> Prompt:
        return Prompt.with_media(projector, parts)

    def run(self, generation: Generation, call: Call) -> Generator[Step, None, None]:
        report, tokens = self.start(generation, call)
        prompt_scores = report.prompt_scores
        with closing(tokens):
            for index, token in enumerate(tokens):
                score = report.scores.popleft() if report.scores else None
                yield Step(token, score, report.cached_tokens, prompt_scores, None, report.efforts[index])
                prompt_scores = None
        yield Step(None, None, report.cached_tokens, prompt_scores, report.finish, Effort(report.seconds))

    def start(self, generation: Generation, call: Call) -> tuple[Report, Generator[int, Iterable[int] | None, None]]:
        engine, policy = self.engine, Policy(generation.max_tokens, continues=generation.continues)
        if generation.max_tokens and engine.n_parallel > 1 and generation.may_run_ahead:
            policy.lookahead, policy.portion = _LOOKAHEAD, _PORTION if generation.can_wait else 1
        request = engine.new_request(generation.prompt, call, engine.adapters.mix(generation.lora), policy)
        request.report.prompt_scores = [] if generation.scores_prompt else None
        request.on_progress = call.on_progress

        def prepare() -> None:
            processors = with_bias(self.model, generation.logits_processor, generation.logit_bias)
            request.picker = Picker(
                self.model, generation.sampling, processors, generation.stopping_criteria, generation.n_top_logprobs
            )
            self.draft_counts = counts = DraftCounts()
            request.speculation = speculation = Speculation(request.ids[: request.n], counts)
            # Not for a program's own loop, which may read the context between tokens and expect no draft in it.
            if generation.max_tokens and generation.sampling.grammar and self._jumps_forward:
                speculation.add(GrammarDrafter(self.model, request.picker.sampler))
            if drafter := drafting.drafter_for(engine, self._draft_source(generation.draft_model), self._config, call):
                speculation.add(drafter)

        return request.report, engine.run(request, prepare)

    def embed(self, inputs: list[list[int]], call: Call) -> list[Floats]:
        return embeddings.embed(self.engine, inputs, call)

    def longest_input(self) -> tuple[int, str]:
        return embeddings.longest_input(self.engine)

    def hidden_states(self, tokens: list[int], index: int, call: Call) -> Floats:
        return hidden.hidden_states(self.engine, np.array(tokens, np.intc), index, call)

    def memory_usage(self) -> footprint.MemoryUsage:
        return self.engine.exclusively(footprint.measure, self.engine, self._draft_engine)

    def save_state(self, seed: int) -> LlamaState:
        self.history.take_back_draft()
        return self.engine.exclusively(snapshot.save, self.engine, seed)

    def load_state(self, state: LlamaState) -> None:
        if not getattr(state, "fingerprint", None):  # llama.cpp may refuse it, and then the old one is put back
            self.history.take_back_draft()
        self.engine.exclusively(snapshot.load, self.engine, state)

    def keep(self) -> Keepsake:
        engine = self.engine
        engine.check_open()
        if engine.context is not self._own_context():
            raise EngineError("This model was given another context, which it could not make again. It cannot sleep.")
        with suppress(EngineError):  # then the sequence is kept as its ids
            self.history.take_back_draft()
        evaluated = engine.exclusively(keeping.keep, engine, limits.sleep_bytes)
        adapters, has_projector = engine.adapters.sources(), bool(projectors_of(self.model))
        return Keepsake(self.model.fingerprint, adapters, engine.runner.logits_all, has_projector, evaluated)

    def restore(self, kept: Keepsake) -> None:
        engine = self.engine

        def put_back() -> None:
            for name, source in kept.adapters.items():
                engine.adapters.load_again(name, source)
            with suppress(InvalidArgumentError):  # adapters that do not go together, so that each request must choose
                engine.runner.use_adapters(adapters := engine.adapters.mix())
                engine.sequence.adapters = adapters.tag
            engine.runner.keep_all_logits(kept.logits_all)
            keeping.restore(engine, kept.evaluated)

        engine.exclusively(put_back)
        if kept.logits_all and not engine.sequence.spans:
            self.history.take_back_draft()  # `scores` can be read at any time

    def load_lora(self, name: str, path: str | os.PathLike[str], scale: float) -> AdapterSource:
        return self.engine.exclusively(self.engine.adapters.load, name, path, scale)

    def unload_lora(self, name: str) -> None:
        def unload() -> None:
            self.engine.runner.use_adapters(self.engine.adapters.mix([]))
            self.engine.adapters.unload(name)

        self.engine.exclusively(unload)

    def lora_names(self) -> list[str]:
        return self.engine.adapters.names()

    def is_default_lora(self, choice: Any) -> bool:
        return self.engine.adapters.mix(choice) == self.engine.adapters.mix()

    def draft_summary(self) -> dict[str, float]:
        return self.draft_counts.summary()

    def abort(self) -> None:
        self.engine.abort()

    def stop(self) -> None:
        self.engine.stop()

    def close(self) -> None:
        self._stack.close()

    def _draft_source(self, draft_model: object) -> object:
        if self._draft_engine and (self._config or isinstance(draft_model, (str, os.PathLike))):
            return self._draft_engine
        return draft_model.engine if isinstance(draft_model, LocalBackend) else draft_model


def _start(context: Context, options: Mapping[str, Any], logits_all: bool, stack: ExitStack) -> Engine:
    stack.callback(context.model.close)
    engine = Engine(context, int(options["n_parallel"]), logits_all)
    stack.callback(engine.close)
    return engine
