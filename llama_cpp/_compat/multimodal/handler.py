"""The one multimodal handler. Its methods are the hooks that subclasses in existing programs override."""

from __future__ import annotations

import os
import secrets
import weakref
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from typing_extensions import Self

from ... import mtmd_cpp
from ..._chat.messages import Message, as_dict, checked_messages
from ..._chat.multimodal.media import Media
from ..._chat.multimodal.parts import find_items, mark_media, source_key
from ..._chat.planning import plan_turn
from ..._chat.templates.formatter import ChatFormatter
from ..._core.chat import Conversation
from ..._errors import ArgumentTypeError, MediaError, ModelLoadError, no_pointer
from ..._locks import cached_property
from ..._media.bounds import Budget
from ..._media.decode import Hooks, Item, bitmap_of, check_count
from ..._media.sources import read_source
from ..._native.files import absolute
from ..._native.model import Model
from ..._native.projector import Bitmap
from ..detour import call_of_loader, is_replaced
from ..handlers import Handler
from ..host import Host
from . import compiled
from .projectors import Projectors

# Downloads wait more than they compute, so even a model on one thread gets a few workers.
_FEWEST_WORKERS = 4
_OF_THIS_PROCESS = ("_exit_stack", "_projectors", "_mtmd_cpp", "_found_at")
_HOOKS = (
    *("load_image", "_load_image", "_create_bitmap_from_bytes", "get_image_urls", "_init_mtmd_context"),
    *("_get_template_messages", "_convert_message_for_template", "_convert_content_part_for_template"),
    *("_get_chat_template", "_postprocess_template_text"),
)


class MultimodalHandler(Handler):
    """Loads a projector at its first call for each model, and frees it when that model closes."""

    # Some subclasses never call __init__, so all state has a default here or is made at first use.
    verbose = True
    use_gpu = True
    image_min_tokens = -1
    image_max_tokens = -1
    # Programs assign Jinja text or a `jinja2.Template`, which then wins over every other template.
    chat_template: Any = None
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
        """Check that the projector exists. It is loaded later, for the model that uses it.

        Args:
            clip_model_path: The projector's GGUF file.
            verbose: Has no effect. Logging follows the model's.
            use_gpu: Run the encoder on a GPU, if there is one.
            image_min_tokens: The fewest tokens for a picture, where the projector lets that vary. -1 is its own bound.
            image_max_tokens: The most tokens for a picture, likewise.
            chat_template_override: Jinja text in place of the template.
            batch_max_tokens: Has no effect.
            extra_template_arguments: Variables for the template. `chat_template_kwargs` wins over them.
            mmproj_path: Another name for `clip_model_path`, which it wins over.
            chat_template_name: One of the GGUF's named templates, for the handlers that render those.

        Raises:
            ModelLoadError: The file does not exist.
        """
        path = clip_model_path if mmproj_path is None else mmproj_path
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise ArgumentTypeError(f"{type(self).__name__} needs the path of a projector as clip_model_path.")
        self.clip_model_path = self.mmproj_path = os.fsdecode(path)
        if not os.path.exists(path):
            raise ModelLoadError(f"Clip model path does not exist: {self.clip_model_path}")._with(
                missing_path=self.clip_model_path
            )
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
        """A handler for a projector on the Hugging Face Hub.

        Args:
            repo_id: The repository, as "owner/name".
            filename: A name or glob that matches one of its files.
            local_dir: A folder to put the file in, in place of the Hub's cache.
            local_dir_use_symlinks: Has no effect.
            cache_dir: Where the Hub's cache is.
            **kwargs: The constructor's options.
        """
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
        if self._projectors.is_remote:
            raise no_pointer()
        return self._projectors.address

    @mtmd_ctx.setter
    def mtmd_ctx(self, address: int | None) -> None:
        self._projectors.assign(address)

    def close(self) -> None:
        """Free the projectors now. The next call loads one again."""
        with self._projectors.lock:
            self._exit_stack.close()

    def _begin_turn(self, llama: Host) -> None:
        self._projectors.begin_turn(llama._backend.model, llama._stack, self._exit_stack)

    def _init_mtmd_context(self, llama_model: Any) -> None:
        """Leave a projector for this model in `mtmd_ctx`. Runs at the start of every call."""
        load = partial(
            llama_model._backend.load_projector,
            self._projector_path(),
            use_gpu=self.use_gpu,
            n_threads=llama_model.n_threads_batch,
            flash_attn_type=llama_model.context_params.flash_attn_type,
            # A picture that filled the context would leave no room for the text.
            n_ubatch=min(llama_model.context_params.n_ubatch, llama_model._backend.capacity * 3 // 4),
            image_min_tokens=self.image_min_tokens,
            image_max_tokens=self.image_max_tokens,
        )
        with self._projectors.lock:
            self._begin_turn(llama_model)
            self._projectors.load(load, self._exit_stack)

    def _projector_path(self) -> str:
        """Where it was first found, since a model may wake in another working directory."""
        found_at: dict[str, str] = vars(self).setdefault("_found_at", {})
        if (path := self.clip_model_path) not in found_at and os.path.exists(path):
            found_at[path] = absolute(path)
        return found_at.get(path, path)

    @staticmethod
    def get_image_urls(messages: Sequence[Any]) -> list[Any]:
        """The source of each picture, in order. If a subclass lists others, its list is all of the media.

        Args:
            messages: The conversation.
        """
        return [item.source for item in find_items(checked_messages(messages)) if item.kind == "image"]

    def load_image(self, image_url: str) -> bytes:
        """The bytes of a picture's file. A subclass may override it to read other sources.

        Args:
            image_url: A path, a data URI, or a file or http(s) URL.
        """
        return self._load_image(image_url)

    @staticmethod
    def _load_image(image_url: str) -> bytes:
        return read_source(image_url, call_of_loader())

    def _create_bitmap_from_bytes(self, image_bytes: bytes) -> int | None:
        """The address of a new `mtmd_bitmap` of a picture or a sound. The caller frees it."""
        return bitmap_of(
            None, read_source(image_bytes, call_of_loader()), self._projectors.current(), Budget()
        ).disown()

    @abstractmethod
    def _get_template_messages(self, messages: Sequence[Any], media_marker: str) -> list[Any]: ...

    @abstractmethod
    def _formatter(self, llama: Host, eos_token: str, bos_token: str) -> ChatFormatter: ...

    def _with_system_message(self, messages: Sequence[Any]) -> list[Any]:
        return list(messages)

    def _postprocess_template_text(self, text: str, image_urls: list[str], media_marker: str) -> str:
        for url in image_urls:
            text = text.replace(url, media_marker)
        return text

    def _keeps_old_prompts(self, llama: Host) -> bool:
        """Whether the prompts must be llama-cpp-python's, faults included."""
        return True

    def _has_hooks(self) -> bool:
        return any(is_replaced(self, hook) for hook in _HOOKS)

    def _read_conversation(self, llama: Host, messages: Any, keywords: dict[str, Any]) -> Conversation:
        given = as_dict(keywords.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        keywords["chat_template_kwargs"] = {**(self.extra_template_arguments or {}), **given}
        conversation = checked_messages(messages)
        with self._projectors.lock:
            self._begin_turn(llama)
            self._init_mtmd_context(llama)
            projector = self._projectors.borrow(llama._backend.model, llama._stack, self._exit_stack)

        # Nobody can type a marker that is drawn anew for each call, so what users write stays text.
        marker = f"<__media_{secrets.token_hex(8)}__>"
        items, urls = self._media_of(conversation, marker)
        if is_compiled := hasattr(self.chat_template, "render"):
            conversation = mark_media(self._with_system_message(conversation), items, marker)
        elif isinstance(self.chat_template, (str, type(None))):
            conversation = mark_media(self._get_template_messages(conversation, marker), items, marker)
        else:
            kind = type(self.chat_template).__name__
            raise ArgumentTypeError(f"A handler's chat_template must be Jinja text or a jinja2.Template, not {kind}.")
        # In llama-cpp-python, templates get no text for control tokens. Tool calls need the end of a turn, though.
        model, has_tools = llama._backend.model, bool(keywords.get("tools") or keywords.get("functions"))
        exact = is_compiled or not self._keeps_old_prompts(llama)
        eos = _text_of(model, model.eos, special=exact or has_tools)
        bos = _text_of(model, model.bos, special=exact and not model.adds_bos)
        render = (
            compiled.formatter_of(self.chat_template, eos, bos) if is_compiled else self._formatter(llama, eos, bos)
        )
        hooks = Hooks(
            self.load_image if is_replaced(self, "load_image") or is_replaced(self, "_load_image") else None,
            partial(self._adopt_bitmap, llama) if is_replaced(self, "_create_bitmap_from_bytes") else None,
        )
        n_threads = max(llama.n_threads_batch, _FEWEST_WORKERS)
        media = Media(
            projector, items, marker, lambda text: self._postprocess_template_text(text, urls, marker), hooks, n_threads
        )
        return Conversation(conversation, keywords, partial(plan_turn, render), media, self._is_jinja(render))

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

    def _adopt_bitmap(self, llama: Host, data: bytes) -> Bitmap:
        with self._projectors.lock:
            self._begin_turn(llama)
            self._projectors.current()
            if address := self._create_bitmap_from_bytes(data):
                return Bitmap.adopt(address)
        raise MediaError("Failed to create bitmap from image bytes")


def _text_of(model: Model, token: int, *, special: bool) -> str:
    return model.piece(token, special).decode(errors="ignore") if token >= 0 else ""
