import threading

import pytest
from PIL import Image

from llama_cpp import ContextLengthError, ImageDecodeError
from tests.support import models
from tests.support.llamas import letters, load, say, text_of

either_way = pytest.mark.parametrize("n_parallel", [1, 3])


@either_way
def test_results_come_in_input_order(n_parallel, capsys):
    prompts = [letters(5 + 37 * seed % 90, seed) for seed in range(10)]
    results = load(n_parallel=n_parallel).create_completions(prompts, temperature=0, stop=["e"], progress=True)
    assert list(map(text_of, results)) == [say(load(), prompt, stop=["e"]) for prompt in prompts]
    assert "10/10" in capsys.readouterr().err


@either_way
def test_one_broken_picture_does_not_lose_the_rest(n_parallel):
    pictures = [Image.new("RGB", (32, 32)), b"\x89PNG\r\n\x1a\n", Image.new("RGB", (32, 32), "red")]
    conversations = [[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": p}}]}] for p in pictures]
    llm = load(*models.tiny_vision()[:1], mmproj_path=models.tiny_vision().mmproj, n_parallel=n_parallel)
    results = llm.create_chat_completions(conversations, max_tokens=2, return_exceptions=True)
    assert [type(result) for result in results] == [dict, ImageDecodeError, dict]
    assert results[1].__traceback__ is None


@either_way
def test_the_first_error_stops_the_batch_and_its_threads(n_parallel):
    llm, threads, read = load(n_parallel=n_parallel), threading.active_count(), []
    prompts = (read.append(i) or "a" * (999 if i == 4 else 3) for i in range(1000))
    with pytest.raises(ContextLengthError):
        llm.create_completions(prompts)
    assert len(read) < 50
    assert threading.active_count() == threads
    assert say(llm, "abc") == say(load(), "abc")


@either_way
def test_the_input_is_read_only_as_fast_as_it_is_served(n_parallel):
    served, leads = [], []

    def prompts():
        for index in range(40):
            leads.append(index - len(served))
            yield "abc"

    count = [lambda _ids, scores: served.append(1) or scores]
    load(n_parallel=n_parallel).create_completions(prompts(), max_tokens=1, logits_processor=count)
    assert max(leads) <= n_parallel


def test_what_is_no_batch_is_refused():
    assert load(n_parallel=2).create_completions([]) == []
    with pytest.raises(TypeError, match="not one str"):
        load().create_completions("abc")
    with pytest.raises(ValueError, match="cannot be streamed"):
        load().create_completions(["abc"], stream=True)
