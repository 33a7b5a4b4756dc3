"""Device memory comes back. Each case runs in a process of its own, with the cycle collector off."""

import os
import shutil

import pytest

from llama_cpp import ModelLoadError, OutOfMemoryError, live_handles, mtmd_cpp
from llama_cpp.llama_chat_format import MTMDChatHandler
from tests.gpu import meters
from tests.gpu.bench import Bench, look
from tests.media import chatting, samples
from tests.support import models


def leak_a_projector():
    bench = Bench()
    with bench.load() as llm:
        parameters = mtmd_cpp.mtmd_context_params_default()
        leaked = mtmd_cpp.mtmd_init_from_file(bench.pair.mmproj.encode(), llm.model, parameters)
    assert not any(live_handles().values())
    with pytest.raises(AssertionError, match="stay on the device"):
        bench.assert_empty()
    assert bench.held() >= bench.projector_bytes
    mtmd_cpp.mtmd_free(leaked)
    bench.assert_empty()


def test_the_meter_sees_a_projector_that_nobody_frees(metered):
    metered(leak_a_projector)


def end_in_each_way():
    bench = Bench()
    for steps in ("close", "del", "stack close", "close stack"):
        llm = bench.load()
        handler = llm.chat_handler
        look(llm)
        bench.assert_loaded()
        for step in steps.split():
            if step == "del":
                del llm
            else:
                (llm if step == "close" else handler._exit_stack).close()
        bench.assert_empty()


def test_close_and_del_free_model_and_projector(metered):
    metered(end_in_each_way)


def close_the_handler():
    bench = Bench()
    with bench.load() as llm:
        look(llm)
        before = bench.held()
        llm.chat_handler.close()
        assert before - bench.held() >= bench.projector_bytes
        look(llm, 1)
        bench.assert_loaded()
    bench.assert_empty()


def test_a_handler_frees_its_projector_while_the_model_stays(metered):
    metered(close_the_handler)


def reload_with_one_handler():
    bench = Bench()
    handler, answers = MTMDChatHandler(bench.pair.mmproj, verbose=False), set()
    for _ in range(20):
        llm = bench.load(chat_handler=handler)
        answers.add(look(llm))
        bench.assert_loaded()
        llm.close()
        bench.assert_empty()
    assert len(answers) == 1, answers


def test_twenty_reloads_with_one_handler_leave_nothing(metered):
    metered(reload_with_one_handler)


def sleep_and_wake(isolated):
    bench = Bench()
    with bench.load(isolated=bool(isolated)) as llm:
        for seed in range(2):
            look(llm, seed)
            bench.assert_loaded()
            llm.sleep()
            bench.assert_empty()
        llm.wake()
        bench.assert_loaded()
    bench.assert_empty()


@pytest.mark.parametrize("isolated", ["", "isolated"])
def test_sleep_and_close_free_all(metered, isolated):
    metered(sleep_and_wake, isolated)


def close_in_mid_answer():
    bench = Bench()
    llm = bench.load(n_parallel=2)
    stream = chatting.chat(llm, samples.user(samples.part(samples.noise()), "?"), stream=True, max_tokens=100)
    next(stream), next(stream)
    llm.hidden_states("AB", 1)
    llm.save_state()
    bench.assert_loaded()
    llm.close()
    bench.assert_empty()


def test_close_frees_all_under_an_open_stream(metered):
    metered(close_in_mid_answer)


def fail_to_load(folder):
    bench = Bench()
    cut = shutil.copy(bench.pair.mmproj, folder)
    os.truncate(cut, os.path.getsize(cut) * 3 // 4)
    peaks = []

    def cancel(fraction):
        peaks.append(bench.held())
        return fraction < 0.5

    def interrupt(fraction):
        if not cancel(fraction):
            raise KeyboardInterrupt

    failures = [
        ({"progress_callback": cancel}, ModelLoadError),
        ({"progress_callback": interrupt}, KeyboardInterrupt),
        ({"type_v": "q8_0", "flash_attn": False}, ModelLoadError),  # no context can be made
        ({"lora_path": models.tiny_lora()}, (RuntimeError, ValueError)),  # of another model
        ({"draft_model": models.tiny()}, ValueError),  # with another vocabulary
        ({"mmproj_path": models.tiny_vision().mmproj}, ModelLoadError),  # of another width
        ({"mmproj_path": cut}, ModelLoadError),
    ]
    for options, error in failures:
        with pytest.raises(error) as kept, bench.load(**options) as llm:  # its traceback refers to all that was made
            look(llm)
        bench.assert_empty()
        del kept
    assert max(peaks) > bench.all_bytes - bench.projector_bytes


def test_a_failed_load_leaves_nothing(metered, tmp_path):
    metered(fail_to_load, tmp_path)


def ask_for_too_much():
    bench = Bench()
    if isinstance(bench.meter, meters.VulkanMeter):
        # An emulated device would take the machine's own memory. The weights still get theirs.
        meters.vulkan_driver().grant_allocations(1)
    with pytest.raises(OutOfMemoryError):
        bench.load(n_ctx=2**23 if bench.meter.slack else 512, type_k="f32", type_v="f32", flash_attn=False)
    bench.assert_empty()


def test_a_context_that_does_not_fit_leaves_nothing(metered):
    metered(ask_for_too_much)
