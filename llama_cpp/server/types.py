"""The bodies of requests. `model_dump()` gives the keywords of `Llama`, beside llama-cpp-python's own few fields."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    create_model,
    field_validator,
    model_validator,
)

from .._native.sampling_options import FurtherSampling

__all__ = [
    "CreateChatCompletionRequest",
    "CreateCompletionRequest",
    "CreateEmbeddingRequest",
    "DetokenizeInputRequest",
    "RerankRequest",
    "TokenizeInputRequest",
]

_Item = TypeVar("_Item")
# A long list of wrong items gives one error, not one for each.
_List = Annotated[list[_Item], Field(fail_fast=True)]
# Messages, tools and schemas stay as they were sent: `Llama` checks them, and templates read keys that no type lists.
_Object = dict[str, Any]
_Input = str | _List[str] | _List[StrictInt] | _List[_List[StrictInt]]
_LogprobCount = Annotated[int, Field(ge=0)]


def _no_template(variables: _Object) -> _Object:
    # A transformers tokenizer would run it.
    if "chat_template" in variables:
        raise ValueError("a request cannot bring a chat_template of its own")
    return variables


_Variables = Annotated[_Object, AfterValidator(_no_template)]


def _example(**body: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


class _Request(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    # Bounded, because every chunk of a stream repeats it.
    model: str | None = Field(default=None, max_length=4096)
    """An alias from /v1/models. Any other name means the first model, unless the server has strict_model_names."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None or name == "max_tokens"}


_FIELDS: dict[str, Any] = {name: (kind, None) for name, kind in get_type_hints(FurtherSampling).items()}
_FurtherSampling = create_model("_FurtherSampling", **_FIELDS)


class _Sampling(_Request, _FurtherSampling):  # type: ignore[misc, valid-type]
    seed: int | None = None
    temperature: float = 0.8
    top_k: int = Field(default=40, ge=0)
    top_p: float = Field(default=0.95, ge=0, le=1)
    min_p: float = Field(default=0.05, ge=0, le=1)
    typical_p: float = 1.0
    repeat_penalty: float = Field(default=1.1, ge=0)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    mirostat_mode: int = Field(default=0, ge=0, le=2)
    mirostat_tau: float = Field(default=5.0, ge=0, le=10)
    mirostat_eta: float = Field(default=0.1, ge=0.001, le=1)
    dry_seq_breakers: _List[str] | None = None
    reasoning_end: str | _List[str] | None = None
    lora: str | _List[str] | dict[str, float] | None = None
    """The adapter of lora_path is called default; an empty list turns it off."""


class _Generation(_Sampling):
    stream: bool = False
    stream_options: _Object | None = None
    """With include_usage, a last chunk has the token counts."""
    timings: bool | None = None
    """Adds llama-server's timings to the reply, or to the chunk that ends it."""
    n: int | None = 1
    """How many answers to give."""
    max_completion_tokens: int | None = None
    """Wins over max_tokens."""
    min_tokens: int = Field(default=0, ge=0)
    """The model may not end its answer before this many tokens."""
    stop: str | _List[str] | None = None
    grammar: str | None = None
    """GBNF that the answer must follow."""
    logit_bias: dict[str, float] | None = None
    logit_bias_type: Literal["input_ids", "tokens"] | None = None
    """With tokens, the keys of logit_bias are text and not ids."""
    user: str | None = None
    """Has no effect."""


class _AgentRequest(_Sampling):
    """What the bodies of /v1/responses and /v1/messages take besides their own fields."""

    # Fields whose feature we lack, with advice. To ignore one would change the answer, or the way that it comes.
    lacking: ClassVar[dict[str, str]] = {}

    repeat_penalty: float = Field(default=1.0, ge=0)
    chat_template_kwargs: _Variables | None = None
    literal_special_tokens: bool | None = None
    overflow: Literal["error", "drop_oldest"] | None = None


class CreateCompletionRequest(_Generation):
    model_config = _example(prompt="The capital of Japan is", max_tokens=8)

    prompt: _Input = ""
    """A text or a list of token ids, or a list of either. Each has n choices."""
    suffix: str | None = None
    """What follows the answer, for models that fill in the middle."""
    max_tokens: int | None = Field(default=16, ge=0)
    """With null or 0, the answer may fill the context. 0 with echo and logprobs only scores the prompt."""
    echo: bool = False
    logprobs: _LogprobCount | None = None
    best_of: int | None = 1
    """Has no effect."""


class CreateChatCompletionRequest(_Generation):
    model_config = _example(messages=[{"role": "user", "content": "Name three rivers."}], max_tokens=64)

    messages: _List[_Object] = []
    max_tokens: int | None = None
    logprobs: bool | None = False
    top_logprobs: _LogprobCount | None = None
    response_format: _Object | None = None
    tools: _List[_Object] | None = None
    tool_choice: str | _Object | None = None
    parallel_tool_calls: bool | None = None
    functions: _List[_Object] | None = None
    function_call: str | _Object | None = None
    chat_template_kwargs: _Variables | None = None
    reasoning_format: str | None = None
    """With auto, thoughts come as reasoning_content; with none, they stay in content."""
    reasoning_effort: str | None = Field(default=None, exclude=True)
    """Given to the template, as the variable of that name."""
    assistant_prefill: bool | None = None
    add_generation_prompt: bool | None = None
    overflow: Literal["error", "drop_oldest"] | None = None
    """With drop_oldest, a chat that outgrows the context loses its oldest turns."""
    literal_special_tokens: bool | None = None


class CreateEmbeddingRequest(_Request):
    model_config = _example(input=["A first text.", "A second one."])

    input: _Input
    """A text or a list of token ids, or a list of either."""
    user: str | None = None
    """Has no effect."""
    encoding_format: Literal["float", "base64"] = Field(default="float", exclude=True)
    dimensions: int | None = Field(default=None, ge=1, exclude=True)
    """Keep this many numbers of each vector, scaled to length 1."""


class RerankRequest(_Request):
    model_config = _example(query="What do pandas eat?", documents=["Oslo is a city.", "Pandas live on bamboo."])

    query: str
    documents: _List[str]
    """Each may also be an object with a text."""
    top_n: int | None = Field(default=None, ge=0)
    return_documents: bool = False

    @field_validator("documents", mode="before")
    @classmethod
    def _texts(cls, documents: Any) -> Any:
        if not isinstance(documents, list):
            return documents
        return [document.get("text") if isinstance(document, dict) else document for document in documents]


class TokenizeInputRequest(_Request):
    model_config = _example(input="Count me.")

    input: str


class DetokenizeInputRequest(_Request):
    model_config = _example(tokens=[72, 105])

    tokens: _List[int]
