"""JSON on its way out."""

from typing import Any

from pydantic_core import to_json
from starlette.responses import Response


def encode(value: Any) -> bytes:
    # ASCII, because some clients end a line of a stream at U+2028.
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)
