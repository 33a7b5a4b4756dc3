"""The one multimodal handler. Its methods are the hooks that subclasses in existing programs override."""

from __future__ import annotations

import os
import secrets
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Self

from ... import mtmd_cpp
from ..._engine.prompt import Prompt
from ..._errors import ArgumentTypeError, MediaError, ModelLoadError
from ..._media.bounds import Budget
from ..._media.decode import Hooks, Item, bitmap_of, check_count, check_fit, decoded
from ..._media.sources import read_source
from ..._native.projector import Bitmap, Projector, Text
from ..messages import Message, as_dict, checked_messages
from ..planning import reply
from ..templates.formatter import ChatFormatter
from .parts import fill, find_items, lay_out, mark_media, source_key
from .projectors import Projectors

if TYPE_CHECKING:
    from ...llama import Llama
    from ..handler import Reply

# Downloads wait more than they compute, so even a model on one thread gets a few workers.
_FEWEST_WORKERS = 4


class MultimodalHandler(ABC):
    """Loads a projector at its first call for each model, and frees it when that model closes."""

    # Some subclasses never call __init__, so all state has a default here or is made at first use.
    verbose = True
    use_gpu = True
    image_min_tokens = -1
    image_max_tokens = -1
    chat_template_override: str | None = None
    chat_template_name: str | None = None
    extra_template_arguments: Mapping[str, Any] | None = None
    _mtmd_cpp = mtmd_cpp

    def __init__(
        self,
        clip_model_path: str | os.PathLike[str] | None = None,
        verbose: bool = True,
        use_gpu: bool = True,
        image_min_tokens: int = -1,
        image_max_tokens: int = -1,
        chat_template_override: str | None = None,
        batch_max_tokens: int = 1024,
        extra_template_arguments: Mapping[str, Any] | None = None,
        *,
        mmproj_path: str | os.PathLike[str] | None = None,
        chat_template_name: str | None = None,
    ) -> None:
        """`mmproj_path` is another name for `clip_model_path`. `batch_max_tokens` has no effect."""
        path = clip_model_path if mmproj_path is None else mmproj_path
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise ArgumentTypeError(f"{type(self).__name__} needs the path of a projector as clip_model_path.")
        self.clip_model_path = self.mmproj_path = os.fsdecode(path)
        if not os.path.exists(path):
            raise ModelLoadError(f"Clip model path does not exist: {self.clip_model_path}")
        self.verbose, self.use_gpu = verbose, use_gpu
        self.image_min_tokens, self.image_max_tokens = image_min_tokens, image_max_tokens
        self.chat_template_override, self.chat_template_name = chat_template_override, chat_template_name
        self.extra_template_arguments = as_dict(extra_template_arguments or {}, "extra_template_arguments")

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: bool | Literal["auto"] = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """A handler for the projector in a Hugging Face repository whose name matches the glob `filename`."""
        from ..._hub import download

        return cls(clip_model_path=download(repo_id, filename, local_dir=local_dir, cache_dir=cache_dir), **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OF_THIS_PROCESS}

    @cached_property
    def _exit_stack(self) -> ExitStack:
        return ExitStack()

    @property
    def _projectors(self) -> Projectors:
        if "_projectors" not in vars(self):
            projectors = Projectors()
            if vars(self).setdefault("_projectors", projectors) is projectors:
                weakref.finalize(self, projectors.let_go).atexit = False
        found: Projectors = vars(self)["_projectors"]
        return found

    @property
    def mtmd_ctx(self) -> int | None:
        """The address of the projector for the model served last; None while none is loaded."""
        return self._projectors.address

    @mtmd_ctx.setter
    def mtmd_ctx(self, address: int | None) -> None:
        self._projectors.assign(address)

    def close(self) -> None:
        """Free the projectors now. The next call loads one again."""
        with self._projectors.lock:
            self._exit_stack.close()

    def _begin_turn(self, llama: Llama) -> None:
        self._projectors.begin_turn(llama._engine.model, llama._stack, self._exit_stack)

    def _init_mtmd_context(self, llama_model: Llama) -> None:
        """Leave a projector for this model in `mtmd_ctx`. Runs at the start of every call."""
        load = partial(
            Projector.load,
            llama_model._engine.model,
            self.clip_model_path,
            use_gpu=self.use_gpu,
            n_threads=llama_model.n_threads_batch,
            flash_attn_type=llama_model.context_params.flash_attn_type,
            image_min_tokens=self.image_min_tokens,
            image_max_tokens=self.image_max_tokens,
        )
        with self._projectors.lock:
            self._begin_turn(llama_model)
            self._projectors.load(load, self._exit_stack)

    @staticmethod
    def get_image_urls(messages: Sequence[Any]) -> list[Any]:
        """The source of each picture, in order. If a subclass lists others, its list is all of the media."""
        return [item.source for item in find_items(checked_messages(messages)) if item.kind == "image"]

    def load_image(self, image_url: str) -> bytes:
        return self._load_image(image_url)

    @staticmethod
    def _load_image(image_url: str) -> bytes:
        return read_source(image_url)

    def _create_bitmap_from_bytes(self, image_bytes: bytes) -> int | None:
        """The address of a new `mtmd_bitmap` of a picture or a sound. The caller frees it."""
        return bitmap_of(None, read_source(image_bytes), self._projectors.current(), Budget()).disown()

    @abstractmethod
    def _get_template_messages(self, messages: Sequence[Any], media_marker: str) -> list[Any]: ...

    @abstractmethod
    def _formatter(self, llama: Llama, eos_token: str, bos_token: str) -> ChatFormatter: ...

    def _postprocess_template_text(self, text: str, image_urls: list[str], media_marker: str) -> str:
        for url in image_urls:
            text = text.replace(url, media_marker)
        return text

    def __call__(
        self,
        *,
        llama: Llama,
        messages: Sequence[Any],
        functions: Any = None,
        function_call: Any = None,
        tools: Any = None,
        tool_choice: Any = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: Any = None,
        seed: int | None = None,
        response_format: Any = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.1,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: Any = None,
        grammar: Any = None,
        logit_bias: Any = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        **kwargs: Any,
    ) -> Reply:
        named = {name: value for name, value in locals().items() if name not in ("self", "llama", "messages", "kwargs")}
        given = as_dict(kwargs.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
        options = {**named, **kwargs, "chat_template_kwargs": {**(self.extra_template_arguments or {}), **given}}
        conversation = checked_messages(messages)
        with self._projectors.lock:
            self._begin_turn(llama)
            self._init_mtmd_context(llama)
            projector = self._projectors.borrow(llama._engine.model, llama._stack, self._exit_stack)

        # Nobody can type a marker that is drawn anew for each call, so what users write stays text.
        marker = f"<__media_{secrets.token_hex(8)}__>"
        items, urls = self._media_of(conversation, marker)
        conversation = mark_media(self._get_template_messages(conversation, marker), items, marker)
        # As in llama-cpp-python, templates get no text for control tokens. Tool calls need the end of a turn, though.
        eos_token = _text_of(llama, llama.token_eos(), special=bool(tools or functions))
        render = self._formatter(llama, eos_token, _text_of(llama, llama.token_bos(), special=False))
        encode = partial(self._encode, llama, projector, items, urls, marker)
        result: Reply = reply(llama, conversation, options, render=render, encode=encode)
        return result

    def _media_of(self, messages: list[Message], marker: str) -> tuple[list[Item], list[str]]:
        """The media, and for each what stands for it in the rendered text."""
        items = list(find_items(messages))
        check_count(items)
        listed = list(self.get_image_urls(messages))
        if [*map(source_key, listed)] == [source_key(item.source) for item in items if item.kind == "image"]:
            return items, [marker] * len(items)
        # Only the subclass knows where in the messages its other sources are, so they are found by their text.
        known = {source_key(item.source) for item in items}
        urls = [url if isinstance(url, str) and url and url not in known else marker for url in listed]
        return [Item(None, source) for source in listed], urls

    def _encode(
        self,
        llama: Llama,
        projector: Projector,
        items: list[Item],
        urls: list[str],
        marker: str,
        texts: list[Text],
        _add_special: bool,
    ) -> Prompt:
        texts = [
            Text(self._postprocess_template_text(text.decode(), urls, marker).encode(), special)
            for text, special in texts
        ]
        layout = lay_out(texts, marker.encode(), len(items))
        hooks = Hooks(
            self.load_image if self._overrides("load_image") or self._overrides("_load_image") else None,
            partial(self._adopt_bitmap, llama) if self._overrides("_create_bitmap_from_bytes") else None,
        )
        with decoded(items, projector, hooks, max(llama.n_threads_batch, _FEWEST_WORKERS)) as media:
            pieces = fill(layout, media)
            check_fit(pieces, projector, llama.n_ctx())
            return llama._engine.media_prompt(projector, pieces, True)

    def _overrides(self, hook: str) -> bool:
        """Whether it was replaced: by a subclass, on the instance, or by a patch of this class."""
        found = getattr(self, hook)
        return getattr(found, "__func__", found) is not _STOCK_HOOKS[hook]

    def _adopt_bitmap(self, llama: Llama, data: bytes) -> Bitmap:
        with self._projectors.lock:
            self._begin_turn(llama)
            self._projectors.current()
            if address := self._create_bitmap_from_bytes(data):
                return Bitmap.adopt(address)
        raise MediaError("Failed to create bitmap from image bytes")


_OF_THIS_PROCESS = ("_exit_stack", "_projectors", "_mtmd_cpp")
_STOCK_HOOKS = {
    hook: getattr(MultimodalHandler, hook) for hook in ("load_image", "_load_image", "_create_bitmap_from_bytes")
}


def _text_of(llama: Llama, token: int, *, special: bool) -> str:
    return llama._engine.model.piece(token, special).decode(errors="ignore") if token >= 0 else ""
