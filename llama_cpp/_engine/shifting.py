"""Context shifting: which tokens go when a text outgrows the context."""

from .prompt import MediaSpan


def cells_to_drop(n_past: int, n_excess: int, n_keep: int, spans: list[MediaSpan]) -> range:
    """The older half of what follows the first `n_keep` cells, and at least `n_excess`.

    What comes after the gap is evaluated again, which media cannot be. So the gap grows to the end of the last media.
    """
    start = min(n_keep, n_past - n_excess)
    stop = start + max(n_excess, (n_past - start) // 2)
    behind = [span for span in spans if start < span.end <= n_past]
    return range(min([start, *(span.start for span in behind)]), max([stop, *(span.end for span in behind)]))
