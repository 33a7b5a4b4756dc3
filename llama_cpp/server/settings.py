"""The server's settings. Each is also a flag, an environment variable and a key of the config file."""

from typing import Annotated, Any, Literal

from pydantic import DirectoryPath, Field, StringConstraints, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict
from typing_extensions import Self

from .. import llama_cpp as raw
from .._media.access import is_host_entry
from .._native.process import usable_cores

__all__ = ["ConfigFileSettings", "ModelSettings", "ServerSettings", "Settings"]


class _Settings(BaseSettings):
    model_config = SettingsConfigDict(
        extra="forbid", protected_namespaces=(), use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _empty_is_unset(cls, value: Any, info: ValidationInfo) -> Any:
        # Containers pass empty variables for unset ones. An empty key is refused instead: it must not open the server.
        optional = info.field_name != "api_key" and cls.model_fields[str(info.field_name)].default is None
        return None if optional and value == "" else value


class ModelSettings(_Settings):
    """How one model is loaded."""

    model: str
    """Path of the GGUF file; with hf_model_repo_id, a pattern for its name."""
    model_alias: str | None = None
    """What requests call the model. By default its path."""
    hf_model_repo_id: str | None = None
    """Take the model and its projector from this repository on the Hugging Face Hub."""
    mmproj_path: str | None = None
    """The projector that lets the model see or hear."""
    clip_model_path: str | None = None
    """The older name of mmproj_path."""
    image_min_tokens: int | None = None
    """Fewest tokens for a picture, where the projector lets that vary."""
    image_max_tokens: int | None = None
    """Most tokens for a picture, where the projector lets that vary."""
    lora_path: str | None = None
    """A LoRA adapter to apply."""
    lora_base: str | None = None
    """Has no effect."""
    kv_overrides: list[str] | None = None
    """Metadata to replace, each as key=type:value with a type of bool, int, float or str."""
    vocab_only: bool = False
    """Load no weights, and only tokenize."""
    embedding: bool = False
    """Serve /v1/embeddings or, with a reranker, /v1/rerank."""
    pooling_type: int = raw.LLAMA_POOLING_TYPE_UNSPECIFIED
    """-1 the model's own, 1 mean, 2 first token, 3 last token, 4 rank."""

    n_gpu_layers: Annotated[int, Field(ge=-1)] | Literal["auto", "all"] = 0
    """Layers to offload: a count, -1 or all, or auto for as many as fit."""
    split_mode: int = raw.LLAMA_SPLIT_MODE_LAYER
    """Across GPUs: 0 do not split, 1 by layer, 2 by row."""
    main_gpu: int = Field(default=0, ge=0)
    """The GPU for a model that is not split."""
    tensor_split: list[float] | None = None
    """Each GPU's share of the model."""
    rpc_servers: str | None = None
    """Workers to offload to, as host:port,host:port."""
    use_mmap: bool = raw.llama_supports_mmap()
    """Map the file instead of reading it."""
    use_mlock: bool = raw.llama_supports_mlock()
    """Keep the weights from being paged out."""
    numa: bool | int = False
    """True, or the number of a NUMA strategy."""
    n_threads: int = Field(default=usable_cores(), ge=-1)
    """Threads that generate. The default, and -1, is the physical cores that the process may use."""
    n_threads_batch: int = Field(default=usable_cores(), ge=-1)
    """Threads that read prompts and run batches, likewise."""

    n_parallel: int = Field(default=4, ge=1)
    """Requests that run at once. With cache it is 1."""
    n_ctx: int = Field(default=2048, ge=0)
    """Tokens of context, which running requests share. 0 is the model's trained length."""
    n_batch: int = Field(default=512, ge=1)
    """Most tokens in one step."""
    n_ubatch: int = Field(default=512, ge=1)
    """Most tokens in one pass through the model."""
    flash_attn: bool | None = None
    """Force flash attention on or off. By default it is used where the device supports it."""
    offload_kqv: bool = True
    """Keep the KV cache on the GPU."""
    type_k: int | str | None = Field(default=None, union_mode="left_to_right")
    """Type of the key cache, as a ggml number or a name such as q8_0."""
    type_v: int | str | None = Field(default=None, union_mode="left_to_right")
    """Type of the value cache, likewise."""
    logits_all: bool = False
    """Keep the logits of every token. No route needs them."""
    mul_mat_q: bool = True
    """Has no effect."""
    rope_scaling_type: int = raw.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED
    """-1 the model's own, 0 none, 1 linear, 2 YaRN, 3 LongRoPE."""
    rope_freq_base: float = 0.0
    """0 is the model's own."""
    rope_freq_scale: float = 0.0
    """0 is the model's own."""
    yarn_ext_factor: float = -1.0
    """YaRN's extrapolation mix. Negative is the model's own."""
    yarn_attn_factor: float = 1.0
    """YaRN's magnitude scale."""
    yarn_beta_fast: float = 32.0
    """YaRN's low correction dimension."""
    yarn_beta_slow: float = 1.0
    """YaRN's high correction dimension."""
    yarn_orig_ctx: int = 0
    """The context that YaRN scales from. 0 is the model's own."""

    seed: int = raw.LLAMA_DEFAULT_SEED
    """Where requests without a seed start. The default, and -1, is random."""
    last_n_tokens_size: int = Field(default=64, ge=0)
    """How far back the penalties look."""
    draft_model: str | None = None
    """Speculative decoding: prompt-lookup-decoding, or the path of a small .gguf model."""
    draft_model_num_pred_tokens: int = 10
    """Most tokens in a draft from prompt lookup."""
    spec_type: str | None = None
    """A drafter of llama.cpp, such as draft-mtp, draft-eagle3 or ngram-map-k. draft_model is then its file."""
    spec_draft_n_max: int = 3
    """Most tokens in a draft from the heads or the model of spec_type."""
    n_rs_seq: int = Field(default=0, ge=0)
    """Drafted tokens that a recurrent model can take back without a checkpoint."""
    jump_forward: bool | None = None
    """Draft the text that a grammar forces. The default is on, unless flash_attn is false."""
    isolated: bool = False
    """Run the model in a process of its own, whose death the server survives."""
    cache: bool = False
    """Store the state after each request. Shared prefixes are reused without this too."""
    cache_type: Literal["ram", "disk"] = "ram"
    """Where states are stored: ram or disk."""
    cache_size: int = 2 << 30
    """Most bytes of stored states."""

    chat_format: str | None = None
    """A named chat format or multimodal handler, in place of the model's template."""
    chat_template: str | None = None
    """Jinja text, in place of the model's template."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the template, as a JSON object."""
    overflow: Literal["error", "drop_oldest"] = "error"
    """With drop_oldest, a chat that outgrows the context loses its oldest turns. A request may choose otherwise."""
    reasoning_format: Literal["auto", "none"] = "none"
    """With auto, thoughts come as reasoning_content. A request may choose otherwise."""
    hf_tokenizer_config_path: str | None = None
    """The tokenizer_config.json for the chat format hf-tokenizer-config."""
    hf_pretrained_model_name_or_path: str | None = None
    """A transformers tokenizer to use, whose template is the chat format hf-autotokenizer."""
    verbose: bool = True
    """Log what llama.cpp does."""

    @field_validator("n_threads", "n_threads_batch")
    @classmethod
    def _count_threads(cls, count: int) -> int:
        return count if count > 0 else usable_cores()

    @model_validator(mode="after")
    def _cache_has_one_sequence(self) -> Self:
        if self.cache and self.n_parallel > 1:
            if "n_parallel" in self.model_fields_set:
                raise ValueError("cache works only with n_parallel 1. Leave out one of the two")
            self.n_parallel = 1
        return self


class ServerSettings(_Settings):
    """Where the server listens, and what it allows its clients."""

    host: str = "localhost"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on."""
    ssl_keyfile: str | None = None
    """The private key for TLS."""
    ssl_certfile: str | None = None
    """The certificate for TLS."""
    root_path: str = ""
    """The prefix under which a reverse proxy shows the server."""
    api_key: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    """What every route but /health then demands, as a bearer token or as x-api-key."""
    interrupt_requests: bool = False
    """Let a new completion end the streams that are running."""
    disable_ping_events: bool = False
    """Send no keep-alive comments in streams."""
    max_loaded_models: int = Field(default=1, ge=1)
    """Models that may be in memory at once. The least recently used makes room for another."""
    idle_timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Seconds without a request after which a model sleeps, and gives its memory back. By default it stays."""
    strict_model_names: bool = False
    """Answer 404 to a name that matches no model. By default it means the first."""
    max_queue: int = Field(default=64, ge=0)
    """Requests that may wait for their turn. More get 429."""
    max_body_bytes: int = Field(default=32 * 2**20, ge=1)
    """The largest request body. A larger one gets 413."""
    max_inputs: int = Field(default=2048, ge=1)
    """Most texts to embed, rerank or complete in one request."""
    response_store_bytes: int = Field(default=256 * 2**20, ge=0)
    """Memory for the responses that clients may fetch or continue. The oldest make room, and 0 keeps none."""
    response_store_seconds: float = Field(default=24 * 3600.0, gt=0, allow_inf_nan=False)
    """How long such a response is kept."""
    client_timeout: float = Field(default=60.0, gt=0, allow_inf_nan=False)
    """Seconds that a client may stall while sending a body or reading a stream."""
    drain_timeout: int = Field(default=120, ge=0)
    """Seconds that requests get to finish after SIGTERM."""
    media_root: DirectoryPath | None = None
    """A folder whose files requests may name as media. By default they may name none."""
    media_hosts: Annotated[list[str], NoDecode] = []
    """Names, addresses or networks that media may be fetched from besides public ones, or * for all."""

    @field_validator("media_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, hosts: Any) -> Any:
        entries = [hosts] if isinstance(hosts, str) else hosts
        if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
            return " ".join(entries).replace(",", " ").split()
        return hosts

    @field_validator("media_hosts")
    @classmethod
    def _check_hosts(cls, hosts: list[str]) -> list[str]:
        if wrong := [entry for entry in hosts if not is_host_entry(entry)]:
            raise ValueError(f"{wrong[0]!r} is no name, address or network. Leave out schemes, ports and wildcards")
        return hosts


class Settings(ServerSettings, ModelSettings):
    """A server with one model."""


class ConfigFileSettings(ServerSettings):
    """A server with any number of models."""

    # Not decoded, because a variable called MODELS tends to name a folder.
    models: Annotated[list[ModelSettings], NoDecode] = []
    """The first is loaded at the start, and answers requests that name no model."""
