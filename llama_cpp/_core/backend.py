"""What is asked of a loaded model, in this process or a worker. Callbacks aside, all that crosses can be pickled."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

from .. import llama_cpp as raw
from .._call import Call
from .._engine.adapters import AdapterSource
from .._engine.engine import Engine
from .._engine.keeping import Evaluated
from .._engine.logprobs import TokenScore
from .._engine.prompt import Prompt
from .._engine.request import Effort, Report
from .._engine.state import LlamaState
from .._errors import WorkerError
from .._native.context import Floats
from .._native.model import Model
from .._native.projector import Bitmap, Projector, Text
from .._native.sampler import SamplingOptions
from .footprint import MemoryUsage
from .history import History

Task = Literal["generate", "embed", "rerank", "hidden_states"]


@dataclass(frozen=True)
class Generation:
    prompt: Prompt
    sampling: SamplingOptions
    max_tokens: int | None = None  # None for a program's own loop, which stops when it likes
    lora: Any = None
    logit_bias: Mapping[Any, float] | None = None
    n_top_logprobs: int | None = None
    scores_prompt: bool = False
    # Nobody needs each token at once: not a reader, and not the search for a stop string.
    can_wait: bool = False
    stop: Sequence[str] = ()  # its reader looks for these, and a backend does not run ahead of one
    may_run_ahead: bool = True  # of its reader, to keep its place in a batch
    continues: bool = False  # from what sequence 0 holds
    logits_processor: Any = None
    stopping_criteria: Any = None
    draft_model: Any = None


class Step(NamedTuple):
    """A generated token or, in a last step without one, why the backend makes no more."""

    token: int | None
    score: TokenScore | None = None
    cached_tokens: int = 0
    prompt_scores: Sequence[TokenScore] | None = None  # in the first step alone
    finish: str | None = None
    effort: Effort = Effort()


@dataclass(frozen=True)
class Keepsake:
    """All that a new backend needs, beside the constructor's options, to stand in for one that was closed."""

    fingerprint: str
    adapters: dict[str, AdapterSource]
    logits_all: bool
    had_projector: bool
    evaluated: Evaluated
    loss: WorkerError | None = None  # what took the history, if no call has been told

    def without_adapter(self, name: str) -> "Keepsake":
        return replace(self, adapters={other: source for other, source in self.adapters.items() if other != name})


class Tokenizer(Protocol):
    """The model's vocabulary, or what a program has put in its place."""

    def tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]: ...
    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes: ...


class Generates(Protocol):
    model: Model  # read for its vocabulary and metadata, which need no weights
    capacity: int  # the most tokens in one sequence

    def run(self, generation: Generation, call: Call) -> Generator[Step, None, None]:
        """It calls `call.on_progress` on the thread that waits for the first step."""


class Backend(Generates, Protocol):
    n_parallel: int
    history: History

    @property
    def engine(self) -> Engine:
        """For what needs a pointer. It raises if the engine is in another process."""

    @property
    def worker_pid(self) -> int | None: ...
    @property
    def model_params(self) -> raw.llama_model_params: ...
    @property
    def context_params(self) -> raw.llama_context_params: ...
    @property
    def n_ctx(self) -> int: ...
    @property
    def pooling_type(self) -> int: ...
    @property
    def is_hybrid(self) -> bool: ...
    def revive(self, *, forgive: bool) -> None:
        """Start a worker in place of a dead one. With `forgive`, however many have died."""

    def watch(self, call: Call) -> Call:
        """Let `abort` and `stop` reach the call."""

    def check_open(self) -> None: ...
    def check_callable(self) -> None:
        """Raise if the model is closed, or if its own callback is calling."""

    def start(self, generation: Generation, call: Call) -> tuple[Report, Generator[int, Iterable[int] | None, None]]:
        """`run` as bare tokens, for `Llama.generate`. Tokens sent in join the text."""

    def load_projector(self, path: str, **settings: Any) -> Projector: ...
    def check_can(self, task: Task) -> None:
        """Raise if the model is closed, or of the wrong kind."""

    def tokenize(self, parts: Sequence[Text | Bitmap], projector: Projector) -> Prompt: ...
    def embed(self, inputs: list[list[int]], call: Call) -> list[Floats]: ...
    def longest_input(self) -> tuple[int, str]:
        """How many tokens a text to embed may have, and the setting that says so."""

    def hidden_states(self, tokens: list[int], index: int, call: Call) -> Floats:
        """A row for each token. `index` runs from 0, the embeddings, to the number of layers."""

    def memory_usage(self) -> MemoryUsage: ...
    def save_state(self, seed: int) -> LlamaState: ...
    def load_state(self, state: LlamaState) -> None: ...
    def load_lora(self, name: str, path: str | os.PathLike[str], scale: float) -> AdapterSource: ...
    def unload_lora(self, name: str) -> None: ...
    def lora_names(self) -> list[str]: ...
    def is_default_lora(self, choice: Any) -> bool: ...
    def draft_summary(self) -> dict[str, float]: ...
    def abort(self) -> None: ...
    def stop(self) -> None:
        """Make the calls in flight, and all later ones, raise."""

    def keep(self) -> Keepsake: ...
    def restore(self, kept: Keepsake) -> None: ...
    def close(self) -> None: ...
