"""The shapes of requests and responses. They follow OpenAI's protocol."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from typing_extensions import NotRequired, TypedDict

JsonType = None | int | str | bool | list[Any] | dict[str, Any]

# Embeddings


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embedding(TypedDict):
    index: int
    object: str
    embedding: list[float] | list[list[float]]


class CreateEmbeddingResponse(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class RerankResult(TypedDict):
    index: int
    relevance_score: float


# Text completions


class CompletionLogprobs(TypedDict):
    text_offset: list[int]
    token_logprobs: list[float | None]
    tokens: list[str]
    top_logprobs: list[dict[str, float] | None]


class CompletionChoice(TypedDict):
    text: str
    index: int
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "abort"] | None


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class CompletionTimings(TypedDict):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: NotRequired[int]
    draft_n_accepted: NotRequired[int]


class CreateCompletionResponse(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: NotRequired[CompletionUsage]
    timings: NotRequired[CompletionTimings]


class StreamOptions(TypedDict):
    include_usage: NotRequired[bool]


# Tools. The protocol has several names for each of these three shapes.

ChatCompletionFunctionParameters = dict[str, Any]


class _FunctionName(TypedDict):
    name: str


class _FunctionCall(_FunctionName):
    arguments: str


class _FunctionDefinition(_FunctionName):
    description: NotRequired[str]
    parameters: ChatCompletionFunctionParameters


ChatCompletionFunctionCallOption = _FunctionName
ChatCompletionNamedToolChoiceFunction = _FunctionName
ChatCompletionRequestFunctionCallOption = _FunctionName
ChatCompletionMessageToolCallFunction = _FunctionCall
ChatCompletionRequestAssistantMessageFunctionCall = _FunctionCall
ChatCompletionResponseFunctionCall = _FunctionCall
ChatCompletionStreamResponseDeltaFunctionCall = _FunctionCall
ChatCompletionFunction = _FunctionDefinition
ChatCompletionFunctions = _FunctionDefinition
ChatCompletionToolFunction = _FunctionDefinition


class ChatCompletionTool(TypedDict):
    type: Literal["function"]
    function: ChatCompletionToolFunction


class ChatCompletionNamedToolChoice(TypedDict):
    type: Literal["function"]
    function: ChatCompletionNamedToolChoiceFunction


class _AllowedTools(TypedDict):
    mode: Literal["auto", "required"]
    tools: list[ChatCompletionNamedToolChoice]


class _AllowedToolChoice(TypedDict):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class ChatCompletionMessageToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: ChatCompletionMessageToolCallFunction


ChatCompletionMessageToolCalls = list[ChatCompletionMessageToolCall]
ChatCompletionRequestFunctionCall = Literal["none", "auto"] | ChatCompletionRequestFunctionCallOption
ChatCompletionToolChoiceOption = (
    Literal["none", "auto", "required"] | ChatCompletionNamedToolChoice | _AllowedToolChoice
)

# Chat requests


class ChatCompletionRequestJsonSchema(TypedDict):
    name: NotRequired[str]
    description: NotRequired[str]
    schema: NotRequired[JsonType]
    strict: NotRequired[bool | None]


class ChatCompletionRequestResponseFormat(TypedDict):
    type: Literal["text", "json_object", "json_schema"]
    schema: NotRequired[JsonType]
    json_schema: NotRequired[ChatCompletionRequestJsonSchema]


class ChatCompletionRequestMessageContentPartText(TypedDict):
    type: Literal["text"]
    text: str


class ChatCompletionRequestMediaUrl(TypedDict):
    url: str


class ChatCompletionRequestMessageContentPartImageImageUrl(ChatCompletionRequestMediaUrl):
    detail: NotRequired[Literal["auto", "low", "high"]]


class ChatCompletionRequestMessageContentPartImage(TypedDict):
    type: Literal["image_url"]
    image_url: str | ChatCompletionRequestMessageContentPartImageImageUrl


class ChatCompletionRequestInputAudio(TypedDict):
    data: str
    format: NotRequired[Literal["wav", "mp3", "flac"]]


class ChatCompletionRequestMessageContentPartInputAudio(TypedDict):
    type: Literal["input_audio"]
    input_audio: ChatCompletionRequestInputAudio


class ChatCompletionRequestMessageContentPartAudio(TypedDict):
    type: Literal["audio_url"]
    audio_url: str | ChatCompletionRequestMediaUrl


class ChatCompletionRequestMessageContentPartVideo(TypedDict):
    type: Literal["video_url"]
    video_url: str | ChatCompletionRequestMediaUrl


class _ThinkingPart(TypedDict):
    type: Literal["thinking"]
    thinking: str


class _Picture(Protocol):
    """A PIL image. Pillow is slow to import, so its class is not named."""

    def convert(self) -> Any: ...


_Source = str | bytes | os.PathLike[str]


class _ImagePart(TypedDict):
    type: Literal["image"]
    image: _Source | _Picture


class _AudioPart(TypedDict):
    type: Literal["audio"]
    audio: _Source


class _VideoPart(TypedDict):
    type: Literal["video"]
    video: _Source


ChatCompletionRequestMessageContentPart = (
    ChatCompletionRequestMessageContentPartText
    | ChatCompletionRequestMessageContentPartImage
    | ChatCompletionRequestMessageContentPartInputAudio
    | ChatCompletionRequestMessageContentPartAudio
    | ChatCompletionRequestMessageContentPartVideo
    | _ImagePart
    | _AudioPart
    | _VideoPart
    | _ThinkingPart
)
_Content = str | Sequence[ChatCompletionRequestMessageContentPart] | None


class ChatCompletionRequestSystemMessage(TypedDict):
    role: Literal["system"]
    content: _Content


class ChatCompletionRequestUserMessage(TypedDict):
    role: Literal["user"]
    content: _Content


class ChatCompletionRequestAssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: NotRequired[_Content]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[ChatCompletionMessageToolCalls]
    function_call: NotRequired[ChatCompletionRequestAssistantMessageFunctionCall]


class ChatCompletionRequestToolMessage(TypedDict):
    role: Literal["tool"]
    content: _Content
    tool_call_id: str


class ChatCompletionRequestFunctionMessage(TypedDict):
    role: Literal["function"]
    content: str | None
    name: str


class ChatCompletionResponseMessage(TypedDict):
    role: Literal["assistant", "function"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[ChatCompletionMessageToolCalls]
    function_call: NotRequired[ChatCompletionResponseFunctionCall]


ChatCompletionRequestMessage = (
    ChatCompletionRequestSystemMessage
    | ChatCompletionRequestUserMessage
    | ChatCompletionRequestAssistantMessage
    | ChatCompletionRequestToolMessage
    | ChatCompletionRequestFunctionMessage
    | ChatCompletionResponseMessage  # a reply goes back into the history
)

# Chat responses


class ChatCompletionTopLogprobToken(TypedDict):
    token: str
    logprob: float
    bytes: list[int] | None


class ChatCompletionLogprobToken(ChatCompletionTopLogprobToken):
    top_logprobs: list[ChatCompletionTopLogprobToken]


class ChatCompletionLogprobs(TypedDict):
    content: list[ChatCompletionLogprobToken] | None
    refusal: list[ChatCompletionLogprobToken] | None


class ChatCompletionResponseChoice(TypedDict):
    index: int
    message: ChatCompletionResponseMessage
    logprobs: ChatCompletionLogprobs | None
    finish_reason: str | None


class CreateChatCompletionResponse(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatCompletionResponseChoice]
    usage: CompletionUsage
    dropped_messages: NotRequired[int]
    timings: NotRequired[CompletionTimings]


# Chat streams


class ChatCompletionMessageToolCallChunkFunction(TypedDict):
    name: NotRequired[str | None]
    arguments: str


class ChatCompletionMessageToolCallChunk(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: ChatCompletionMessageToolCallChunkFunction


class ChatCompletionStreamResponseDeltaEmpty(TypedDict):
    pass


class ChatCompletionStreamResponseDelta(TypedDict, total=False):
    role: Literal["system", "user", "assistant", "tool"] | None
    content: str | None
    reasoning_content: str | None
    tool_calls: list[ChatCompletionMessageToolCallChunk] | None
    function_call: ChatCompletionStreamResponseDeltaFunctionCall | None


class ChatCompletionStreamResponseChoice(TypedDict):
    index: int
    delta: ChatCompletionStreamResponseDelta
    finish_reason: Literal["stop", "length", "tool_calls", "function_call", "abort"] | None
    logprobs: NotRequired[ChatCompletionLogprobs | None]


class CreateChatCompletionStreamResponse(TypedDict):
    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChatCompletionStreamResponseChoice]
    usage: NotRequired[CompletionUsage]
    dropped_messages: NotRequired[int]
    timings: NotRequired[CompletionTimings]


# Older names

ChatCompletion = CreateChatCompletionResponse
ChatCompletionChoice = ChatCompletionResponseChoice
ChatCompletionChunk = CreateChatCompletionStreamResponse
ChatCompletionChunkChoice = ChatCompletionStreamResponseChoice
ChatCompletionChunkDelta = ChatCompletionStreamResponseDelta
ChatCompletionChunkDeltaEmpty = ChatCompletionStreamResponseDeltaEmpty
ChatCompletionFunctionCall = ChatCompletionResponseFunctionCall
ChatCompletionMessage = ChatCompletionResponseMessage
ChatCompletionResponseFunction = ChatCompletionFunction
ChatCompletionStreamResponse = CreateChatCompletionStreamResponse
Completion = CreateCompletionResponse
CompletionChunk = CreateCompletionResponse
CreateCompletionStreamResponse = CreateCompletionResponse
EmbeddingData = Embedding
