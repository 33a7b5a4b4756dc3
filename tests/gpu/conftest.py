import pytest

from llama_cpp._native import gpu
from tests.gpu import meters
from tests.support.process import run_function


@pytest.fixture
def has_gpu():
    if not gpu.is_present():
        pytest.skip("needs a GPU")


@pytest.fixture
def meter_class(has_gpu):
    return meters.for_this_machine() or pytest.skip("needs CUDA or Vulkan, on Linux")


@pytest.fixture
def metered(meter_class, tmp_path):
    """Like `run_function`, in a process that may call `meters.of_this_process`."""
    (folder := tmp_path / "meter").mkdir()
    return lambda function, *args: run_function(function, *args, env=meter_class.environment(folder), timeout=1800)
