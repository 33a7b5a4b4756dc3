"""Draft models, which guess the next tokens so that the model can check several in one step."""

import abc
import enum
import os
from dataclasses import dataclass, field
from typing import Any, Literal

from ._engine.drafters import longest_matches
from ._errors import ArgumentTypeError, InvalidArgumentError
from ._native.context import Ids
from ._native.params import LONGEST_DRAFT, real_number, whole_number

__all__ = ["LlamaDraftModel", "LlamaPromptLookupDecoding", "SpecConfig", "SpeculativeType"]

_LONGEST_NGRAM = 1024


class LlamaDraftModel(abc.ABC):
    """The base of a drafter of your own, for `Llama(draft_model=...)`."""

    @abc.abstractmethod
    def __call__(self, input_ids: Ids, /, **kwargs: Any) -> Ids:
        """The tokens that may come next, or an empty array for no guess.

        Args:
            input_ids: The prompt and what has been generated.
            **kwargs: `Llama` passes none.
        """


class LlamaPromptLookupDecoding(LlamaDraftModel):
    """Guesses that the text goes on as it did after an earlier occurrence of its last tokens."""

    def __init__(self, max_ngram_size: int = 2, num_pred_tokens: int = 10) -> None:
        """Set how much is matched and guessed.

        Args:
            max_ngram_size: The most trailing tokens to look for. The longest match wins.
            num_pred_tokens: The most tokens in a guess.
        """
        self.max_ngram_size = max_ngram_size
        self.num_pred_tokens = num_pred_tokens

    @staticmethod
    def find_candidate_pred_tokens(input_ids: Ids, max_ngram_size: int, num_pred_tokens: int) -> Ids:
        """What followed the earliest of the longest matches, or an empty array.

        Args:
            input_ids: The text to search, whose end is what is looked for.
            max_ngram_size: The most trailing tokens to look for. The longest match wins.
            num_pred_tokens: The most tokens in a guess.
        """
        ends, _ = longest_matches(input_ids, max_ngram_size)
        start = ends[0] + 1 if len(ends) else len(input_ids)
        return input_ids[start : start + max(num_pred_tokens, 0)]

    def __call__(self, input_ids: Ids, /, **kwargs: Any) -> Ids:
        return self.find_candidate_pred_tokens(input_ids, self.max_ngram_size, self.num_pred_tokens)


class SpeculativeType(enum.IntEnum):
    """The drafters of llama.cpp, with the names and numbers of JamePeng's fork."""

    NONE = 0
    DRAFT_SIMPLE = 1
    DRAFT_EAGLE3 = 2
    DRAFT_MTP = 3
    DRAFT_DFLASH = 4
    DRAFT_DSPARK = 5
    NGRAM_SIMPLE = 6
    NGRAM_MAP_K = 7
    NGRAM_MAP_K4V = 8
    NGRAM_MOD = 9
    NGRAM_CACHE = 10

    @classmethod
    def from_str(cls, spec: str) -> "SpeculativeType":
        """The member that a name stands for.

        Args:
            spec: A name such as "draft-mtp", "mtp" or "ngram-map-k", in any case.
        """
        wanted = spec.strip().lower().replace("_", "-")
        for member in cls:
            name = member.to_str()
            if wanted in (name, name.removeprefix("draft-"), name.replace("-map", "")):
                return member
        raise InvalidArgumentError(f"Unknown spec_type {spec!r}. Use one of: {', '.join(map(cls.to_str, cls))}.")

    def to_str(self) -> str:
        """As `llama-server --spec-type` spells it."""
        return self.name.lower().replace("_", "-")

    def is_none(self) -> bool:
        """Whether it drafts nothing."""
        return self is SpeculativeType.NONE

    def is_draft(self) -> bool:
        """Whether it drafts with weights."""
        return self.name.startswith("DRAFT")

    def is_ngram(self) -> bool:
        """Whether it drafts from the request's own text."""
        return self.name.startswith("NGRAM")

    def is_mtp(self) -> bool:
        """Whether it drafts with prediction heads."""
        return self is SpeculativeType.DRAFT_MTP

    def is_eagle3(self) -> bool:
        """Whether it drafts with an EAGLE-3 model."""
        return self is SpeculativeType.DRAFT_EAGLE3


@dataclass
class SpecConfig:
    """Chooses a drafter for `Llama(speculative=...)`.

    Args:
        spec_type: The drafter, or its name. `DRAFT_DFLASH` and `DRAFT_DSPARK` are not supported.
        draft_n_max: The longest draft of a model or of heads.
        draft_n_min: The shortest draft that they may offer.
        draft_p_split: Has no effect.
        draft_p_min: A draft ends before a token that the drafter gives a lower probability.
        draft_model_path: The GGUF of the small model, of the EAGLE-3 model, or of heads that have a file of their own.
        draft_n_gpu_layers: Its layers to offload. "auto" is all of them if the main model offloads any.
        draft_n_threads: Its threads for one token. None takes the main model's.
        draft_n_threads_batch: Its threads for batches, likewise.
        draft_cpu_moe: Keep the experts of all its layers on the CPU.
        draft_n_cpu_moe: Keep the experts of its first so many layers on the CPU.
        draft_tensor_buft_overrides: Is not supported, and must be empty.
        draft_type_k: The type of its key cache. None takes the main model's.
        draft_type_v: The type of its value cache, likewise.
        draft_devices: Is not supported, and must be empty.
        draft_backend_sampling: Heads pick their candidates on their own device.
        ngram_size_n: Tokens to match, for `NGRAM_SIMPLE` and the two maps.
        ngram_size_m: The longest draft of any n-gram drafter but `NGRAM_MOD`.
        ngram_min_hits: How often `NGRAM_MAP_K4V` must have met a match.
        ngram_max_entries_per_key: Has no effect.
        ngram_mod_n_match: Tokens that `NGRAM_MOD` matches.
        ngram_mod_n_max: Its longest draft.
        ngram_mod_n_min: Its shortest draft.
        lookup_cache_dynamic: Is not supported, and must be None.
        lookup_cache_static: Is not supported, and must be None.
        draft_model_kwargs: Other keywords of `Llama` to load the drafter with, such as `use_mmap` or `main_gpu`.
    """

    spec_type: SpeculativeType | str = SpeculativeType.NONE
    draft_n_max: int = 3
    draft_n_min: int = 0
    draft_p_split: float = 0.1
    draft_p_min: float = 0.0
    draft_model_path: "str | os.PathLike[str] | None" = None
    draft_n_gpu_layers: int | Literal["auto", "all"] = "auto"
    draft_n_threads: int | None = None
    draft_n_threads_batch: int | None = None
    draft_cpu_moe: bool = False
    draft_n_cpu_moe: int = 0
    draft_tensor_buft_overrides: list[Any] | None = None
    draft_type_k: int | str | None = None
    draft_type_v: int | str | None = None
    draft_devices: list[str] = field(default_factory=list)
    draft_backend_sampling: bool = True
    ngram_size_n: int = 12
    ngram_size_m: int = 48
    ngram_min_hits: int = 1
    ngram_max_entries_per_key: int | None = None
    ngram_mod_n_match: int = 24
    ngram_mod_n_max: int = 64
    ngram_mod_n_min: int = 48
    lookup_cache_dynamic: str | None = None
    lookup_cache_static: str | None = None
    draft_model_kwargs: dict[str, Any] = field(default_factory=dict)

    def enabled(self) -> bool:
        """Whether it chooses any drafter."""
        return not self._kind().is_none()

    def max_draft_tokens(self) -> int:
        """The longest draft of the chosen drafter, or 0."""
        kind = self._kind()
        if kind.is_ngram():
            return int(self.ngram_mod_n_max if kind is SpeculativeType.NGRAM_MOD else self.ngram_size_m)
        return int(self.draft_n_max) if kind.is_draft() else 0

    def validate(self) -> None:
        """Raise `InvalidArgumentError` for whatever is wrong and can be told without a model."""
        kind = self._kind()
        if kind.is_none():
            return
        if kind in (SpeculativeType.DRAFT_DFLASH, SpeculativeType.DRAFT_DSPARK):
            raise InvalidArgumentError(f"The spec_type {kind.to_str()} is not supported.")
        for name in ("draft_tensor_buft_overrides", "draft_devices", "lookup_cache_dynamic", "lookup_cache_static"):
            if getattr(self, name):
                raise InvalidArgumentError(f"SpecConfig.{name} is not supported. Leave it out.")
        for least, most in (("draft_n_min", "draft_n_max"), ("ngram_mod_n_min", "ngram_mod_n_max")):
            whole_number(least, getattr(self, least), 0, whole_number(most, getattr(self, most), 1, LONGEST_DRAFT))
        whole_number("ngram_size_m", self.ngram_size_m, 1, LONGEST_DRAFT)
        for name in ("ngram_size_n", "ngram_min_hits", "ngram_mod_n_match"):
            whole_number(name, getattr(self, name), 1, _LONGEST_NGRAM)
        if real_number("draft_p_min", self.draft_p_min, 0) > 1:
            raise InvalidArgumentError(f"draft_p_min must be between 0 and 1, not {self.draft_p_min}.")
        if not isinstance(self.draft_model_kwargs, dict):
            raise ArgumentTypeError("draft_model_kwargs must be a dict of keywords for loading the draft model.")
        if self.draft_model_path is None and kind.is_draft() and not kind.is_mtp():
            raise InvalidArgumentError(f"The spec_type {kind.to_str()} needs a draft_model_path.")
        if self.draft_model_path is not None and kind.is_ngram():
            raise InvalidArgumentError(f"The spec_type {kind.to_str()} uses no model. Leave out draft_model_path.")

    def _kind(self) -> SpeculativeType:
        if isinstance(self.spec_type, str):
            return SpeculativeType.from_str(self.spec_type)
        return SpeculativeType(whole_number("spec_type", self.spec_type, 0, max(SpeculativeType)))
