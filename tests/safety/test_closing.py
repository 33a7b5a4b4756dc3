import logging
import threading

import pytest

from llama_cpp import ClosedError, Llama
from tests.safety.support import (
    PROMPT,
    about_pictures,
    alive,
    answer,
    chat,
    child_environment,
    complete,
    in_child,
    load,
    on_thread,
    same,
)
from tests.support import models
from tests.support.process import run_python

WORK_WITHOUT_A_MODEL = {
    *["abort", "close", "from_pretrained", "get_verbosity", "list_loras", "logits_to_logprobs"],
    *["longest_token_prefix", "set_cache", "set_seed", "set_verbosity", "tokenizer"],
}


@in_child
def test_every_method_raises_after_close():
    llm = load("vision", embedding=True, logits_all=True)
    answer(llm)
    messages = about_pictures(0)
    arguments = {
        "create_chat_completion": [messages],
        "create_chat_completions": [[messages]],
        "create_completion": [PROMPT],
        "create_completions": [[PROMPT]],
        "create_embedding": [PROMPT],
        "count_tokens": [messages],
        "detokenize": [[1]],
        "embed": [PROMPT],
        "eval": [[1]],
        "generate": [[1]],
        "hidden_states": [PROMPT],
        "load_lora": ["style", models.tiny_lora()],
        "load_state": [llm.save_state()],
        "parse": [messages, int],
        "render_chat": [messages],
        "rerank": ["a", ["b"]],
        "run_tools": [messages, []],
        "tokenize": [b"a"],
        "unload_lora": ["style"],
    }
    llm.close()
    llm.close()
    same(alive(), {})
    methods = {name for name in dir(Llama) if name[0] != "_" and callable(getattr(Llama, name))}
    for name in methods - WORK_WITHOUT_A_MODEL - {"create_chat_completion_openai_v1"}:
        with pytest.raises(ClosedError, match="closed"):  # noqa: PT012
            result = getattr(llm, name)(*arguments.get(name, ()))
            assert name == "generate", name
            next(result)
    for name in ("model", "ctx", "scores"):
        with pytest.raises(ClosedError):
            getattr(llm, name)


@in_child
def test_what_outlives_its_model_raises():
    tokenizer = load().tokenizer()
    same(alive(), {})
    for call in (lambda: tokenizer.encode("a"), lambda: tokenizer.decode([1])):
        with pytest.raises(ClosedError):
            call()

    for n_parallel in (1, 3):
        llm = load("vision", n_parallel=n_parallel)
        unread = [complete(llm, stream=True), chat(llm, about_pictures(0), stream=True)]
        half_read = [complete(llm, stream=True), chat(llm, about_pictures(1), stream=True), llm.generate([1, 2])]
        for stream in half_read * 2:
            next(stream)
        llm.close()
        same(alive(), {})
        for stream in unread + half_read:
            with pytest.raises(ClosedError):
                list(stream)


@in_child
def test_close_from_another_thread_ends_the_calls_in_flight():
    def keep_calling(call, llm, going):
        while True:
            call(llm)
            going.release()

    calls = [
        lambda llm: answer(llm, PROMPT * 10, max_tokens=30),
        lambda llm: chat(llm, about_pictures(0, 1)),
        lambda llm: list(complete(llm, stream=True)),
        lambda llm: llm.detokenize(llm.tokenize(b"ab " * 2000)),
        lambda llm: llm.load_state(llm.save_state()),
        lambda llm: llm.embed([PROMPT] * 3),
    ]
    for round_ in range(12):
        llm = load("vision", n_parallel=1 + round_ % 3, embedding=True, n_ctx=1024)
        going = threading.Semaphore(0)
        waits = [on_thread(lambda call=call, llm=llm, going=going: keep_calling(call, llm, going)) for call in calls]
        for _ in range(1 + 3 * round_):
            assert going.acquire(timeout=60)
        second_closer = on_thread(llm.close)
        llm.close()
        same([wait() for wait in waits], [ClosedError] * len(calls), round_)
        same(second_closer(), None)
        same(alive(), {}, round_)


@in_child
def test_close_from_a_callback():
    for hook in ("logits_processor", "stopping_criteria", "draft_model"):
        for n_parallel in (1, 2):
            llm = load(n_parallel=n_parallel)

            def close(ids, scores=None, llm=llm, hook=hook):
                llm.close()
                return {"logits_processor": scores, "stopping_criteria": False, "draft_model": ids[-2:]}[hook]

            llm.draft_model = close if hook == "draft_model" else None
            with pytest.raises(ClosedError):
                answer(llm, **({} if llm.draft_model else {hook: close}))
            same(alive(), {}, hook)


@in_child
def test_close_from_a_log_handler_waits_for_the_native_call_below_it():
    """A signal handler that closes the model runs at the same places."""

    class Closer(logging.Handler):
        def emit(self, record):
            llm.close()

    logger = logging.getLogger("llama-cpp-python")
    for kind, call in [
        ("attention", lambda llm: (llm.load_lora("style", models.tiny_lora()), answer(llm))),
        ("vision", lambda llm: chat(llm, about_pictures(0))),
    ]:
        llm = load(kind)
        logger.addHandler(closer := Closer())
        llm.set_verbosity("debug")
        with pytest.raises(ClosedError):
            call(llm)
        logger.removeHandler(closer)
        same(alive(), {}, kind)


@pytest.mark.parametrize("n_parallel", [1, 3])
def test_exit_with_live_streams_and_threads_is_silent(n_parallel):
    code = """
        import sys, threading
        from tests.safety.support import *

        llm = load("vision", n_parallel=int(sys.argv[1]))
        streams = [complete(llm, stream=True), chat(llm, about_pictures(0), stream=True), llm.generate([1])]
        for stream in streams:
            next(stream)
        going = threading.Barrier(5)

        def keep_calling(call):
            call()
            going.wait()
            while True:
                call()

        for call in (lambda: answer(llm, max_tokens=40), lambda: chat(llm, about_pictures(1, 2)),
                     lambda: llm.tokenize(b"ab " * 9000), load):
            threading.Thread(target=keep_calling, args=[call], daemon=True).start()
        going.wait()
        answer(llm)
    """
    result = run_python(code, n_parallel, timeout=300, env=child_environment())
    assert (result.stdout, result.stderr) == ("", "")
