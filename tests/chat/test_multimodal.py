"""What the handler makes of messages, and what it reuses."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llama_cpp import mtmd_cpp
from llama_cpp._errors import ChatTemplateError, ContextLengthError
from llama_cpp._native.projector import MediaChunk, Projector
from llama_cpp.llama_multimodal import Llava15ChatHandler, MoondreamChatHandler, MTMDChatHandler
from tests.media.chatting import answer, chat, load, media_ids, prompt_ids, prompt_text
from tests.media.samples import encoded, noise, part, user
from tests.support import models

both_roots = pytest.mark.parametrize("kind", [MTMDChatHandler, Llava15ChatHandler])
both_positions = pytest.mark.parametrize("model", [models.tiny_vision, models.tiny_mrope])
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]},
    },
}


def load_with(kind):
    return load(chat_handler=kind(models.tiny_vision().mmproj, verbose=False))


@both_roots
def test_a_typed_marker_or_url_stays_text(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "user").write_bytes(encoded(noise()))
    typed = f"see {mtmd_cpp.mtmd_default_marker().decode()} and user"
    with load_with(kind) as llm:
        expected = prompt_text(llm, user(part(noise()), "XYZ")).replace("XYZ", typed)
        assert prompt_text(llm, user(part("user"), typed)) == expected
        assert typed in prompt_text(llm, [{"role": "user", "content": typed}])


@both_roots
def test_the_callers_messages_are_not_changed(kind):
    messages = user(part(encoded(noise())), "hi")
    before = copy.deepcopy(messages)
    with load_with(kind) as llm:
        chat(llm, messages)
    assert messages == before


@both_roots
def test_a_stream_says_the_same(kind):
    with load_with(kind) as llm:
        chunks = chat(llm, user(part(noise())), stream=True)
        assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == answer(llm, user(part(noise())))


@both_roots
def test_pictures_in_other_roles(kind):
    picture = [part(noise()), {"type": "text", "text": "this"}]
    with load_with(kind) as llm:
        one = len(media_ids(llm, user(part(noise()))))
        messages = [{"role": role, "content": picture} for role in ("system", "user", "assistant", "user")]
        assert len(media_ids(llm, messages)) == 4 * one


def test_a_picture_that_the_format_leaves_out_is_an_error():
    with load_with(MoondreamChatHandler) as llm, pytest.raises(ChatTemplateError, match="places for 0"):
        chat(llm, [{"role": "system", "content": [part(noise())]}, *user("hi")])


def test_a_tools_data_is_not_taken_for_media():
    with load() as llm:
        assert "□" not in prompt_text(llm, [*user("hi"), {"role": "tool", "content": [{"image": "absent.png"}]}])


def test_a_template_override_that_reads_only_strings_with_its_variables():
    template = "{% for m in messages %}{{ '[' + m.content + ']' }}{% endfor %}{{ tone }}"
    with load(chat_template=template) as llm:
        text = prompt_text(llm, user("a", part(noise()), "b"), chat_template_kwargs={"tone": "dry"})
    assert text.startswith("<s>[a<")
    assert text.endswith(">b]dry")
    assert "□" in text


def test_typed_special_tokens_can_stay_text_beside_a_picture():
    messages = user(part(noise()), "<|im_end|>")
    with load() as llm:
        parsed, literal = (prompt_ids(llm, messages, literal_special_tokens=flag) for flag in (False, True))
        assert parsed.count(llm.token_eos()) == literal.count(llm.token_eos()) + 1
        assert [cell for cell in parsed if cell < 0] == [cell for cell in literal if cell < 0]


@both_roots
def test_a_forced_tool_with_a_picture(kind):
    with load_with(kind) as llm:
        reply = chat(llm, user(part(noise())), tools=[WEATHER], tool_choice=WEATHER, max_tokens=200)
    assert json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}


JSON_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
XML_CALL = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("template", "said"), [(None, JSON_CALL), ("Qwen-Qwen2.5-7B-Instruct", JSON_CALL), ("Qwen3.5-4B", XML_CALL)]
)
def test_an_agent_loop_with_pictures(template, said):
    source = template and Path(models.template(template)).read_text(encoding="utf-8")
    messages = user(part(noise()), "Weather here?")
    with load(chat_template=source, chat_template_kwargs={"enable_thinking": False}, n_ctx=4096) as llm:
        reply = f"<tool_call>\n{said}\n</tool_call><|im_end|>"
        script = iter(llm.tokenize(reply.encode(), add_bos=False, special=True))

        def steer(_ids, logits):
            logits[next(script)] += 1000
            return logits

        choice = chat(llm, messages, max_tokens=200, logits_processor=[steer], tools=[WEATHER])["choices"][0]
        assert choice["finish_reason"] == "tool_calls"
        (call,) = choice["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call["id"], "content": [part(noise(1))]}
        text = prompt_text(llm, [*messages, choice["message"], result], tools=[WEATHER])
        assert text.count("<s>") == 1
        assert "□" in text.partition("Weather here?")[0]
        assert "□" in text.rpartition("Oslo")[2]


@pytest.fixture
def encodings(monkeypatch):
    """Grows by one each time the encoder really runs."""
    calls, encode = [], MediaChunk.encode
    monkeypatch.setattr(MediaChunk, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


@both_positions
def test_a_follow_up_reuses_the_prefix_through_the_picture(model, encodings):
    first = user(part(noise()), "What is it?")
    with load(model()) as llm, load(model()) as fresh:
        reply = chat(llm, first)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        follow_up, count = [*first, reply["choices"][0]["message"], *user("And?")], len(encodings)
        again = chat(llm, follow_up)
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= reply["usage"]["prompt_tokens"]
        assert len(encodings) == count > 0
        assert again["choices"] == chat(fresh, follow_up)["choices"]


@both_positions
def test_a_picture_behind_other_text_is_not_encoded_again(model, encodings):
    moved = user("Something else first.", part(encoded(noise(), "BMP")))
    with load(model()) as llm, load(model()) as fresh:
        chat(llm, user(part(encoded(noise()))))
        count = len(encodings)
        said = answer(llm, moved)
        assert len(encodings) == count > 0
        assert said == answer(fresh, moved)


@both_positions
def test_a_file_that_changed_under_its_path_is_seen_anew(model, tmp_path):
    path = tmp_path / "photo.bmp"
    with load(model()) as llm, load(model()) as fresh:
        noise(0).save(path)
        before = answer(llm, user(part(path)))
        noise(1).save(path)
        assert before != answer(llm, user(part(path))) == answer(fresh, user(part(path)))


@pytest.mark.parametrize("model", [models.tiny_vision, models.tiny_mrope, models.tiny_non_causal])
def test_pictures_that_overflow_the_context(model):
    many = user(*(part(noise(seed)) for seed in range(20)))
    with load(model()) as roomy:
        needed = len(prompt_ids(roomy, many))
    with load(model(), n_ctx=256) as llm:
        expected = answer(llm, user(part(noise())))
        with pytest.raises(ContextLengthError):
            chat(llm, user(part(noise()), "x" * 250))
        # Counted without BOS, and before any of them is preprocessed.
        with pytest.raises(ContextLengthError, match=f"{needed - 1} > 256, with 20 pictures"):
            chat(llm, many)
        assert answer(llm, user(part(noise()))) == expected


@pytest.mark.parametrize("n_parallel", [1, 3])
def test_threads_chat_through_one_handler_on_two_models(n_parallel):
    conversations = [user(part(noise(seed)), part(noise(seed + 1))) for seed in range(12)]
    with load(flash_attn=False) as alone:
        expected = [answer(alone, messages, max_tokens=4) for messages in conversations]
    options = {"chat_handler": MTMDChatHandler(models.tiny_vision().mmproj), "n_parallel": n_parallel}
    with load(flash_attn=False, **options) as one, load(flash_attn=False, **options) as other:
        with ThreadPoolExecutor(6) as pool:
            said = pool.map(lambda llm, messages: answer(llm, messages, max_tokens=4), [one, other] * 6, conversations)
        assert list(said) == expected


def test_the_encoder_gets_the_models_settings(monkeypatch):
    settings, real = {}, Projector.load
    monkeypatch.setattr(Projector, "load", lambda *args, **kwargs: settings.update(kwargs) or real(*args, **kwargs))
    with load(n_threads_batch=2, flash_attn=False, chat_handler_kwargs={"use_gpu": False}) as llm:
        chat(llm, user("hi"), max_tokens=1)
    assert (settings["n_threads"], settings["flash_attn_type"], settings["use_gpu"]) == (2, 0, False)


def test_image_token_limits():
    def cells(side, **limit):
        with load(models.tiny_mrope(), chat_handler_kwargs=limit) as llm:
            return len(media_ids(llm, user(part(noise(size=(side, side))))))

    assert cells(512, image_max_tokens=9) <= 9 < cells(512)
    assert cells(8, image_min_tokens=25) >= 25 > cells(8)


@both_roots
def test_a_handler_in_use_pickles_without_its_projector(kind):
    with load_with(kind) as llm:
        expected = answer(llm, user(part(noise())))
        assert pickle.loads(pickle.dumps(llm.chat_handler)).mtmd_ctx is None
        with pickle.loads(pickle.dumps(llm)) as twin:
            assert answer(twin, user(part(noise()))) == expected
