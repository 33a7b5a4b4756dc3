"""Making a `Llama`'s backend: now, and in the same way each time that it wakes."""

from collections.abc import Callable
from functools import partial

from .._core import footprint
from .._core.backend import Backend
from .._core.local import LocalBackend
from .._core.recipe import Recipe
from .._native.projector import ProjectorFile


def load(recipe: Recipe) -> tuple[Backend, Callable[[], Backend]]:
    """The backend, and what makes another."""
    kind: Callable[[Recipe, bool], Backend] = LocalBackend
    if recipe.options["isolated"]:
        from .._worker.backend import WorkerBackend

        kind = WorkerBackend
    later = recipe.pinned()
    return kind(recipe, False), partial(kind, later, True)


def estimate(recipe: Recipe, projector: ProjectorFile | None) -> footprint.MemoryUsage:
    if recipe.options["isolated"]:
        from .._worker import backend

        return backend.estimate(recipe, projector)
    return footprint.estimate(recipe.options, recipe.config, recipe.draft_model, projector)
