"""Many pictures in one call cost their scaled copies, and the decode threads keep nothing."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from llama_cpp import ContextLengthError, MediaError
from tests.media.chatting import chat, load, prompt_ids
from tests.media.samples import part, user
from tests.support import models
from tests.support.process import run_function

MIB = 2**20
not_on_macos = pytest.mark.skipif(psutil.MACOS, reason="its allocator keeps freed memory")


def photo(seed, size):
    file = io.BytesIO()
    noise = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(noise).resize(size, Image.Resampling.NEAREST).save(file, "JPEG")
    return file.getvalue()


def peak():
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def print_growth_of_peak(n_ctx):
    first = photo(0, (4000, 3000))
    with load(n_ctx=int(n_ctx), n_threads_batch=2) as llm:
        if psutil.LINUX:
            Path("/proc/self/clear_refs").write_text("5")
        before = psutil.Process().memory_info().rss
        with suppress(ContextLengthError):
            chat(llm, user(*[part(first)] * 30, "What are these?"), max_tokens=1)
            print("answered", end=" ")
        print((peak() - before) // MIB)


@not_on_macos
@pytest.mark.parametrize(("n_ctx", "outcome"), [(4096, ["answered"]), (256, [])])
def test_thirty_photos_are_not_held_at_full_size(n_ctx, outcome):
    models.tiny_vision()
    *said, grown = run_function(print_growth_of_peak, n_ctx, timeout=200).split()
    assert said == outcome
    assert int(grown) < 600  # four are decoded at once, at 120 MiB each; the pixels of all take 1,030 MiB


@pytest.mark.parametrize("pair", [models.tiny_vision, models.tiny_mrope, models.tiny_non_causal])
def test_pictures_scaled_early_give_the_same_logits(pair):
    pictures = [photo(seed % 4, (90 + 40 * (seed % 4), 120)) for seed in range(6)]
    messages = user(*map(part, pictures[:3]), "and", *map(part, pictures[3:]))
    seen = []
    # With a thread for each picture, all are scaled together at the end.
    for n_threads in (1, 6):
        with load(pair(), n_threads_batch=n_threads) as llm:
            seen.append((prompt_ids(llm, messages), llm.eval_logits[-1]))
    assert seen[0][0] == seen[1][0]
    np.testing.assert_allclose(seen[0][1], seen[1][1], atol=1e-4)


def print_what_stays():
    pictures = [photo(seed, (1024, 1024)) for seed in range(5)]
    messages = user(*map(part, [*pictures, pictures[0][:3000]]))
    with load() as llm, pytest.raises(MediaError):
        chat(llm, user(part(photo(0, (8, 8))), part(b"broken")))
    before = psutil.Process().memory_info().rss
    with load(n_threads_batch=4) as llm:
        for _ in range(60):
            with pytest.raises(MediaError):
                chat(llm, messages)
    print((psutil.Process().memory_info().rss - before) / MIB)


@not_on_macos
def test_the_decode_threads_leave_nothing_behind():
    models.tiny_vision()
    assert float(run_function(print_what_stays, timeout=200)) < 10
