"""A forked child has only the thread that forked. Whatever the others held or waited for must not stop it."""

import os
import threading
import time
import warnings

import pytest
from PIL import Image

from llama_cpp import ClosedError, LlamaRAMCache
from tests.media import samples
from tests.safety.support import answer, chat, complete, forked, in_child, load, on_thread, same, text_of

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)


class Pause:
    """Holds the first thread that calls it until the fork is over."""

    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    def __call__(self, value=None):
        if not self.reached.is_set():
            self.reached.set()
            self.over.wait()
        return value

    def fork_beside(self, other_thread, child):
        wait = on_thread(other_thread)
        self.reached.wait()
        status = forked(child)
        self.over.set()
        same(status, 0)
        return wait()


@in_child
def test_a_model_that_has_used_threads_goes_on():
    with load(n_threads=2, n_threads_batch=2) as llm:
        usual = answer(llm, max_tokens=2)
        llm.reset()
        same(forked(lambda: same(answer(llm, max_tokens=2), usual)), 0)
        same(answer(llm, max_tokens=2), usual)


@in_child
def test_a_model_that_another_thread_was_running_is_closed():
    def child():
        with pytest.raises(ClosedError):
            answer(llm)
        llm.close()
        same(answer(load()), usual)

    with load() as llm:
        usual, pause = answer(llm), Pause()
        same(pause.fork_beside(lambda: answer(llm, logits_processor=lambda _, scores: pause(scores)), child), usual)


@pytest.mark.parametrize("n_parallel", [1, 2])
@in_child
def test_a_thread_that_waited_for_its_turn_is_forgotten(n_parallel):
    def child():
        same(answer(llm, max_tokens=60), usual)
        same(first + "".join(map(text_of, streams[0])), usual)

    with load(n_parallel=n_parallel) as llm:
        usual = answer(llm, max_tokens=60)
        for _ in range(20):
            streams = [complete(llm, max_tokens=60, stream=True) for _ in range(n_parallel)]
            first, *_ = [text_of(next(stream)) for stream in streams]
            wait = on_thread(lambda: answer(llm, "Another prompt"))
            time.sleep(0.1)
            # It waits only a quarter of a second for a paused stream, so a busy machine may need another try.
            if llm._engine.scheduler.waiting and not llm._engine._lock_owner:
                break
            wait()
        else:
            pytest.fail("The other thread never waited.")
        same(forked(child), 0)
        same(wait(), answer(llm, "Another prompt"))
        streams.clear()


@in_child
def test_another_thread_was_inside_a_cache():
    class SlowState:
        llama_state_size = property(lambda _: pause(0))

    def child():
        with load() as llm:
            llm.set_cache(LlamaRAMCache())
            answer(llm)
            assert llm.cache.cache_state

    pause = Pause()
    pause.fork_beside(lambda: LlamaRAMCache().__setitem__([1], SlowState()), child)


@in_child
def test_another_model_was_copying_a_picture():
    class SlowPicture(Image.Image):
        def copy(self):
            return pause(super().copy())

    def ask(model, picture):
        return text_of(chat(model, samples.user(samples.part(picture))))

    pause, slow = Pause(), samples.noise()
    slow.__class__ = SlowPicture
    with load("vision") as llm, load("vision") as other:
        usual = ask(llm, samples.noise())
        same(pause.fork_beside(lambda: ask(other, slow), lambda: same(ask(llm, samples.noise()), usual)), usual)


@in_child
def test_another_model_was_making_a_cached_attribute():
    with load() as llm, load() as other:
        pause = Pause()
        other._engine.check_open = pause
        pause.fork_beside(lambda: other._batch.close(), lambda: llm._batch)
        del other._engine.check_open
