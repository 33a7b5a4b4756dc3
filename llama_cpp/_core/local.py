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
from .._engine.adapters import Adapters
from .._engine.drafts import DraftCounts, Speculation
from .._engine.engine import Engine
from .._engine.jump_forward import GrammarDrafter
from .._engine.memory import MOST_CHECKPOINTS
from .._engine.picker import Picker, with_bias
from .._engine.prompt import Prompt
from .._engine.request import Effort, Policy, Report
from .._engine.state import LlamaState
from .._errors import CancelledError, EngineError, InvalidArgumentError
from .._limits import limits
from .._native import loading
from .._native.context import Context, Floats
from .._native.log import logger
from .._native.preflight import ProjectorNeeds
from .._native.process import dismiss_threads, return_free_memory
from .._native.projector import Bitmap, Projector, Text, projectors_of
from ..llama_speculative import SpecConfig, SpeculativeType
from . import drafting, footprint
from .backend import Generation, Keepsake, Step, Task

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
    def __init__(
        self, options: Mapping[str, Any], config: SpecConfig | None, draft_model: object, projector: ProjectorNeeds,
        is_waking: bool = False,
    ) -> None:  # fmt: skip
        """`options` are the keywords of `Llama`. If it `is_waking`, `restore` brings the adapters.

        On failure nothing stays allocated.
        """
        self._config, self._draft_engine = config, None
        self.draft_counts = DraftCounts()  # of the latest request
        with ExitStack() as stack:
            stack.callback(return_free_memory)
            reserved = projector.n_bytes + drafting.offloaded_bytes(config, draft_model)
            context = loading.load(options, projector.n_ubatch, reserved)
            self.engine = engine = _start(context, options, bool(options["logits_all"]), stack)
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
        """`run` as bare tokens, for `Llama.generate`. Tokens sent in join the text."""
        engine, policy = self.engine, Policy(generation.max_tokens, continues=generation.continues)
        if generation.max_tokens and engine.n_parallel > 1:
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
        self.take_back_draft()
        return self.engine.exclusively(snapshot.save, self.engine, seed)

    def load_state(self, state: LlamaState) -> None:
        if not getattr(state, "fingerprint", None):  # llama.cpp may refuse it, and then the old one is put back
            self.take_back_draft()
        self.engine.exclusively(snapshot.load, self.engine, state)

    def keep(self) -> Keepsake:
        engine = self.engine
        engine.check_open()
        if engine.context is not self._own_context():
            raise EngineError("This model was given another context, which it could not make again. It cannot sleep.")
        with suppress(EngineError):  # then the sequence is kept as its ids
            self.take_back_draft()
        evaluated = engine.exclusively(keeping.keep, engine, limits.sleep_bytes)
        adapters, has_projector = engine.adapters.sources(), bool(projectors_of(self.model))
        return Keepsake(self.model.fingerprint, adapters, engine.runner.logits_all, has_projector, evaluated)

    def restore(self, kept: Keepsake) -> None:
        engine = self.engine

        def put_back() -> None:
            for name, (path, scale) in kept.adapters.items():
                engine.adapters.load(name, path, scale)
            with suppress(InvalidArgumentError):  # adapters that do not go together, so that each request must choose
                engine.runner.use_adapters(adapters := engine.adapters.mix())
                engine.sequence.adapters = adapters.tag
            engine.runner.keep_all_logits(kept.logits_all)
            keeping.restore(engine, kept.evaluated)

        engine.exclusively(put_back)
        if kept.logits_all and not engine.sequence.spans:
            self.take_back_draft()  # `scores` can be read at any time

    def unload_lora(self, name: str) -> None:
        def unload() -> None:
            self.engine.runner.use_adapters(self.engine.adapters.mix([]))
            self.engine.adapters.unload(name)

        self.engine.exclusively(unload)

    def evaluate(self, added: Sequence[int], call: Call, adapters: Adapters | None = None) -> None:
        """Extend sequence 0. With nothing added, evaluate its last token again, for the logits."""
        engine, sequence = self.engine, self.engine.sequence
        ids = np.concatenate((sequence.ids[: sequence.n], np.array(added, np.intc)))
        spans = [span for span in sequence.spans if span.end <= sequence.n]
        policy = Policy(
            continues=True, wants_embeddings=bool(added) and engine.context.params.embeddings, keeps_team=True
        )
        request = engine.request_for_ids(ids, spans, engine.watch(call), adapters or engine.adapters.mix(), policy)
        for _ in engine.run(request):
            pass
        if request.report.finish == "abort":
            raise CancelledError("The evaluation was aborted. n_tokens says how far it got.")

    def take_back_draft(self) -> None:
        """Make the context end with sequence 0's last token, by evaluating that again, or all since a checkpoint."""
        engine, sequence, adapters = self.engine, self.engine.sequence, self.engine.runner.adapters
        at_risk = sequence.holds_draft and engine.runner.memory.may_lose_cells
        is_free = engine.n_parallel == 1 or sequence not in engine.scheduler.holders
        if (
            (at_risk or sequence.ended_in_draft)
            and adapters
            and adapters.tag == sequence.adapters
            and is_free
            and sequence.n
        ):
            self.evaluate((), Call(), adapters)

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
