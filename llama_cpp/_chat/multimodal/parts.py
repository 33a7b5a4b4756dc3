"""Finds the media among the parts of messages, and puts it back among the parts of the prompt."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from ... import mtmd_cpp
from ..._errors import ChatTemplateError, MediaError
from ..._media.decode import Item, Pieces
from ..._native.projector import Text
from ..messages import MEDIA_KEYS, Message, parts_of


def _keys(part: Any) -> list[str]:
    """The keys under which a part holds media. Rows of a data set carry unused ones as None."""
    if not isinstance(part, Mapping) or part.get("type") == "text":
        return []
    return [key for key in MEDIA_KEYS if part.get(key) is not None]


def is_media(part: Any) -> bool:
    return bool(_keys(part))


def item_of(part: Any) -> Item | None:
    keys = _keys(part)
    if not keys:
        # A bare {"type": "image"} is a template's own business.
        if isinstance(part, Mapping) and (name := str(part.get("type"))) in MEDIA_KEYS and name != MEDIA_KEYS[name]:
            raise MediaError(f'A part of type "{name}" needs its source under the key "{name}".')
        return None
    if len({MEDIA_KEYS[key] for key in keys}) > 1:
        raise MediaError(f"One part holds both {keys[0]} and {keys[-1]}; give each a part of its own.")
    source = part[keys[0]]
    if isinstance(source, Mapping):
        if source.get("url") is not None:
            source = source["url"]
        elif (source := source.get("data")) is None:
            raise MediaError(f'"{keys[0]}" needs a "url", or base64 "data".')
        elif isinstance(source, str) and not source.startswith("data:"):
            source = f"data:;base64,{source}"
    return Item(MEDIA_KEYS[keys[0]], source)


def find_items(messages: Sequence[Message]) -> Iterator[Item]:
    for message in messages:
        yield from filter(None, map(item_of, parts_of(message) or ()))


def map_parts(message: Message, convert: Callable[[Any], Any]) -> Message:
    parts = parts_of(message) if "content" in message else None
    return {**message, "content": [convert(part) for part in parts]} if parts else dict(message)


def source_key(source: Any) -> Hashable:
    return source if isinstance(source, str) else id(source)


def mark_media(messages: Sequence[Message], items: Sequence[Item], marker: str) -> list[Message]:
    """Copies in which each part that still holds one of `items` is a picture whose URL is the marker."""
    wanted = {source_key(item.source) for item in items}

    def mark(part: Any) -> Any:
        item = item_of(part)
        if item is None or source_key(item.source) not in wanted:
            return part
        url = part.get("image_url")
        if isinstance(url, str):
            return {**part, "type": "image_url", "image_url": marker}
        return {"type": "image_url", "image_url": {**(url if isinstance(url, Mapping) else {}), "url": marker}}

    return [map_parts(message, mark) for message in messages]


def lay_out(texts: Sequence[Text], marker: bytes, count: int) -> list[Text | None]:
    """The texts cut at their markers, with None for each of the `count` media."""
    if sum(text.text.count(marker) for text in texts) < count:
        # A subclass or a template writes mtmd's own marker, and not the one that it was given.
        stock = mtmd_cpp.mtmd_default_marker() or marker
        texts = [Text(text.text.replace(stock, marker), text.special) for text in texts]
    layout: list[Text | None] = []
    for text in texts:
        for index, piece in enumerate(text.text.split(marker)):
            if index:
                layout.append(None)
            if piece:
                layout.append(Text(piece, text.special))
    if (places := layout.count(None)) != count:
        raise ChatTemplateError(
            f"The messages hold {count} media parts, but the prompt has places for {places}. "
            "The chat template may leave out some roles: put media in user messages."
        )
    return layout


def fill(layout: Sequence[Text | None], media: Sequence[Pieces]) -> Pieces:
    remaining = iter(media)
    return [piece for entry in layout for piece in (next(remaining) if entry is None else [entry])]
