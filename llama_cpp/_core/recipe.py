"""All that a backend is made from."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .._native.files import absolute
from .._native.preflight import ProjectorNeeds
from ..llama_speculative import SpecConfig

# No backend reads these, and they may hold any object of the program's.
_NOT_FOR_BACKENDS = (
    *("chat_format", "chat_handler", "chat_handler_kwargs", "chat_template", "chat_template_kwargs", "tokenizer"),
    *("draft_model", "mmproj_path", "progress_callback", "speculative"),
)


class Recipe(NamedTuple):
    options: Mapping[str, Any]  # the keywords of `Llama`
    config: SpecConfig | None
    draft_model: object
    projector: ProjectorNeeds

    def pinned(self) -> "Recipe":
        """For later, or for another process: free of the working directory and of the program's objects."""
        options = {**self.options, **dict.fromkeys(_NOT_FOR_BACKENDS)}
        for name in ("model_path", "lora_path"):
            options[name] = absolute(options[name])
        for name in ("kv_overrides", "tensor_split", "rpc_servers"):
            options[name] = options[name].copy() if hasattr(options[name], "copy") else options[name]
        config = self.config and replace(self.config, draft_model_path=absolute(self.config.draft_model_path))
        draft_path = absolute(self.draft_model) if isinstance(self.draft_model, (str, os.PathLike)) else None
        return Recipe(options, config, draft_path, self.projector)
