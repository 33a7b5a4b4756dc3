"""What ComfyUI nodes that were written for the fork rely on."""

import inspect
import pickle
from itertools import islice

import numpy as np
import pytest
from jinja2 import Template

import llama_cpp
from llama_cpp import ChatTemplateError, ContextFullError, Llama, llama_embedding
from llama_cpp.llama_multimodal import Llava15ChatHandler, MTMDChatHandler, Qwen3VLChatHandler
from tests.media import chatting
from tests.media.samples import noise, part
from tests.support import models
from tests.support.llamas import cached, complete, letters, load, say, text_of

HISTORY = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": [{"type": "text", "text": "A"}, part(noise()), {"type": "text", "text": "B"}]},
]
TEXT = "{% if m.content is string %}{{ m.content }}{% endif %}"
PARTS = "{% for p in m.content %}{{ p.text }}{% if p.type == 'image_url' %}PICTURE{% endif %}{% endfor %}"


def with_handler(kind):
    return chatting.load(chat_handler=kind(clip_model_path=models.tiny_vision().mmproj))


def prompt_of(llm):
    """With one sign for a picture, in place of its tiles and the tokens around them."""
    text = chatting.prompt_text(llm, HISTORY)
    return text[: text.index("[A") + 2] + "□" * ("□" in text) + text[text.rindex("B]") :]


@pytest.mark.parametrize(
    "content",
    [
        TEXT + PARTS.replace("PICTURE", "<__media__>"),
        TEXT + PARTS.replace("PICTURE", "{{ p.image_url.url }}"),
        TEXT + PARTS.replace("PICTURE", "<|image_pad|>"),
        PARTS.replace("PICTURE", ""),
        "{{ '' + m.content }}",
        "{{ m.content }}",
    ],
    ids=["marker", "url", "own tag", "only parts", "only strings", "anything"],
)
def test_an_assigned_template_writes_the_prompt_whichever_content_it_reads(content):
    with with_handler(Qwen3VLChatHandler) as llm:
        usual = chatting.prompt_ids(llm, HISTORY)
        llm.chat_handler.chat_template = Template("{% for m in messages %}[" + content + "]{% endfor %}")
        assert prompt_of(llm) == "<s>[Hi][Yes][A□B]"
        assert "Picture" not in chatting.prompt_text(llm, HISTORY)
        llm.chat_handler.chat_template = None
        assert chatting.prompt_ids(llm, HISTORY) == usual


@pytest.mark.parametrize("kind", [MTMDChatHandler, Llava15ChatHandler])
@pytest.mark.parametrize("make", [Template, str])
def test_an_assigned_template_gets_the_handlers_system_message_and_variables(kind, make):
    source = "{% for m in messages %}[" + TEXT + PARTS.replace("PICTURE", "<__media__>") + "]{% endfor %}{{ ending }}"
    with with_handler(kind) as llm:
        handler = llm.chat_handler
        handler.chat_template, handler.DEFAULT_SYSTEM_MESSAGE = make(source), None if kind is MTMDChatHandler else "S"
        handler.extra_template_arguments = {"ending": "?"}
        assert prompt_of(llm) == "<s>" + "[S]" * (kind is Llava15ChatHandler) + "[Hi][Yes][A□B]?"


@pytest.mark.parametrize(
    "source",
    [
        "[{{ messages[-1].content }}]",
        "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ ending.strip() }}",
        "{% for m in messages %}[{{ m.content if m.content is string else m.content | tojson }}]{% endfor %}",
    ],
    ids=["one turn", "needs a variable", "as JSON"],
)
def test_an_assigned_template_never_prints_a_list_of_parts(source):
    with with_handler(MTMDChatHandler) as llm:
        llm.chat_handler.chat_template, llm.chat_handler.extra_template_arguments = Template(source), {"ending": ""}
        assert "type" not in chatting.prompt_text(llm, HISTORY)
        assert prompt_of(llm).endswith("[A□B]")


def test_a_template_that_cannot_work_is_an_error():
    with with_handler(MTMDChatHandler) as llm:
        for template, error in [
            (7, TypeError),
            (Template("no picture"), ChatTemplateError),
            (Template("{{ 1 / 0 }}"), ChatTemplateError),
        ]:
            llm.chat_handler.chat_template = template
            with pytest.raises(error, match="template"):
                chatting.chat(llm, HISTORY)


def test_an_assigned_template_can_refuse_in_its_own_words():
    with with_handler(MTMDChatHandler) as llm:
        llm.chat_handler.chat_template = Template("{{ raise_exception('No system role') }}")
        with pytest.raises(ChatTemplateError, match="No system role"):
            chatting.chat(llm, HISTORY)


def test_the_embedding_module_has_the_pooling_types():
    for kind in ("UNSPECIFIED", "NONE", "MEAN", "CLS", "LAST", "RANK"):
        name = f"LLAMA_POOLING_TYPE_{kind}"
        assert getattr(llama_embedding, name) == getattr(llama_cpp, name)


def test_a_text_encoder_gives_a_row_for_each_token_of_an_assigned_tokenizer():
    unpooled = llama_embedding.LLAMA_POOLING_TYPE_NONE
    with llama_embedding.LlamaEmbedding(models.tiny(), 256, pooling_type=unpooled, verbose=False, n_threads=1) as llm:
        llm.tokenize = lambda text, add_bos=False, special=False: [70, 71, 72]
        rows = llm.create_embedding("anything", normalize=-1)["data"][0]["embedding"]
        assert np.shape(rows) == (3, llm.n_embd())
        assert rows == llm.embed([70, 71, 72], normalize=-1)


def test_load_mtp_is_in_the_signature_and_harmless_without_heads():
    assert "load_mtp" in inspect.signature(Llama.__init__).parameters
    with load(load_mtp=True) as llm, load() as plain:
        assert say(llm, "AB") == say(plain, "AB")


def test_closing_the_context_and_dropping_the_model_frees_everything():
    before = llama_cpp.live_handles()
    llm = with_handler(Qwen3VLChatHandler)
    chatting.chat(llm, HISTORY)
    llm._ctx.close()
    del llm
    assert llama_cpp.live_handles() == before


@pytest.mark.parametrize(("most", "expected"), [(None, 8), (0, 0), (2, 2), (16, 16)])
def test_ctx_checkpoints_bounds_how_far_a_recurrent_model_can_go_back(most, expected):
    text = letters(130, 0)
    with load(models.tiny_hybrid(), ctx_checkpoints=most) as llm, load(models.tiny_hybrid()) as fresh:
        for length in range(6, 121, 6):
            say(llm, text[:length], 1)
        assert len(llm._engine.sequence.checkpoints) == expected
        response = complete(llm, text[:119] + "Z")
        assert (cached(response) > 100) == bool(expected)
        assert text_of(response) == say(fresh, text[:119] + "Z")


@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid, models.tiny_swa])
def test_n_keep_lets_eval_and_generate_go_on_in_a_full_context(model):
    with load(model(), n_ctx=256, n_keep=16) as llm, load(model(), n_ctx=256) as fresh:
        tokens = llm.tokenize(letters(300, 0).encode())[:270]
        llm.eval(tokens[:250])
        llm.eval(tokens[250:])
        kept = tokens[:16] + tokens[133:]
        assert llm._input_ids.tolist() == kept
        fresh.eval(kept)
        np.testing.assert_allclose(llm.eval_logits, fresh.eval_logits, atol=1e-3)
        with pytest.raises(ContextFullError):
            fresh.eval(tokens[:200])
        with pytest.raises(ContextFullError):
            llm.eval(tokens)
        assert llm._input_ids.tolist() == kept

        text = tokens[:250] + list(islice(llm.generate(tokens[:250], temp=0), 20))
        assert text[257:] == list(islice(fresh.generate(text[:16] + text[136:257], temp=0), 13))
        next(llm.generate(tokens[:200], temp=0, reset=False))
        assert llm._input_ids.tolist() == text[:16] + text[229:269] + tokens[:200]
        assert complete(llm, tokens[:250], 50)["usage"]["total_tokens"] == 256


def test_the_kept_tokens_are_never_dropped():
    tokens = [70 + index % 50 for index in range(250)]
    with load(n_ctx=256, n_keep=200) as llm:
        llm.eval(tokens)
        with pytest.raises(ContextFullError, match="n_keep"):
            llm.eval(tokens[:57])
        llm.eval(tokens[:56])
        assert llm._input_ids.tolist() == tokens[:200] + tokens[:56]
    with load(n_ctx=256, n_keep=256) as llm:
        said = []
        with pytest.raises(ContextFullError, match="n_keep"):
            said.extend(islice(llm.generate(tokens, temp=0), 20))
        assert len(said) == 7


def test_a_shift_drops_a_picture_whole_and_n_keep_survives_pickling():
    with chatting.load(n_ctx=256, n_keep=4) as original, pickle.loads(pickle.dumps(original)) as llm:
        chatting.chat(llm, HISTORY)
        before = llm._input_ids.tolist()
        llm.eval([70] * (257 - len(before)))
        assert min(before) < 0 <= min(llm._input_ids)
        assert llm._input_ids[:4].tolist() == before[:4]
