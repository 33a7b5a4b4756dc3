"""/v1/audio/transcriptions: a chat of one turn that asks for the words of a sound."""

import base64
from typing import Literal

from pydantic import Field, field_validator

from .._call import Call
from .._compat.multimodal.handler import MultimodalHandler
from ._apis import Json
from ._failures import Failure
from ._queue import Loaded
from ._work import chat
from .types import CreateChatCompletionRequest, _Request

_INSTRUCTION = "Transcribe audio to text"  # as llama-server asks
# Qwen3-ASR names the language, and then writes this before the words.
_WORDS_FOLLOW = "<asr_text>"


class TranscriptionRequest(_Request):
    file: bytes = Field(strict=True, json_schema_extra={"format": "binary"})
    """WAV, MP3 or FLAC."""
    prompt: str = ""
    """What the model is asked, in place of the plain request for a transcript."""
    language: str = ""
    temperature: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    max_tokens: int | None = Field(default=None, ge=1)
    response_format: Literal["json", "text"] = "json"
    stream: bool = False
    """Must be false."""

    @field_validator("stream")
    @classmethod
    def _not_streamed(cls, stream: bool) -> bool:
        if stream:
            raise ValueError("a transcript cannot be streamed")
        return stream


def transcribe(body: TranscriptionRequest, loaded: Loaded, call: Call) -> Json:
    handler = loaded.llama.chat_handler
    if not (isinstance(handler, MultimodalHandler) and handler._projectors.current().hears):
        advice = "This model cannot hear. Load one that does, with its mmproj_path."
        raise Failure(400, advice, "model_not_supported", param="model")
    question = (body.prompt or _INSTRUCTION) + (f" (language: {body.language})" if body.language else "")
    sound = {"type": "audio_url", "audio_url": f"data:;base64,{base64.b64encode(body.file).decode()}"}
    request = CreateChatCompletionRequest(
        messages=[{"role": "user", "content": [{"type": "text", "text": question}, sound]}],
        temperature=body.temperature,
        max_tokens=body.max_tokens,
        repeat_penalty=1.0,  # speech repeats its words
        reasoning_format="auto",
    )
    reply = chat(request, loaded, call)
    (choice,), usage = reply["choices"], reply["usage"]
    # The answer has no field that could say so.
    if choice["finish_reason"] == "length" and usage["completion_tokens"] != body.max_tokens:
        message = "The transcript does not fit the context. Send a shorter sound, or raise the model's n_ctx."
        raise Failure(400, message, "context_length_exceeded", param="file")
    return {
        "text": (choice["message"]["content"] or "").split(_WORDS_FOLLOW, 1)[-1],
        "usage": {
            "type": "tokens",
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
            "input_tokens_details": {"cached_tokens": usage["prompt_tokens_details"]["cached_tokens"]},
        },
    }
