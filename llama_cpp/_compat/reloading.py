"""Making a `Llama`'s backend: now, and in the same way each time that it wakes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from .._core.local import LocalBackend
from .._native.files import absolute
from .._native.preflight import ProjectorNeeds
from ..llama_speculative import SpecConfig


def load(
    options: Mapping[str, Any], config: SpecConfig | None, draft_model: object, projector: ProjectorNeeds
) -> tuple[LocalBackend, Callable[[], LocalBackend]]:
    """The backend, and what makes another. That one does not depend on the working directory."""
    later = {**options, "progress_callback": None, "model_path": absolute(options["model_path"])}
    for name in ("kv_overrides", "tensor_split"):  # the program may go on to change its own
        later[name] = later[name].copy() if hasattr(later[name], "copy") else later[name]
    later_config = config and replace(config, draft_model_path=absolute(config.draft_model_path))
    draft_path = absolute(draft_model) if isinstance(draft_model, (str, os.PathLike)) else None
    backend = LocalBackend(options, config, draft_model, projector)
    return backend, partial(LocalBackend, later, later_config, draft_path, projector, is_waking=True)
