"""The media of one conversation, and where in its prompt each belongs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..._call import Call
from ..._media.decode import Hooks, Item, Pieces, check_fit, decoded
from ..._native.projector import Projector, Text
from .parts import fill, lay_out


class Media(NamedTuple):
    projector: Projector
    items: list[Item]
    marker: str  # stands for each item in the rendered text, once `rewrite` has seen that
    rewrite: Callable[[str], str]
    hooks: Hooks
    n_threads: int

    @contextmanager
    def decoded_among(self, texts: list[Text], n_ctx: int, call: Call) -> Iterator[Pieces]:
        """The texts with the bitmaps in their places. Those last until the block ends."""
        texts = [Text(self.rewrite(text.decode()).encode(), special) for text, special in texts]
        layout = lay_out(texts, self.marker.encode(), len(self.items))
        with decoded(self.items, self.projector, self.hooks, self.n_threads, n_ctx, call) as media:
            pieces = fill(layout, media)
            check_fit(pieces, self.projector, n_ctx)
            yield pieces
