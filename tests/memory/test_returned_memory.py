"""Closing or dropping a real vision model gives its memory back to the system."""

import json
import shutil
import subprocess

import psutil
import pytest
from PIL import Image, ImageDraw

from llama_cpp import Llama, llama_supports_gpu_offload
from tests.media.chatting import answer
from tests.media.samples import part, user
from tests.support import models
from tests.support.process import run_python


def circle(colour):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), fill=colour)
    return user(part(image), "What color is the circle? Answer with one word.")


def load_smolvlm(**options):
    return Llama(models.smolvlm().model, mmproj_path=models.smolvlm().mmproj, n_ctx=10240, verbose=False, **options)


def test_three_circles_in_turn():
    with load_smolvlm() as llm:
        said = [answer(llm, circle(colour), max_tokens=4) for colour in ("red", "blue", "green")]
    assert [word.strip(" .").lower() for word in said] == ["red", "blue", "green"]


def has_nvidia_gpu():
    return llama_supports_gpu_offload() and bool(shutil.which("nvidia-smi"))


def in_use():
    """Bytes resident, and MiB of VRAM where there is a GPU."""
    memory = {"RAM": psutil.Process().memory_info().rss}
    if has_nvidia_gpu():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        memory["VRAM"] = sum(map(int, subprocess.check_output(query).split()))
    return memory


def measure(steps):
    """Print the share of what model and projector took that is still held after `steps`."""
    messages, options = circle("red"), {"n_gpu_layers": -1}
    if has_nvidia_gpu():
        # The driver's context and kernels stay until the process ends.
        with load_smolvlm(**options) as llm:
            answer(llm, messages, max_tokens=2)
    before = in_use()
    llm = load_smolvlm(**options)
    handler = llm.chat_handler
    answer(llm, messages, max_tokens=2)
    loaded = in_use()
    for step in steps.split():
        if step == "del":
            del llm
        else:
            (llm if step == "close" else handler._exit_stack).close()
    print(json.dumps({kind: (held - before[kind]) / (loaded[kind] - before[kind]) for kind, held in in_use().items()}))


@pytest.mark.parametrize("steps", ["close", "del", "stack close", "close stack"])
def test_under_three_percent_stays(steps):
    models.smolvlm()
    code = f"import gc; gc.disable(); from {__name__} import measure; measure({steps!r})"
    kept = json.loads(run_python(code, timeout=300).stdout)
    assert max(kept.values()) < 0.03, kept
