"""The user's hooks into generation."""

from collections.abc import Callable

import numpy as np

from .._native.context import Floats, Ids

LogitsProcessor = Callable[[Ids, Floats], Floats]
StoppingCriteria = Callable[[Ids, Floats], bool]


class LogitsProcessorList(list[LogitsProcessor]):
    """Processors that run in order, each on the result of the one before."""

    def __call__(self, input_ids: Ids, scores: Floats) -> Floats:
        """The scores after the last processor.

        Args:
            input_ids: The prompt and what has been generated.
            scores: The next token's logits, by token id.
        """
        for process in self:
            scores = process(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    """Stops when any criterion says so. All of them see every step, since they may keep state."""

    def __call__(self, input_ids: Ids, logits: Floats) -> bool:
        """Whether to stop.

        Args:
            input_ids: The prompt and what has been generated.
            logits: The latest logits, by token id.
        """
        verdicts = [criterion(input_ids, logits) for criterion in self]
        return any(verdicts)


class MinTokensLogitsProcessor:
    """Bans `token_eos` until `min_tokens` have been generated. Use a new one for each request."""

    def __init__(self, min_tokens: int, token_eos: int) -> None:
        """Set what is banned, and for how long.

        Args:
            min_tokens: How many tokens must be generated first.
            token_eos: The id to ban, such as `llm.token_eos()`.
        """
        self.min_tokens = min_tokens
        self.token_eos = token_eos
        self.prompt_tokens: int | None = None

    def __call__(self, input_ids: Ids, scores: Floats) -> Floats:
        """The scores, with the ban while it lasts.

        Args:
            input_ids: The prompt and what has been generated. The first call takes all of it for the prompt.
            scores: The next token's logits, which are changed in place.
        """
        if self.prompt_tokens is None:
            self.prompt_tokens = len(input_ids)
        if len(input_ids) < self.prompt_tokens + self.min_tokens:
            scores[self.token_eos] = -np.inf
        return scores
