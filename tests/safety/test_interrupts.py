import contextlib
import ctypes
import dis
import functools
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

import llama_cpp
from llama_cpp import Llama
from llama_cpp._native import bridge
from tests.safety.support import (
    PROMPT,
    SANITIZED,
    SETTINGS,
    about_pictures,
    alive,
    answer,
    chat,
    complete,
    in_child,
    load,
    on_thread,
    same,
    text_of,
)
from tests.support import ctrl_c, models
from tests.support.process import end, python_command

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="reads another thread's CPU clock")
needs_alarms = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGALRM")


def press_ctrl_c():
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)  # a child of the tests has its own console
    else:
        os.kill(os.getpid(), signal.SIGINT)


def clock_of_this_thread():
    if sys.platform == "win32":
        return time.process_time  # nearly the same, while the others sleep
    return functools.partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))


def press_ctrl_c_during(function_name, *, skip=0):
    """Send SIGINT once a call of the shim's function is under way. Returns the CPU time of each call, as they end."""
    call, clock, spent = bridge.Function.__call__, clock_of_this_thread(), []

    def press(start):
        while clock() < start + 0.01:
            time.sleep(0.001)
        press_ctrl_c()

    def watched(function, *arguments):
        if function.name != function_name:
            return call(function, *arguments)
        start = clock()
        if len(spent) == skip:
            threading.Thread(target=press, args=[start]).start()
        try:
            return call(function, *arguments)
        finally:
            spent.append(clock() - start)

    bridge.Function.__call__ = watched
    return spent


@in_child
def test_ctrl_c_stops_a_long_prompt_inside_its_batch():
    with load(n_ctx=4096, n_batch=4096, n_ubatch=4096) as llm:
        usual = answer(llm)
        llm.reset()
        press_ctrl_c_during("shim_decode")
        with pytest.raises(KeyboardInterrupt):
            answer(llm, [65] * 4000)
        # A batch that had run to its end would be in memory.
        same(llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(llm.ctx), 0), -1)
        same(answer(llm), usual)


@in_child
def test_a_signal_handler_that_returns_lets_the_work_go_on():
    with load(n_ctx=2048, n_batch=2048, n_ubatch=2048) as llm:
        usual, heard = answer(llm, [65] * 2000), []
        llm.reset()
        signal.signal(signal.SIGINT, lambda *_: heard.append(True))
        press_ctrl_c_during("shim_decode")
        same((answer(llm, [65] * 2000), heard), (usual, [True]))


@pytest.mark.skipif(SANITIZED, reason="a real encoder takes minutes there")
@in_child
def test_ctrl_c_stops_an_image_encoder_in_its_first_half():
    with Llama(*models.smolvlm(), **SETTINGS) as llm:
        usual, before = answer(llm, max_tokens=2), alive()
        spent = press_ctrl_c_during("shim_chunk_encode", skip=1)
        with pytest.raises(KeyboardInterrupt):
            chat(llm, about_pictures(0))
        whole_tile, interrupted_tile = spent
        assert interrupted_tile < whole_tile / 2, spent
        same((answer(llm, max_tokens=2), alive()), (usual, before))


@in_child
def test_ctrl_c_stops_a_load_at_the_next_tensor():
    def press(fraction):
        reached.append(fraction)
        signal.raise_signal(signal.SIGINT)

    for use_mmap in (True, False):
        reached = []
        with pytest.raises(KeyboardInterrupt) as held:
            load(progress_callback=press, use_mmap=use_mmap)
        same((reached, alive()), ([0], {}), held)


@in_child
def test_ctrl_c_again_in_the_same_native_call_does_not_end_the_process():
    def press_thrice(_fraction):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
            pressed.append(True)

    pressed = []
    with pytest.raises(KeyboardInterrupt):
        load(progress_callback=press_thrice)
    same(len(pressed), 3)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@in_child
def test_ctrl_c_is_not_lost_in_the_log_callback_of_a_load():
    class Presser(logging.Handler):
        def emit(self, record):
            lines.append(record)
            if len(lines) == target:
                signal.raise_signal(signal.SIGINT)

    def load_everything():
        lines.clear()
        return load("vision", lora_path=models.tiny_lora(), verbosity="debug")

    lines, target = [], 0
    load().close()  # The backends start, and log, only once.
    logging.getLogger("llama-cpp-python").addHandler(Presser())
    with load_everything():
        total = len(lines)
    for target in [*range(1, total, 5), *range(total - 25, total + 1)]:  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            load_everything()
        same(alive(), {})


@in_child
def test_exceptions_of_callbacks_reach_the_caller():
    class Mine(Exception):
        pass

    for n_parallel in (1, 2):
        with load(n_parallel=n_parallel) as llm:
            usual, before = answer(llm), alive()
            for kind in (Mine, KeyboardInterrupt, SystemExit):

                def fail(*arguments, kind=kind):
                    raise kind

                for hook in ("logits_processor", "stopping_criteria", "draft_model"):
                    llm.draft_model = fail if hook == "draft_model" else None
                    options = {} if llm.draft_model else {hook: fail}
                    with pytest.raises(kind):
                        answer(llm, **options)
                    with pytest.raises(kind):
                        list(complete(llm, stream=True, **options))
                    llm.draft_model = None
                    same((alive(), answer(llm)), (before, usual), (hook, kind))
                with pytest.raises(kind):
                    load(progress_callback=fail)


def interrupt_at(point, action, while_held=id):
    """Raise KeyboardInterrupt at one of the places in our code where Python runs signal handlers: on entering a
    function, and after a builtin. Returns how many such places `action` passed, and the place that was chosen.
    `while_held` runs while the traceback lives, as it does in a notebook."""
    package, passed, chosen = os.path.dirname(llama_cpp.__file__), 0, None

    def count(frame, event, _):
        nonlocal passed, chosen
        if event == "call" and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "YIELD_VALUE":
            return  # a generator is being closed, where no handler runs
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith((package, contextlib.__file__)):
            passed += 1
            if passed == point:
                chosen = f"{event} at {frame.f_code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt

    # Python itself drops an interrupt that strikes a finalizer.
    dropped = []
    sys.unraisablehook = lambda report: dropped.append(report.exc_type)
    try:
        sys.setprofile(count)
        action()
        sys.setprofile(None)
        same(dropped, [KeyboardInterrupt] if chosen else [], chosen)
    except KeyboardInterrupt:
        while_held(chosen)
    sys.unraisablehook = sys.__unraisablehook__
    return passed, chosen


def points_of(action, count):
    action()
    total, _ = interrupt_at(0, action)
    assert total > 100
    return random.Random(4).sample(range(1, total + 1), min(total, count // 5 if SANITIZED else count))


@in_child
def test_a_load_interrupted_anywhere_leaves_nothing():
    def action():
        loaded.append(load("vision", lora_path=models.tiny_lora()))

    loaded = []
    for point in points_of(action, 150):
        _, place = interrupt_at(point, action)
        loaded.clear()
        same(alive(), {}, place)


@pytest.mark.parametrize(("kind", "n_parallel"), [("mrope", 1), ("vision", 2), ("hybrid", 1), ("window", 2)])
@in_child
def test_a_request_interrupted_anywhere_leaves_the_model_usable(kind, n_parallel):
    def interleave():
        streams = [complete(llm, prompt, max_tokens=3, stream=True) for prompt in (PROMPT[:20], "Other", PROMPT)]
        list(zip(*streams, strict=False))

    def action():
        answer(llm, PROMPT + " again", max_tokens=2)
        interleave()
        llm.load_state(llm.save_state())
        if llm.chat_handler:
            list(chat(llm, about_pictures(0, 1), max_tokens=2, stream=True))

    def probe():
        return [text_of(chat(llm, about_pictures(0, 1))) if llm.chat_handler else None, answer(llm, PROMPT + " again")]

    def check(place):
        # On another thread, which would wait for any lock that was left held.
        same(on_thread(probe)(), usual, place)

    with load(kind, n_parallel=n_parallel) as llm:
        usual, before = probe(), alive()
        for point in points_of(action, 60):
            _, place = interrupt_at(point, action, check)
            check(place)
            # An interrupt may strike the clean-up itself, which the next call then finishes.
            same(alive(), before, place)


@needs_alarms
@in_child
def test_a_timeout_on_the_main_thread_reaches_its_call_and_no_other():
    class Timeout(Exception):
        pass

    def on_alarm(*_):
        raise Timeout

    def work():
        texts = set()
        while not over.is_set():
            texts.add(answer(llm, max_tokens=30, logits_processor=slowly))
        return texts

    def slowly(_ids, scores):
        sum(range(2000))  # so that alarms often fall inside a pick
        return scores

    signal.signal(signal.SIGALRM, on_alarm)
    # Python itself drops an exception that strikes a finalizer.
    over, delays, dropped, n_lost = threading.Event(), random.Random(0), [], 0
    sys.unraisablehook = lambda report: dropped.append(report.exc_type)
    with load(n_parallel=4, n_ctx=2048) as llm:
        usual, waits = answer(llm, max_tokens=30), [on_thread(work) for _ in range(3)]
        for _ in range(20 if SANITIZED else 300):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(0.001, 0.01))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    answer(llm, "Mine", max_tokens=200, logits_processor=slowly)
                n_lost += 1
            except Timeout:
                pass
        over.set()
        same(([wait() for wait in waits], n_lost), ([{usual}] * 3, len(dropped)))


@needs_alarms
@in_child
def test_a_timeout_is_not_lost_in_the_log_of_a_native_call():
    class Timeout(Exception):
        pass

    def on_alarm(*_):
        raise Timeout

    signal.signal(signal.SIGALRM, on_alarm)
    delays, dropped = random.Random(0), []
    sys.unraisablehook = lambda report: dropped.append(report.err_msg or "")
    with load() as llm:
        answer(llm)
        for action in [llm.save_state, lambda: load().close()] * 30:
            with contextlib.suppress(Timeout):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(0.001, 0.01))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    action()
    same([message for message in dropped if "ctypes" in message], [])


def test_ctrl_c_ends_a_converter_that_prints_nothing(tmp_path):
    (tmp_path / "torch.py").write_text("import time; open(__file__ + '.reached', 'w').close(); time.sleep(1e6)")
    code = """
        import sys, pathlib
        from llama_cpp._hub.convert import run_converter
        sys.path.insert(0, sys.argv[1])
        folder = pathlib.Path(sys.argv[1])
        run_converter(folder, folder / "draft", "model", model_type="auto", projector_type="f16")
    """
    with subprocess.Popen(python_command(code, tmp_path), stderr=subprocess.PIPE, **ctrl_c.INTERRUPTIBLE) as caller:
        try:
            while not (tmp_path / "torch.py.reached").exists() and caller.poll() is None:
                time.sleep(0.05)
            ctrl_c.press_ctrl_c(caller)
            assert b"KeyboardInterrupt" in caller.communicate(timeout=60)[1]
        finally:
            end(caller)
