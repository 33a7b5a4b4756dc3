"""What `_core` asks of a loaded model. Callbacks and a prompt's media aside, all that crosses can be pickled."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from .._call import Call
from .._engine.keeping import Evaluated
from .._engine.logprobs import TokenScore
from .._engine.prompt import Prompt
from .._engine.request import Effort
from .._engine.state import LlamaState
from .._native.context import Floats
from .._native.model import Model
from .._native.projector import Bitmap, Projector, Text
from .._native.sampler import SamplingOptions
from .footprint import MemoryUsage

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
    adapters: dict[str, tuple[str, float]]
    logits_all: bool
    had_projector: bool
    evaluated: Evaluated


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
    def keep(self) -> Keepsake: ...
    def restore(self, kept: Keepsake) -> None: ...
    def close(self) -> None: ...
