"""Context shifting: which tokens go when a text outgrows the context."""

from .._errors import ContextFullError
from .prompt import MediaSpan


def cells_to_drop(n_past: int, n_excess: int, n_keep: int, spans: list[MediaSpan]) -> range:
    """The older half of what follows the first `n_keep` cells, and at least `n_excess`.

    What comes after the gap is evaluated again, which media cannot be. So the gap grows to the end of the last media.
    """
    if n_keep + n_excess > n_past:
        raise ContextFullError(
            f"The new tokens do not fit the context window beside the first {n_keep}, which n_keep protects. "
            "Lower n_keep, call reset(), or raise n_ctx."
        )
    stop = n_keep + max(n_excess, (n_past - n_keep) // 2)
    behind = [span for span in spans if n_keep < span.end <= n_past]
    return range(min([n_keep, *(span.start for span in behind)]), max([stop, *(span.end for span in behind)]))
