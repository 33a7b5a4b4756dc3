"""The fork's family handlers, with a picture, under real chat templates."""

import pytest

from llama_cpp import llama_multimodal
from tests.chat.support import WEATHER, say_both_ways, source
from tests.media.chatting import load, prompt_text
from tests.media.samples import noise, part, user
from tests.support import models

GEMMA = "google-gemma-4-31B-it"


@pytest.mark.parametrize(
    ("family", "keyword", "template", "thinking", "direct", "thoughts"),
    [
        ("Qwen35", "enable_thinking", "Qwen3.5-4B", "assistant\n<think>\n", "\n\n</think>\n\n", "So.\n</think>\n\n"),
        ("Qwen3VL", "force_reasoning", "MiMo-VL", "assistant\n<think>\n", "assistant\n", "So.\n</think>\n\n"),
        ("Gemma4", "enable_thinking", GEMMA, "<|turn>model\n", "<channel|>", "<|channel>thought\nSo.<channel|>"),
        ("GLM46V", "enable_thinking", "GLM-4.6", "<|assistant|>", "<think></think>", "\n<think>So.</think>\n"),
    ],
)
def test_thinking_on_and_off(family, keyword, template, thinking, direct, thoughts):
    kind = getattr(llama_multimodal, f"{family}ChatHandler")
    messages = user(part(noise()))
    for thinks in (False, True):
        handler = kind(clip_model_path=models.tiny_vision().mmproj, verbose=False, **{keyword: thinks})
        with load(chat_handler=handler, chat_template=source(template)) as llm:
            prompt = prompt_text(llm, messages)
            assert "□" in prompt
            assert prompt.endswith(thinking if thinks else direct)
            for options in ({}, {"tools": [WEATHER]}):
                choice = say_both_ways(llm, thoughts * thinks + "Red.", messages, reasoning_format="auto", **options)
                assert choice["message"]["content"] == "Red."
                assert choice["message"].get("reasoning_content") == ("So." if thinks else None)
