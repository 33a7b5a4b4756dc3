"""Carries a completion's settings past `Llama.generate`, whose signature is fixed because programs replace it."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from .._engine.adapters import Adapters
from .._engine.engine import Engine
from .._engine.options import CompletionOptions
from .._engine.prompt import Prompt
from .._engine.request import Report
from .._engine.scope import Scope


@dataclass(eq=False)
class Job:
    engine: Engine
    prompt: Prompt
    options: CompletionOptions
    scope: Scope
    adapters: Adapters
    seed: int
    max_tokens: int
    report: Report = field(default_factory=Report)
    taken: bool = False
    prompt_has_owner: bool = False
    # Whether tokens come in portions. After an abort the engine then hands over the last one, and ends by itself.
    gathers: bool = False

    @property
    def can_wait(self) -> bool:
        """Whether nobody needs each token at once: not a reader, and not the search for a stop string."""
        model = self.engine.model
        return not self.options.stream and set(self.options.stop) <= {model.token_text(model.eos)}

    def first_token(self, tokens: Iterator[int]) -> int | None:
        """Start `tokens`, offering this job to the `generate` that runs inside it."""
        reset = _offered.set(self)
        try:
            return next(tokens, None)
        finally:
            _offered.reset(reset)


_offered: ContextVar[Job | None] = ContextVar("job", default=None)


def take_job(engine: Engine) -> Job | None:
    job = _offered.get()
    if job is None or job.engine is not engine or job.taken:
        return None
    job.taken = True
    return job
