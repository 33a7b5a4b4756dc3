"""Many completions in one call, each through the public method, which a program may have wrapped."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from typing import Any

from .._call import Call
from .._core.options import following_seed
from .._errors import ArgumentTypeError, ClosedError, InvalidArgumentError
from .._pool import map_in_order
from .detour import call_method
from .host import Host, begin


def for_each(
    llama: Host,
    method: str,
    items: Iterable[Any],
    options: Mapping[str, Any],
    return_exceptions: bool,
    progress: bool,
    call: Call | None,
) -> list[Any]:
    if isinstance(items, (str, bytes, Mapping)) or not isinstance(items, Iterable):
        raise ArgumentTypeError(f"Pass a list or another iterable of inputs, not one {type(items).__name__}.")
    if options.get("stream"):
        raise InvalidArgumentError("A batch cannot be streamed. Open one stream from each thread or task instead.")
    batch, seed, draws_seeds = begin(llama, call), llama._seed, options.get("seed") is None
    keyword = "prompt" if method == "create_completion" else "messages"

    def requests() -> Iterator[dict[str, Any]]:
        """Seeds are drawn here, in input order, because threads begin in any."""
        nonlocal seed
        for item in items:
            seed = following_seed(seed)
            yield {**options, keyword: item} | ({"seed": seed} if draws_seeds else {})
            # A list still gets a result for each item. Anything else may be endless, or slow to read.
            if batch.cancelled and not isinstance(items, (list, tuple)):
                return

    def attempt(keywords: dict[str, Any], own: Call) -> Any:
        try:
            return call_method(llama, method, own, **keywords)
        except Exception as error:
            if not return_exceptions or isinstance(error, ClosedError):
                raise
            return _without_tracebacks(error)

    with ExitStack() as stack:
        bar = None
        if progress:
            from tqdm.auto import tqdm

            bar = stack.enter_context(tqdm(total=len(items) if isinstance(items, Sized) else None, unit="request"))
        n_parallel = llama._backend.n_parallel
        results = map_in_order(attempt, requests(), batch, n_parallel, on_result=int if bar is None else bar.update)
    if draws_seeds:
        llama.set_seed(seed)
    return results


def _without_tracebacks(error: Exception) -> Exception:
    """A kept exception must not keep its request's pictures, nor this frame's view of the results."""
    link: BaseException | None = error
    while link and link.__traceback__:
        link.__traceback__, link = None, link.__cause__ or link.__context__
    return error
