"""The caller's side of an isolated model. It has the vocabulary, and asks the worker for all that needs weights."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from .. import llama_cpp as raw
from .._call import Call
from .._core.backend import Generation, Keepsake, Step, Task
from .._core.footprint import MemoryUsage
from .._core.history import History
from .._core.recipe import Recipe
from .._engine.adapters import AdapterSource
from .._engine.callbacks import StoppingCriteriaList
from .._engine.engine import Engine
from .._engine.keeping import Evaluated
from .._engine.picker import callables, plain_bias, processed
from .._engine.prompt import Prompt
from .._engine.request import Effort, Report
from .._engine.state import LlamaState
from .._errors import ArgumentTypeError, WorkerError, no_pointer
from .._native import params
from .._native.context import Floats
from .._native.files import absolute
from .._native.model import Model
from .._native.process import return_free_memory
from .._native.projector import Bitmap, Projector, ProjectorFile, Text
from .._native.vocabulary import Vocabulary
from ..llama_speculative import LlamaPromptLookupDecoding
from .history import RemoteHistory
from .media import HeldMedia, RemoteProjector
from .process import Worker
from .service import Facts, TheCall
from .supervisor import Callbacks, Supervisor
from .wire import Callback, LineClosed

_Result = TypeVar("_Result")
_STATE_FIELDS = (
    *("input_ids", "scores", "n_tokens", "llama_state", "llama_state_size", "seed"),
    *("format_version", "fingerprint", "checksum", "_media_spans", "_scores_seal"),
)


class WorkerBackend:
    model: Model

    def __init__(self, recipe: Recipe, is_waking: bool = False) -> None:
        """On failure no worker stays."""
        options, pinned = recipe.options, recipe.pinned()
        self.model_params, progress = params.model_params(options), options["progress_callback"]
        params.context_params(options)  # what is refused here need not be picklable
        if progress is not None and not callable(progress):
            raise ArgumentTypeError("progress_callback must be a function of the fraction loaded.")
        told = None if progress is None else Callback("progress")
        first = pinned._replace(options={**pinned.options, "progress_callback": told})
        with ExitStack() as stack:
            stack.callback(return_free_memory)
            self._supervisor = supervisor = Supervisor(pinned)
            stack.callback(supervisor.stop)
            callbacks = {"progress": lambda fraction: progress(fraction) is not False}
            with closing(supervisor.worker.open("load", (first, is_waking), Call(), callbacks)) as loading:
                try:
                    self.model = vocabulary = Vocabulary(options)  # while the worker starts
                    stack.callback(vocabulary.close)
                    facts: Facts = supervisor.receive(loading)[1]
                except BaseException:
                    supervisor.stop()  # a load cannot be cancelled
                    raise
            vocabulary.learn(facts.model)
            self.context_params = raw.llama_context_params.from_buffer_copy(facts.context_params)
            self.n_ctx, self.capacity, self.n_parallel = facts.n_ctx, facts.capacity, facts.n_parallel
            self.pooling_type, self.is_hybrid = facts.pooling_type, facts.is_hybrid
            logits_all = bool(options["logits_all"])
            supervisor.settings = Keepsake(vocabulary.fingerprint, facts.adapters, logits_all, False, Evaluated([]))
            self.history = cast(History, RemoteHistory(supervisor, self.n_ctx, self.context_params.n_batch))
            self._calls: set[weakref.ref[Call]] = set()
            self._projectors: weakref.WeakSet[Projector] = weakref.WeakSet()
            self._abilities: set[Task] = set()
            self._longest_input: tuple[int, str] | None = None
            self._stack = stack.pop_all()

    @property
    def engine(self) -> Engine:
        raise no_pointer()

    @property
    def worker_pid(self) -> int | None:
        worker = self._supervisor.worker
        return worker.pid if worker.is_alive else None

    def revive(self, *, forgive: bool) -> None:
        if forgive:
            self._supervisor.note_death()
            self._supervisor.n_deaths = 0
        self._supervisor.running_worker()

    def watch(self, call: Call) -> Call:
        self._calls.add(weakref.ref(call, self._calls.discard))
        return call

    def check_open(self) -> None:
        self._supervisor.check_open()
        self.model.handle.check_open()

    def check_callable(self) -> None:
        self._supervisor.check_callable()

    def check_can(self, task: Task) -> None:
        self.check_callable()
        if task not in self._abilities:
            self._forward("check_can", task)
            self._abilities.add(task)

    def load_projector(self, path: str, **settings: Any) -> Projector:
        self._projectors.add(projector := RemoteProjector(self.model, self._supervisor, absolute(path), settings))
        return projector

    def tokenize(self, parts: Sequence[Text | Bitmap], projector: Projector) -> Prompt:
        if not isinstance(projector, RemoteProjector):
            raise no_pointer()
        return projector.prompt_of(parts)

    def run(self, generation: Generation, call: Call) -> Generator[Step, None, None]:
        with closing(self._generate("run", generation, call)) as portions:
            for portion in portions:
                for fields, effort in portion:
                    self.check_callable()
                    step = Step._make((*fields, Effort._make(effort)))
                    # After an abort a stream gives no more text, while a whole reply has all that was made.
                    if step.token is None or generation.can_wait or not call.cancelled:
                        yield step

    def start(self, generation: Generation, call: Call) -> tuple[Report, Generator[int, Iterable[int] | None, None]]:
        report = Report()

        def note(news: Report) -> None:
            report.finish, report.cached_tokens = news.finish, news.cached_tokens
            report.prompt_scores = news.prompt_scores or report.prompt_scores
            report.scores += news.scores

        def tokens() -> Generator[int, Iterable[int] | None, None]:
            with closing(self._generate("start", generation, call)) as items:
                sent = None
                while True:
                    try:
                        token, news = items.send(None if sent is None else self.model.checked_tokens(sent))
                    except StopIteration as end:
                        note(end.value)
                        return
                    note(news)
                    sent = yield token

        return report, tokens()

    def embed(self, inputs: list[list[int]], call: Call) -> list[Floats]:
        result: list[Floats] = self._forward("embed", inputs, TheCall, call=call)
        self._supervisor.n_deaths = 0
        return result

    def longest_input(self) -> tuple[int, str]:
        found: tuple[int, str] = self._longest_input or self._forward("longest_input")
        self._longest_input = found
        return found

    def hidden_states(self, tokens: list[int], index: int, call: Call) -> Floats:
        result: Floats = self._forward("hidden_states", tokens, index, TheCall, call=call)
        self._supervisor.n_deaths = 0
        return result

    def memory_usage(self) -> MemoryUsage:
        return cast(MemoryUsage, self._forward("memory_usage"))

    def draft_summary(self) -> dict[str, float]:
        return cast(dict[str, float], self._supervisor.ask("forward", "draft_summary"))

    def save_state(self, seed: int) -> LlamaState:
        self._supervisor.check_history()
        return cast(LlamaState, self._forward("save_state", seed))

    def load_state(self, state: LlamaState) -> None:
        if not hasattr(state, "llama_state"):
            raise ArgumentTypeError(f"load_state takes a LlamaState, not {type(state).__name__}.")
        # Its class may be one that the worker cannot import.
        plain = LlamaState.__new__(LlamaState)
        for name in _STATE_FIELDS:
            if hasattr(state, name):
                setattr(plain, name, getattr(state, name))
        self._forward("load_state", plain)
        self._supervisor.unreported = None

    def load_lora(self, name: str, path: str | os.PathLike[str], scale: float) -> AdapterSource:
        source: AdapterSource = self._forward("load_lora", name, absolute(path), scale)
        self._supervisor.change(adapters=self._supervisor.settings.adapters | {name: source})
        return source

    def unload_lora(self, name: str) -> None:
        self.check_callable()
        if not self._supervisor.drop_adapter_if_dead(name):
            self._forward("unload_lora", name)
            self._supervisor.settings = self._supervisor.settings.without_adapter(name)

    def lora_names(self) -> list[str]:
        return list(self._supervisor.settings.adapters)

    def is_default_lora(self, choice: Any) -> bool:
        return choice is None or bool(self._forward("is_default_lora", _plain(choice)))

    def keep(self) -> Keepsake:
        """A dead worker is not started only to be ended."""
        supervisor = self._supervisor
        self.check_callable()
        kept, worker = supervisor.settings, supervisor.worker
        if worker.is_alive:
            try:
                kept = supervisor.ask("forward", "keep", worker=worker)
            except WorkerError as error:
                supervisor.unreported = WorkerError(str(error))._with(signal=error.signal, log=error.log)
        supervisor.note_death()
        has_projector = any(not projector.closed for projector in self._projectors)
        return replace(kept, had_projector=has_projector, loss=supervisor.unreported)

    def restore(self, kept: Keepsake) -> None:
        self._supervisor.ask("forward", "restore", kept, worker=self._supervisor.worker)
        self._supervisor.change(adapters=kept.adapters, logits_all=kept.logits_all)
        self._supervisor.unreported = kept.loss

    def abort(self) -> None:
        for reference in tuple(self._calls):
            if call := reference():
                call.cancel()

    def stop(self) -> None:
        self._supervisor.stop()
        self.abort()

    def close(self) -> None:
        self.stop()
        self._stack.close()

    def _forward(self, method: str, *arguments: object, call: Call | None = None) -> Any:
        self.check_callable()
        return self._supervisor.ask("forward", method, *arguments, call=call)

    def _generate(self, method: str, generation: Generation, call: Call) -> Generator[Any, Any, Any]:
        supervisor = self._supervisor
        with closing(generation.prompt.take()) as prompt:
            self.check_callable()
            if generation.continues:
                supervisor.check_history()
            held = prompt._chunks if isinstance(prompt._chunks, HeldMedia) else None
            if held and not held.worker.is_alive:
                raise supervisor.mourn(held.worker)
            worker = held.worker if held else supervisor.running_worker()
            supervisor.unreported = None
            callbacks = self._callbacks(generation)
            sent = replace(
                generation,
                prompt=Prompt([] if held else prompt.ids),
                lora=_plain(generation.lora),
                logit_bias=plain_bias(self.model, generation.logit_bias) if generation.logit_bias else None,
                logits_processor=None,
                stopping_criteria=None,
            )
            sent = replace(sent, **{name: Callback(name) for name in callbacks})  # type: ignore[arg-type]
            if (tell := call.on_progress) is not None:
                callbacks = {**callbacks, "on_progress": lambda *counts: _nothing(tell(*counts))}
            arguments = sent, held and held.key, tell is not None
            try:
                result = yield from supervisor.stream(worker, method, arguments, call, callbacks)
            except GeneratorExit:
                if worker.is_alive:
                    supervisor.n_deaths = 0
                raise
            supervisor.n_deaths = 0
            return result

    def _callbacks(self, generation: Generation) -> Callbacks:
        """Each gives the worker plain data, whatever the program's function returns."""
        found: dict[str, Callable[..., Any]] = {}
        if processors := callables("logits_processor", generation.logits_processor):
            found["logits_processor"] = partial(processed, processors)
        if criteria := StoppingCriteriaList(callables("stopping_criteria", generation.stopping_criteria)):
            found["stopping_criteria"] = criteria
        if callable(draft := generation.draft_model) and type(draft) is not LlamaPromptLookupDecoding:
            found["draft_model"] = lambda ids: self.model.checked_tokens(draft(ids))
        return {name: partial(_between_steps, self._supervisor, function) for name, function in found.items()}


def estimate(recipe: Recipe, projector: ProjectorFile | None) -> MemoryUsage:
    """In a worker of its own, since it starts the devices' runtimes."""
    params.model_params(recipe.options)
    params.context_params(recipe.options)
    worker = Worker()
    try:
        with closing(worker.open("estimate", (recipe.pinned(), projector), Call(), {})) as exchange:
            try:
                with suppress(LineClosed):
                    return cast(MemoryUsage, exchange.receive()[1])
                raise worker.death()
            finally:
                worker.kill()
    finally:
        worker.kill()


def _between_steps(supervisor: Supervisor, function: Callable[..., _Result], *arguments: object) -> _Result:
    """The worker's engine waits for this, and so could not serve a call from it."""
    try:
        supervisor.in_callback.add(threading.get_ident())
        return function(*arguments)
    finally:
        supervisor.in_callback.discard(threading.get_ident())


def _plain(choice: Any) -> Any:
    return dict(choice) if isinstance(choice, Mapping) else choice


def _nothing(_: object) -> None:
    return None
