"""What a worker does for its caller. Each method gets the `Caller` first, and a generator's items go one by one."""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from .. import llama_cpp as raw
from .._call import Call
from .._core import footprint
from .._core.backend import Generation, Keepsake
from .._core.local import LocalBackend
from .._core.recipe import Recipe
from .._engine.adapters import AdapterSource
from .._engine.prompt import MediaSpan, Prompt
from .._engine.request import Report
from .._errors import LlamaError, ModelLoadError
from .._native.projector import Bitmap, Projector, ProjectorFile, Text
from .._native.vocabulary import ModelFacts, facts_of
from .wire import Callback

# A `Step`'s fields and those of its `Effort`, which pickle five times as fast without their classes.
PlainStep = tuple[tuple[Any, ...], tuple[Any, ...]]
# A message takes half a millisecond from the model, and no reader sees a token come one video frame late.
_PORTION_SECONDS = 0.04


class Caller(NamedTuple):
    call: Call
    function_for: Callable[[Callback], Callable[..., Any]]


class Facts(NamedTuple):
    """What never changes about a loaded model, and the adapters that it starts with."""

    model: ModelFacts
    context_params: bytes
    n_ctx: int
    capacity: int
    n_parallel: int
    pooling_type: int
    is_hybrid: bool
    adapters: dict[str, AdapterSource]


class ProjectorOrder(NamedTuple):
    """Goes with each use of a projector, so that a new worker can load it too."""

    key: int
    path: str
    settings: Mapping[str, Any]


class TheCall:
    """Stands for the `Call` among the arguments of `forward`."""


class Service:
    backend: LocalBackend

    def __init__(self) -> None:
        self._projectors: dict[int, Projector] = {}
        self._pictures: dict[int, Bitmap] = {}
        self._loading = threading.Lock()
        self._prompts: dict[int, Prompt] = {}

    def load(self, caller: Caller, recipe: Recipe, is_waking: bool) -> Facts:
        if progress := recipe.options["progress_callback"]:
            recipe = recipe._replace(options={**recipe.options, "progress_callback": caller.function_for(progress)})
        self.backend = backend = LocalBackend(recipe, is_waking)
        params = raw.llama_context_params.from_buffer_copy(backend.context_params)
        sizes = backend.n_ctx, backend.capacity, backend.n_parallel
        adapters = backend.engine.adapters.sources()
        return Facts(facts_of(backend.model), bytes(params), *sizes, backend.pooling_type, backend.is_hybrid, adapters)

    def revive(self, caller: Caller, recipe: Recipe, kept: Keepsake) -> None:
        self.load(caller, recipe, True)
        if self.backend.model.fingerprint != kept.fingerprint:
            raise ModelLoadError(f"{self.backend.model.path} has changed since it was loaded. Load it as a new Llama.")
        self.backend.restore(kept)

    def estimate(self, _: Caller, recipe: Recipe, projector: ProjectorFile | None) -> footprint.MemoryUsage:
        return footprint.estimate(recipe.options, recipe.config, recipe.draft_model, projector)

    def forward(self, caller: Caller, method: str, *arguments: object) -> Any:
        return attrgetter(method)(self.backend)(*[caller.call if each is TheCall else each for each in arguments])

    def run(
        self, caller: Caller, generation: Generation, key: int | None, tells: bool
    ) -> Generator[list[PlainStep], None, None]:
        """A fast model's steps go in portions, each ending where the reader might stop."""
        generation, model = self._equipped(caller, generation, key, tells), self.backend.model
        # With `logits_all` a program may read `scores` between two chunks.
        budget = _PORTION_SECONDS if generation.may_run_ahead and not self.backend.history.keeps_all_logits() else 0
        last_bytes = {stop.encode(errors="replace")[-1] for stop in generation.stop if stop}
        portion: list[PlainStep] = []
        due = before = 0.0
        with closing(self.backend.run(generation, caller.call)) as steps:
            try:
                for count, step in enumerate(steps, 1):
                    portion.append((step[:-1], step.effort[:]))
                    now = time.monotonic()
                    has_time_for_another, before = now + (now - before) < due, now
                    if (
                        not has_time_for_another
                        or count == generation.max_tokens
                        or step.token is None
                        or step.token in model.end_tokens
                        or (last_bytes and not last_bytes.isdisjoint(model.piece(step.token, True)))
                    ):
                        ready, portion = portion, []
                        yield ready
                        before = time.monotonic()
                        due = before + budget
            except LlamaError:
                if portion:
                    yield portion
                raise

    def start(
        self, caller: Caller, generation: Generation, key: int | None, tells: bool
    ) -> Generator[tuple[int, Report], Iterable[int] | None, Report]:
        """With each token, what is new in the report."""
        report, tokens = self.backend.start(self._equipped(caller, generation, key, tells), caller.call)
        sent, prompt_scores = None, report.prompt_scores
        with closing(tokens):
            while True:
                news = Report(prompt_scores=prompt_scores)
                try:
                    token = tokens.send(sent)
                except StopIteration:
                    return replace(news, finish=report.finish, cached_tokens=report.cached_tokens)
                news.cached_tokens, prompt_scores = report.cached_tokens, None
                news.scores += [report.scores.popleft()] if report.scores else []
                sent = yield token, news

    def describe_projector(self, _: Caller, order: ProjectorOrder) -> tuple[bool, bool, int]:
        projector = self._projector(order)
        return projector.sees, projector.hears, projector.sample_rate

    def on_projector(self, _: Caller, order: ProjectorOrder, function: Callable[..., Any], *arguments: object) -> Any:
        return function(self._projector(order), *arguments)

    def free(self, _: Caller, key: int) -> None:
        if held := self._projectors.pop(key, None) or self._pictures.pop(key, None):
            held.close()

    def hold_picture(self, caller: Caller, order: ProjectorOrder, key: int, bitmap: Bitmap) -> None:
        self._pictures[key] = bitmap
        self._projector(order).shrink(bitmap, caller.function_for(Callback("may_scale")))

    def hold_prompt(
        self, _: Caller, order: ProjectorOrder, outline: Sequence[Text | Bitmap | int]
    ) -> Generator[tuple[int, list[int], list[MediaSpan]], None, None]:
        """Its media stays here, under the key, until a request takes it or the caller hangs up."""
        parts = [self._pictures[part] if isinstance(part, int) else part for part in outline]
        try:
            prompt = self.backend.tokenize(parts, self._projector(order))
        finally:
            for bitmap in (part for part in parts if isinstance(part, Bitmap)):
                bitmap.close()
        with closing(prompt):
            self._prompts[id(prompt)] = prompt
            try:
                yield id(prompt), prompt.ids, list(prompt.media)
            finally:
                del self._prompts[id(prompt)]

    def _projector(self, order: ProjectorOrder) -> Projector:
        with self._loading:
            if (projector := self._projectors.get(order.key)) is None or projector.closed:
                projector = self._projectors[order.key] = self.backend.load_projector(order.path, **order.settings)
            return projector

    def _equipped(self, caller: Caller, generation: Generation, key: int | None, tells: bool) -> Generation:
        self.backend.watch(caller.call)
        caller.call.on_progress = caller.function_for(Callback("on_progress")) if tells else None
        hooks = {name: caller.function_for(hook) for name, hook in vars(generation).items() if type(hook) is Callback}
        prompt = generation.prompt if key is None else self._prompts[key]
        # Nobody would be there to answer the callback of a request that ran ahead of its reader.
        return replace(generation, prompt=prompt, may_run_ahead=not hooks, **hooks)  # type: ignore[arg-type]
