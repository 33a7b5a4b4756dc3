"""A Vulkan driver that runs out of memory at each allocation in turn, or loses its device."""

import itertools

import pytest

from llama_cpp import EngineError, OutOfMemoryError
from tests.gpu import meters
from tests.gpu.bench import Bench, look
from tests.support.llamas import letters, say


@pytest.fixture(autouse=True)
def _needs_vulkan(meter_class):
    if meter_class is not meters.VulkanMeter:
        pytest.skip("needs Vulkan")


def refuse_each_allocation():
    bench, driver = Bench(), meters.vulkan_driver()
    with bench.load() as llm:
        expected = look(llm)
    stages = set()
    for n_granted in itertools.count():
        llm, answer = None, None
        driver.grant_allocations(n_granted)
        try:
            answer = look(llm := bench.load())
        except OutOfMemoryError:
            stages.add("call" if llm else "load")
        n_refused = driver.grant_allocations(-1)
        assert answer == expected or (answer is None and n_refused), (n_granted, answer, expected)
        if llm:
            assert look(llm) == expected, n_granted
            llm.close()
        bench.assert_empty()
        if not n_refused:
            break
    assert stages == {"load", "call"}, stages


def test_each_refused_allocation_raises_leaves_nothing_and_spoils_no_later_call(metered):
    metered(refuse_each_allocation)


def lose_the_device(job):
    bench = Bench()
    llm = bench.load()
    look(llm)
    meters.vulkan_driver().lose_device()
    for seed in (1, 2):
        with pytest.raises(EngineError, match="DeviceLost"):
            look(llm, seed) if job == "picture" else say(llm, letters(40, seed))
    llm.close()
    assert bench.held() < bench.projector_bytes


@pytest.mark.parametrize("job", ["text", "picture"])
def test_a_lost_device_raises_and_the_model_still_closes(metered, job):
    metered(lose_the_device, job)
