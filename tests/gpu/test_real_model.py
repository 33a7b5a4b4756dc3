"""The main job, with every layer and the projector on the device."""

import os
import re
import runpy
import sys

import pytest

from llama_cpp import Llama
from tests.gpu import meters
from tests.media import chatting, samples
from tests.support import models
from tests.support.process import ROOT


def describe_house(model, mmproj):
    meter, house = meters.of_this_process(), runpy.run_path(ROOT / "examples" / "describe.py")["draw_house"]()
    before = meter.used()
    sys.stderr = sys.stdout  # llama.cpp's log
    with Llama(model, mmproj_path=mmproj, n_gpu_layers=-1, n_ctx=1024) as llm:
        answer = chatting.answer(llm, samples.user(samples.part(house), "What is in this picture?"))
        loaded = meter.used()
    assert "house" in answer.lower(), answer
    assert loaded - before > 0.7 * os.path.getsize(model) + os.path.getsize(mmproj)
    assert meter.slack or meter.used() == before


@pytest.mark.timeout(1800)
def test_smolvlm_describes_a_picture(metered):
    named = os.environ.get("MODEL"), os.environ.get("MMPROJ")
    log = metered(describe_house, *(named if all(named) else models.smolvlm()))
    assert re.search(r"offloaded (\d+)/\1 layers to GPU", log)
    assert re.search(r"mtmd_backends: using (?!CPU)\w+ backend", log)
    assert "unsupported operators" not in log
    # The text model looks up its tokens on the CPU, and the encoder does nothing there.
    assert sorted(set(re.findall(r"splits = (\d+)", log))) == ["1", "2"]
