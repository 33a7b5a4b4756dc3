"""Reads and decodes the media of one request, and frees it in one place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, cast

from .._call import Call
from .._errors import ContextLengthError, MediaError
from .._limits import limits
from .._native.media import audio_seconds, cells_without_sound
from .._native.projector import Bitmap, Projector, Text
from .._pool import map_in_order
from .audio import decode_audio
from .bounds import Budget, exceeded
from .sources import describe, read_source

Kind = Literal["image", "audio", "video"]
Pieces = list[Bitmap | Text]

_FEW_PICTURES = 8
_MOST_WORKERS = 8  # each holds a picture at full size


class Item(NamedTuple):
    kind: Kind | None  # None: a picture or a sound, as its content shows
    source: Any


class Hooks(NamedTuple):
    """A subclass's own ways to read a picture's URL and to make its bitmap."""

    read: Callable[[str], bytes] | None = None
    make_bitmap: Callable[[bytes], Bitmap] | None = None


def check_count(items: Sequence[Item]) -> None:
    if len(items) > limits.media_per_request:
        raise exceeded(f"The number of media parts, {len(items)},", "media_per_request")


def check_fit(pieces: Pieces, projector: Projector, n_ctx: int) -> None:
    """Refuse many pictures before they are preprocessed, which can take 50 MB for each, however small."""
    # mtmd's own tokenizing cannot be stopped, so it gets no more text than fits.
    texts = [piece for piece in pieces if isinstance(piece, Text)]
    if sum(len(text) for text, _ in texts) > n_ctx:
        tokens = sum(len(projector.model.tokenize(text, False, special)) for text, special in texts)
        if tokens > n_ctx:
            raise ContextLengthError(f"Prompt exceeds n_ctx: {tokens} > {n_ctx}, in its text alone.")._with(
                n_tokens=tokens, n_ctx=n_ctx
            )
    count = sum(isinstance(piece, Bitmap) for piece in pieces)
    if count > _FEW_PICTURES and (cells := cells_without_sound(projector, pieces)) > n_ctx:
        raise ContextLengthError(
            f"Prompt exceeds n_ctx: {cells} > {n_ctx}, with {count} pictures or frames. "
            "Send fewer, or load the model with a larger n_ctx."
        )._with(n_tokens=cells, n_ctx=n_ctx)


@contextmanager
def decoded(
    items: Sequence[Item], projector: Projector, hooks: Hooks, workers: int, n_ctx: int, call: Call
) -> Iterator[list[Pieces]]:
    """For each item, what stands in its place in the prompt. The bitmaps last until the block ends."""
    made: list[Pieces] = [[] for _ in items]
    budget, cells, workers = Budget(), [], min(workers, _MOST_WORKERS)

    def may_scale(n_cells: int) -> bool:
        """Past the context, `check_fit` is going to refuse them all."""
        cells.append(n_cells)
        return len(items) <= _FEW_PICTURES or sum(cells) <= n_ctx

    def job(index: int, own: Call) -> None:
        own.raise_if_cancelled()
        kind, source = items[index]
        try:
            _decode(items[index], projector, hooks, budget, made[index].append, own)
            # So that no more pictures are held at full size than are being decoded.
            if len(items) > workers and kind != "video" and not hooks.make_bitmap:
                projector.shrink(cast(Bitmap, made[index][0]), may_scale)
        except MediaError as error:
            name = f"{(kind or 'media').capitalize()} {index + 1} of {len(items)} ({describe(source, call.access)})"
            raise type(error)(f"{name}: {error}") from error.__cause__

    try:
        # Hooks were written for one thread, and for being called in order.
        map_in_order(job, range(len(items)), call, 1 if any(hooks) else min(workers, len(items)), earliest_error=True)
        yield made
    finally:
        for pieces in made:
            for piece in pieces:
                if isinstance(piece, Bitmap):
                    piece.close()


def _decode(
    item: Item, projector: Projector, hooks: Hooks, budget: Budget, keep: Callable[[Any], None], call: Call
) -> None:
    from PIL import Image

    from .image import decode_image

    kind, source = item
    if kind not in ("image", None):
        hooks = Hooks()
    if not hooks.make_bitmap:
        _check_support(kind, projector)
    if hooks.read and isinstance(source, str):
        source = hooks.read(source)
    if kind in ("image", None) and isinstance(source, Image.Image):
        keep(decode_image(source, budget))
    elif kind == "video":
        from .video import decode_video

        decode_video(read_source(source, call), projector, budget, keep, call)
    elif hooks.make_bitmap:
        keep(hooks.make_bitmap(read_source(source, call)))
    else:
        keep(bitmap_of(kind, read_source(source, call), projector, budget))


def bitmap_of(kind: Kind | None, data: bytes, projector: Projector, budget: Budget) -> Bitmap:
    from .image import decode_image

    # llama-cpp-python has no audio parts, so its users send sound as a picture's URL.
    is_sound = kind == "audio" or audio_seconds(data) is not None
    _check_support("audio" if is_sound else "image", projector)
    return decode_audio(data, projector, budget) if is_sound else decode_image(data, budget)


def _check_support(kind: Kind | None, projector: Projector) -> None:
    if kind is not None and not (projector.hears if kind == "audio" else projector.sees):
        raise MediaError(f"this model's projector does not take {kind} input; load one that does")
