"""Chat formatters: what turns messages into the text of a prompt."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..._engine.callbacks import StoppingCriteriaList
from ..._errors import ArgumentTypeError
from ..messages import MEDIA_MARKER, Message, checked_messages, is_text, parts_of, text_of
from . import jinja


@dataclass
class ChatFormatterResponse:
    """A prompt and what ends its reply.

    Args:
        prompt: The text that the model continues.
        stop: Strings that end the reply, beside the caller's.
        stopping_criteria: Functions from `(input_ids, logits)` to whether to stop.
        added_special: The text has its own BOS, so tokenizing adds none.
    """

    prompt: str
    stop: str | list[str] | None = None
    stopping_criteria: StoppingCriteriaList | None = None
    added_special: bool = False


class ChatFormatter(Protocol):
    """Whatever turns a conversation into a prompt."""

    def __call__(self, *, messages: list[Any], **kwargs: Any) -> ChatFormatterResponse:
        """Write the prompt.

        Args:
            messages: The conversation.
            **kwargs: `tools`, `tool_choice`, `functions`, `function_call` and the template's variables.
        """
        ...


@dataclass(frozen=True)
class StopAtTokens:
    """A stopping criterion that ends a completion at one of these tokens.

    Args:
        ids: The tokens.
    """

    ids: Collection[int]

    def __call__(self, tokens: Any, logits: Any) -> bool:
        return tokens[-1] in self.ids


def fit_content(source: str, messages: Sequence[Any]) -> list[Message]:
    """The messages, each with its content in a form that the template `source` prints."""
    fitted = checked_messages(messages)
    for message in fitted:
        role, parts = message["role"], parts_of(message)
        if parts is None:
            if message["content"] is None:
                message["content"] = ""
            if not jinja.prints_content(source, role, parts=False) and jinja.prints_content(source, role, parts=True):
                message["content"] = [{"type": "text", "text": text_of(message)}]
        elif jinja.prints_content(source, role, parts=True) or (role != "user" and not all(map(is_text, parts))):
            message["content"] = [{**p, "type": "text"} if p.get("type") == MEDIA_MARKER else p for p in parts]
        else:
            message["content"] = text_of(message)
    return fitted


class TemplateFormatter(ChatFormatter):
    """Renders a Hugging Face chat template, which is compiled at its first use."""

    strftime_now = staticmethod(jinja.strftime_now)

    def __init__(
        self,
        template: str,
        eos_token: str,
        bos_token: str,
        add_generation_prompt: bool = True,
        stop_token_ids: list[int] | None = None,
    ) -> None:
        """Keep a template and what it needs of the vocabulary.

        Args:
            template: Jinja text.
            eos_token: The text of the token that ends a turn. The template sees it, and it stops the reply.
            bos_token: The text of the token that begins a prompt, for the template.
            add_generation_prompt: Have the template open the assistant's turn, unless a call says otherwise.
            stop_token_ids: Further tokens that end the reply.
        """
        if not isinstance(template, str):
            raise ArgumentTypeError(f"A chat template must be a string of Jinja, not {type(template).__name__}.")
        self.template = template
        self.eos_token = eos_token
        self.bos_token = bos_token
        self.add_generation_prompt = add_generation_prompt
        self.stop_token_ids = None if stop_token_ids is None else set(stop_token_ids)

    @property
    def _renders_its_own_way(self) -> bool:
        """Whether llama.cpp would give another prompt if it rendered `template` in this formatter's place."""
        return False

    def __call__(
        self,
        *,
        messages: list[Any],
        functions: list[Any] | None = None,
        function_call: Any = None,
        tools: list[Any] | None = None,
        tool_choice: Any = None,
        **kwargs: Any,
    ) -> ChatFormatterResponse:
        """Render the template. Each argument is a variable of it.

        Args:
            messages: The conversation. Each content is put into a form that the template prints.
            functions: The older form of `tools`.
            function_call: The older form of `tool_choice`.
            tools: Functions that the model may call.
            tool_choice: Whether it must call one, or which.
            **kwargs: Further variables. They win over the constructor's.
        """
        variables = {
            "eos_token": self.eos_token,
            "bos_token": self.bos_token,
            "add_generation_prompt": self.add_generation_prompt,
            "functions": functions,
            "function_call": function_call,
            "tools": tools,
            "tool_choice": tool_choice,
            "strftime_now": self.strftime_now,
            **kwargs,
        }
        prompt = jinja.render(self.template, messages=fit_content(self.template, messages), **variables)
        ids = self.stop_token_ids
        criteria = None if ids is None else StoppingCriteriaList([StopAtTokens(ids)])
        return ChatFormatterResponse(prompt, [self.eos_token] if self.eos_token else [], criteria, added_special=True)
