"""Subclasses as existing programs write them, and the fork's presets."""

import base64
import ctypes
import inspect
import threading
from pathlib import Path

import pytest

from llama_cpp import llama_chat_format, llama_multimodal, mtmd_cpp
from llama_cpp._errors import MediaError
from llama_cpp.llama_multimodal import GenericMTMDChatHandler, Llava15ChatHandler, MTMDChatHandler
from tests.hub.conftest import cache, hub  # noqa: F401
from tests.media.chatting import answer, chat, load, media_ids, prompt_ids, prompt_text
from tests.media.samples import data_uri, encoded, noise, part, tone, user, wav
from tests.support import models


def serving(kind, pair=None, **options):
    pair = pair or models.tiny_vision()
    return load(pair, chat_handler=kind(clip_model_path=pair.mmproj, **options))


def test_a_format_assigned_after_the_class_was_made():
    class Own(Llava15ChatHandler):
        DEFAULT_SYSTEM_MESSAGE = None

        def __call__(self, **kwargs):
            return super().__call__(**kwargs, ending="?")

    Own.CHAT_FORMAT = "{{ messages[0].content[1].text }}:{{ messages[0].content[0].image_url.url }}{{ ending }}"
    with serving(Own) as llm:
        text = prompt_text(llm, user(part(noise()), "look"))
    assert (text[:8], text[-1], "□" in text) == ("<s>look:", "?", True)


def test_a_format_that_writes_the_stock_marker():
    class Own(Llava15ChatHandler):
        CHAT_FORMAT = "<__media__>"

    with serving(Own) as llm, load() as stock:
        assert media_ids(llm, user(part(noise()))) == media_ids(stock, user(part(noise())))


@pytest.mark.parametrize("root", [MTMDChatHandler, Llava15ChatHandler])
@pytest.mark.parametrize("hook", ["load_image", "_load_image"])
@pytest.mark.parametrize("place", ["subclass", "instance"])
def test_own_loaders_run_in_order_on_the_callers_thread(root, hook, place):
    calls = []

    def loader(url):
        calls.append((url, threading.current_thread()))
        return encoded(noise(int(url[-1])))

    kind = type("Own", (root,), {hook: staticmethod(loader)} if place == "subclass" else {})
    with serving(kind) as llm:
        if place == "instance":
            setattr(llm.chat_handler, hook, loader)
        assert media_ids(llm, user(part("db:1"), part("db:2"))) == media_ids(llm, user(part(noise(1)), part(noise(2))))
    assert calls == [(url, threading.current_thread()) for url in ("db:1", "db:2")]


def test_get_image_urls_decides_the_order():
    class Own(Llava15ChatHandler):
        def get_image_urls(self, messages):
            return super().get_image_urls(messages)[::-1]

    one, other = part(data_uri(encoded(noise(1)))), part(data_uri(encoded(noise(2))))
    with serving(Own) as llm, serving(Llava15ChatHandler) as stock:
        assert prompt_ids(llm, user(one, other)) == prompt_ids(stock, user(other, one))


def test_a_part_type_of_the_subclass_is_found_by_its_url():
    class Own(Llava15ChatHandler):
        CHAT_FORMAT = "{{ messages[-1].content[0].link }}"

        @staticmethod
        def get_image_urls(messages):
            return [messages[-1]["content"][0]["link"]]

    with serving(Own) as llm:
        assert media_ids(llm, user({"type": "scan", "link": data_uri(encoded(noise()))}))


def test_a_subclass_that_adds_audio_its_own_way():
    class Hearing(MTMDChatHandler):
        @staticmethod
        def get_image_urls(messages):
            return [p["input_audio"]["data"] for m in messages for p in m["content"] if p["type"] == "input_audio"]

        _load_image = staticmethod(base64.b64decode)

        @staticmethod
        def _convert_content_part_for_template(part, media_marker):
            return {"type": "text", "text": f"({media_marker})"} if part["type"] == "input_audio" else part

        def _create_bitmap_from_bytes(self, data):
            buffer = (ctypes.c_uint8 * len(data)).from_buffer_copy(data)
            return self._mtmd_cpp.mtmd_helper_bitmap_init_from_buf(self.mtmd_ctx, buffer, len(data), False)

    def sound(data):
        return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}

    with serving(Hearing, models.tiny_audio()) as llm, load(models.tiny_audio()) as stock:
        assert prompt_ids(llm, user(sound(wav(tone(1))))) == prompt_ids(stock, user("(", sound(wav(tone(1))), ")"))
        with pytest.raises(MediaError, match=r"2 of 2 .*Failed to create bitmap"):
            chat(llm, user(sound(wav(tone(1))), sound(b"no sound")))


def test_the_stock_bitmap_hook_hands_over_a_pointer():
    widths = []

    class Own(MTMDChatHandler):
        @classmethod
        def _convert_message_for_template(cls, message, media_marker):
            return {**super()._convert_message_for_template(message, media_marker), "role": "viewer"}

        def _create_bitmap_from_bytes(self, image_bytes):
            bitmap = super()._create_bitmap_from_bytes(image_bytes)
            widths.append(mtmd_cpp.mtmd_bitmap_get_nx(bitmap))
            return bitmap

    with serving(Own) as llm:
        with pytest.raises(ValueError, match="not initialized"):
            llm.chat_handler._create_bitmap_from_bytes(encoded(noise()))
        assert "viewer" in prompt_text(llm, user(part(encoded(noise(size=(33, 20)), "WEBP"))))
    assert widths == [33]


def test_split_text_on_image_urls():
    pieces = Llava15ChatHandler.split_text_on_image_urls("a.png and a.png?2!", ["a.png", "a.png?2"])
    assert pieces == [("image_url", "a.png"), ("text", " and "), ("image_url", "a.png?2"), ("text", "!")]


def test_from_pretrained(hub):  # noqa: F811
    hub.publish("a/b", {"model.gguf": b"other", "mmproj-f16.gguf": Path(models.tiny_vision().mmproj).read_bytes()})
    handler = llama_multimodal.MoondreamChatHandler.from_pretrained("a/b", "*mmproj*", verbose=False)
    with load(chat_handler=handler) as llm:
        assert prompt_text(llm, user(part(noise()))).endswith("\n\nAnswer:")


@pytest.mark.parametrize("name", llama_multimodal.__all__)
@pytest.mark.parametrize("keyword", ["clip_model_path", "mmproj_path"])
def test_every_handler_takes_either_name_for_its_path(name, keyword):
    kind = getattr(llama_chat_format, name)
    handler = kind(**{keyword: models.tiny_vision().mmproj}, verbose=False, image_max_tokens=64)
    with load(chat_handler=handler) as llm:
        assert media_ids(llm, user(part(noise())))
    with pytest.raises(ValueError, match="does not exist"):
        kind(**{keyword: "absent.gguf"})
    with pytest.raises(TypeError, match="unknown"):
        kind(**{keyword: models.tiny_vision().mmproj}, unknown=1)


@pytest.mark.parametrize(
    ("family", "keyword", "default"),
    [
        ("Gemma4", "enable_thinking", ""),
        *((name, "enable_thinking", "True") for name in ("Qwen35", "GLM46V", "MiniCPMv45", "MiniCPMV46", "Step3VL")),
        ("Qwen35", "preserve_thinking", "False"),
        ("LFM25VL", "keep_past_thinking", "False"),
        ("GraniteDocling", "controls", ""),
    ],
)
def test_preset_keywords_reach_the_template_and_a_call_overrides_them(family, keyword, default):
    kind, template = getattr(llama_multimodal, f"{family}ChatHandler"), "={{ " + keyword + " }}"
    assert keyword in inspect.signature(kind).parameters
    with serving(kind, chat_template_override=template) as llm:
        assert prompt_text(llm, user("hi")) == f"<s>={default}"
    with serving(kind, chat_template_override=template, **{keyword: False}) as llm:
        assert prompt_text(llm, user("hi")) == "<s>=False"
        assert prompt_text(llm, user("hi"), chat_template_kwargs={keyword: 7}) == "<s>=7"


def test_qwen3vl_numbers_pictures_and_opens_the_reasoning():
    messages = user(part(noise()), part(noise()))
    with serving(llama_multimodal.Qwen3VLChatHandler, force_reasoning=True) as llm:
        text = prompt_text(llm, messages)
    assert "Picture 2: " in text
    assert text.endswith("assistant\n<think>\n")
    with serving(llama_multimodal.Qwen3VLChatHandler, add_vision_id=False) as llm, load() as stock:
        assert prompt_text(llm, messages) == prompt_text(stock, messages)


def test_the_generic_handler_takes_its_template_first():
    with load(chat_handler=GenericMTMDChatHandler("own", models.tiny_vision().mmproj)) as llm:
        assert prompt_text(llm, user("hi")) == "<s>own"
    with serving(GenericMTMDChatHandler, chat_template_name="absent") as llm, pytest.raises(ValueError, match="absent"):
        chat(llm, user("hi"))


def test_a_replaced_completion_may_generate_from_the_prompt_and_reply_in_its_own_way():
    def own(prompt, stream, **_):
        text = llm.detokenize([next(llm.generate(prompt, temp=0))]).decode()
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2, "cost": 0.5}
        response = {"id": "x", "created": 1, "model": "m", "choices": [{"text": text, "finish_reason": "stop"}]}
        return iter([]) if stream else response | {"usage": usage}

    messages = user(part(noise()))
    with load() as llm:
        expected = answer(llm, messages, max_tokens=1)
        llm.create_completion = own
        response = chat(llm, messages)
        assert (response["choices"][0]["message"]["content"], response["usage"]["cost"]) == (expected, 0.5)
        assert list(chat(llm, messages, stream=True)) == []
