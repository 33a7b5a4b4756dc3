"""An answer as an object of a Python type."""

from collections.abc import Mapping
from typing import Any

from .._errors import CancelledError, IncompleteReplyError, InvalidArgumentError
from .annotations import described


class TypedAnswer:
    def __init__(self, annotation: Any, options: Mapping[str, Any]) -> None:
        refuse_options(
            "parse", options, "response_format", "grammar", "tools", "functions", "assistant_prefill", "stop"
        )
        self._adapter, schema = described(annotation, repr(annotation))
        self.options = {**options, "response_format": {"type": "json_object", "schema": schema}}
        if options.get("reasoning_budget") not in (None, -1):  # the model may think first
            self.options["reasoning_format"] = "auto"

    def read(self, response: dict[str, Any]) -> Any:
        message, is_cut = only_choice(response)
        text = message["content"] or ""
        if is_cut:  # even if it parses: 12 may be the start of 1234
            advice = "The answer was cut short by max_tokens or the end of the context. Raise max_tokens or n_ctx."
            raise IncompleteReplyError(advice)._with(text=text)
        return self._adapter.validate_json(text)


def refuse_options(method: str, options: Mapping[str, Any], *names: str) -> None:
    for name in ("stream", "n", *names):
        if options.get(name) and (name, options[name]) != ("n", 1):
            raise InvalidArgumentError(f"{method} does not take {name}. Use create_chat_completion for that.")


def only_choice(response: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The message, and whether it ran out of tokens."""
    (choice,) = response["choices"]
    if choice["finish_reason"] == "abort":
        raise CancelledError("The request was cancelled.")
    return choice["message"], choice["finish_reason"] == "length"
